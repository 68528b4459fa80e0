// RUN: aicomp-opt %s --hoist-elementwise --simplify | FileCheck %s

!rows = tensor<8x8xf32>
!tokens = tensor<2x4x8xf32>

// CHECK-LABEL: @bias_and_activation
// CHECK-NEXT: "graph.matmul"
// CHECK-NEXT: fn = "add"} : (tensor<8x8xf32>, tensor<8xf32>)
// CHECK-NEXT: fn = "relu"} : (tensor<8x8xf32>)
// CHECK-NEXT: "graph.reshape"
func.func @bias_and_activation(%x: !rows, %bias: tensor<8xf32>) -> !tokens {
  %a = "graph.matmul"(%x, %x) : (!rows, !rows) -> !rows
  %b = "graph.reshape"(%a) : (!rows) -> !tokens
  %c = "graph.binary"(%b, %bias) {fn = "add"} : (!tokens, tensor<8xf32>) -> !tokens
  %d = "graph.unary"(%c) {fn = "relu"} : (!tokens) -> !tokens
  return %d : !tokens
}

// The bias turns with it.
// CHECK-LABEL: @transpose
// CHECK: fn = "add"} : (tensor<8x8xf32>, tensor<8x1xf32>)
// CHECK-NEXT: "graph.transpose"
func.func @transpose(%x: !rows, %bias: tensor<8xf32>) -> !rows {
  %a = "graph.matmul"(%x, %x) : (!rows, !rows) -> !rows
  %b = "graph.transpose"(%a) {permutation = array<i64: 1, 0>} : (!rows) -> !rows
  %c = "graph.binary"(%b, %bias) {fn = "add"} : (!rows, tensor<8xf32>) -> !rows
  return %c : !rows
}

// Only the first of these stays within a row.
// CHECK-LABEL: @reductions
// CHECK: "graph.reduce"{{.*}} : (tensor<8x8xf32>) -> tensor<8x1xf32>
// CHECK: "graph.reduce"{{.*}} : (tensor<2x4x8xf32>) -> tensor<2x1x8xf32>
func.func @reductions(%x: !rows) -> (tensor<2x4x1xf32>, tensor<2x1x8xf32>) {
  %a = "graph.matmul"(%x, %x) : (!rows, !rows) -> !rows
  %b = "graph.reshape"(%a) : (!rows) -> !tokens
  %c = "graph.reduce"(%b) {combiner = "add", axes = array<i64: 2>} : (!tokens) -> tensor<2x4x1xf32>
  %d = "graph.reduce"(%b) {combiner = "add", axes = array<i64: 1>} : (!tokens) -> tensor<2x1x8xf32>
  return %c, %d : tensor<2x4x1xf32>, tensor<2x1x8xf32>
}

// CHECK-LABEL: @nothing_to_be_an_epilogue_of
// CHECK-NEXT: "graph.reshape"
// CHECK-NEXT: fn = "relu"
func.func @nothing_to_be_an_epilogue_of(%x: !rows) -> !tokens {
  %a = "graph.reshape"(%x) : (!rows) -> !tokens
  %b = "graph.unary"(%a) {fn = "relu"} : (!tokens) -> !tokens
  return %b : !tokens
}
