// RUN: aicomp-opt %s --graph-cse | FileCheck %s

!t = tensor<4xf32>

// CHECK-LABEL: @equal_chains
// CHECK-NEXT: fn = "exp"
// CHECK-NEXT: %[[Y:.+]] = "graph.binary"
// CHECK-NEXT: return %[[Y]], %[[Y]]
func.func @equal_chains(%x: !t) -> (!t, !t) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %c = "graph.binary"(%a, %x) {fn = "add"} : (!t, !t) -> !t
  %d = "graph.binary"(%b, %x) {fn = "add"} : (!t, !t) -> !t
  return %c, %d : !t, !t
}

// CHECK-LABEL: @swapped_operands
// CHECK: return %0, %1
func.func @swapped_operands(%x: !t, %y: !t) -> (!t, !t) {
  %a = "graph.binary"(%x, %y) {fn = "sub"} : (!t, !t) -> !t
  %b = "graph.binary"(%y, %x) {fn = "sub"} : (!t, !t) -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @other_sign_or_shape
// CHECK: return %0, %1, %2
func.func @other_sign_or_shape() -> (!t, !t, tensor<5xf32>) {
  %a = "graph.full"() {value = 0.0} : () -> !t
  %b = "graph.full"() {value = -0.0} : () -> !t
  %c = "graph.full"() {value = 0.0} : () -> tensor<5xf32>
  return %a, %b, %c : !t, !t, tensor<5xf32>
}
