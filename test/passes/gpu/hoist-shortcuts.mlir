// RUN: aicomp-opt %s --target=cuda:sm_90a --hoist-shortcuts | FileCheck %s

!t = tensor<1x8x8xf32>
!w = tensor<8x8x1xf32>

// CHECK: %[[FIRST:.*]] = "graph.conv"(%arg0, %arg1)
// CHECK-NEXT: "graph.conv"(%arg0, %arg2)
// CHECK-NEXT: "graph.conv"(%[[FIRST]], %arg1)
// The last one has to wait for its filters.
// CHECK-NEXT: graph.unary
// CHECK-NEXT: "graph.conv"(%arg0,
func.func @main(%x: !t, %v: !w, %w: !w) -> (!t, !t, !t) {
  %a = "graph.conv"(%x, %v) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!t, !w) -> !t
  %b = "graph.conv"(%a, %v) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!t, !w) -> !t
  %s = "graph.conv"(%x, %w) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!t, !w) -> !t
  %u = "graph.unary"(%w) {fn = "neg"} : (!w) -> !w
  %c = "graph.conv"(%x, %u) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!t, !w) -> !t
  return %b, %s, %c : !t, !t, !t
}
