// RUN: aicomp-opt %s --fold-output-views | FileCheck %s

!t = tensor<4x8xf32>
!turned = tensor<8x4xf32>

// CHECK-LABEL: @transpose
// CHECK-SAME: -> (tensor<4x8xf32> {aicomp.strides = {{[^}]*}}1{{[^}]*}}, 4
// CHECK-NEXT: fn = "exp"
// CHECK-NEXT: return
func.func @transpose(%x: !t) -> !turned {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %y = "graph.transpose"(%a) {permutation = array<i64: 1, 0>} : (!t) -> !turned
  return %y : !turned
}

// CHECK-LABEL: @reshape
// CHECK-SAME: -> tensor<4x8xf32> {
// CHECK-NOT: graph.reshape
func.func @reshape(%x: !t) -> tensor<32xf32> {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %y = "graph.reshape"(%a) : (!t) -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// One value cannot be written in two layouts.
// CHECK-LABEL: @also_returned
// CHECK: graph.transpose
func.func @also_returned(%x: !t) -> (!t, !turned) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %y = "graph.transpose"(%a) {permutation = array<i64: 1, 0>} : (!t) -> !turned
  return %a, %y : !t, !turned
}

// No strides of a 4x8 tensor give a column-major 8x4 one.
// CHECK-LABEL: @no_such_strides
// CHECK: graph.reshape
func.func @no_such_strides(%x: !t) -> (!turned {aicomp.strides = array<i64: 1, 8>}) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %y = "graph.reshape"(%a) : (!t) -> !turned
  return %y : !turned
}
