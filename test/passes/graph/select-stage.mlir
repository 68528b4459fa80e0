// RUN: aicomp-opt %s --split-input-file --select-stage | FileCheck %s

!x = tensor<4xf32>

// CHECK-NOT: @stage_0
// CHECK-LABEL: func.func @main
// CHECK-SAME: (%[[RECEIVED:.+]]: tensor<4xf32>, %[[WEIGHT:.+]]: tensor<4xf32> {aicomp.weight})
// CHECK-NEXT: %[[SENT:.+]] = "graph.binary"(%[[RECEIVED]], %[[WEIGHT]])
// CHECK-NEXT: return %[[SENT]]
module attributes {aicomp.stage = 1} {
  func.func @stage_0(%x: !x) attributes {aicomp.arguments = array<i64: 0>} {
    "stage.send"(%x) {to = 1} : (!x) -> ()
    return
  }
  func.func @stage_1(%w: !x {aicomp.weight}) attributes {aicomp.arguments = array<i64: 1>} {
    %x = "stage.receive"() {from = 0} : () -> !x
    %y = "graph.binary"(%x, %w) {fn = "mul"} : (!x, !x) -> !x
    "stage.send"(%y) {to = 2} : (!x) -> ()
    return
  }
}

// -----

// The module names no stage.
// CHECK-LABEL: func.func @stage_0
// CHECK-NEXT: stage.send
func.func @stage_0(%x: tensor<4xf32>) attributes {aicomp.arguments = array<i64: 0>} {
  "stage.send"(%x) {to = 1} : (tensor<4xf32>) -> ()
  return
}
