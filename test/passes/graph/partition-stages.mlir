// RUN: aicomp-opt %s --split-input-file --partition-stages | FileCheck %s

!x = tensor<64x512xf32>
!w = tensor<512x512xf32>

// The second device is twice as fast, so it takes two products. Each stage makes the constant for itself.
// CHECK-LABEL: func.func @stage_0
// CHECK-SAME: aicomp.arguments = array<i64: 0, 1>
// CHECK: graph.full
// CHECK: graph.matmul
// CHECK-NOT: graph.matmul
// CHECK: "stage.send"({{.*}}) {to = 1 : i64}
// CHECK-NEXT: return{{$}}
// CHECK-LABEL: func.func @stage_1
// CHECK-SAME: aicomp.arguments = array<i64: 2, 3>
// CHECK-NEXT: "stage.receive"() {from = 0 : i64}
// CHECK: graph.full
// CHECK-COUNT-2: graph.matmul
// CHECK-NOT: @main
module attributes {aicomp.stages = [{speed = 1.0}, {speed = 2.0}]} {
  func.func @main(%x: !x, %a: !w {aicomp.weight}, %b: !w {aicomp.weight}, %c: !w {aicomp.weight}) -> !x {
    %two = "graph.full"() {value = 2.0 : f64} : () -> !x
    %0 = "graph.binary"(%x, %two) {fn = "mul"} : (!x, !x) -> !x
    %1 = "graph.matmul"(%0, %a) : (!x, !w) -> !x
    %2 = "graph.matmul"(%1, %b) : (!x, !w) -> !x
    %3 = "graph.matmul"(%2, %c) : (!x, !w) -> !x
    %4 = "graph.binary"(%3, %two) {fn = "add"} : (!x, !x) -> !x
    return %4 : !x
  }
}

// -----

!x = tensor<64x512xf32>
!w = tensor<512x512xf32>

// It has room for only one weight. The input is sent on as well, since the last op reads it.
// CHECK-LABEL: func.func @stage_0
// CHECK-SAME: aicomp.arguments = array<i64: 0, 1, 2>
// CHECK: "stage.send"(%arg0)
// CHECK-LABEL: func.func @stage_1
// CHECK-COUNT-2: stage.receive
module attributes {aicomp.stages = [{speed = 1.0}, {speed = 2.0, bytes = 1100000}]} {
  func.func @main(%x: !x, %a: !w {aicomp.weight}, %b: !w {aicomp.weight}, %c: !w {aicomp.weight}) -> !x {
    %0 = "graph.matmul"(%x, %a) : (!x, !w) -> !x
    %1 = "graph.matmul"(%0, %b) : (!x, !w) -> !x
    %2 = "graph.matmul"(%1, %c) : (!x, !w) -> !x
    %3 = "graph.binary"(%2, %x) {fn = "add"} : (!x, !x) -> !x
    return %3 : !x
  }
}

// -----

// The module names no devices.
// CHECK-LABEL: func.func @main
// CHECK-NOT: stage.
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "graph.unary"(%x) {fn = "relu"} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
