// RUN: aicomp-opt %s --decompose | FileCheck %s

!t = tensor<4x8xf32>

// CHECK-LABEL: @softmax
// CHECK: %[[MAX:.+]] = "graph.reduce"(%arg0) {axes = array<i64: 1>, combiner = "max"}
// CHECK: "graph.binary"(%arg0, %[[MAX]]) {fn = "sub"}
// CHECK: %[[POWERS:.+]] = {{.*}}fn = "exp"
// CHECK: "graph.reduce"(%[[POWERS]]) {axes = array<i64: 1>, combiner = "add"}
// CHECK-NOT: graph.softmax
func.func @softmax(%x: !t) -> !t {
  %y = "graph.softmax"(%x) {axis = 1} : (!t) -> !t
  return %y : !t
}

// The mean is taken out before squaring.
// CHECK-LABEL: @layer_norm
// CHECK: %[[SPREAD:.+]] = "graph.binary"(%arg0, %{{.+}}) {fn = "sub"}
// CHECK: "graph.binary"(%[[SPREAD]], %[[SPREAD]]) {fn = "mul"}
// CHECK: fn = "rsqrt"
func.func @layer_norm(%x: !t) -> !t {
  %y = "graph.normalize"(%x) {axes = array<i64: 1>, epsilon = 1.0e-5, centered = true} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @rms_norm
// CHECK-NEXT: "graph.binary"(%arg0, %arg0) {fn = "mul"}
// CHECK-NOT: fn = "sub"
func.func @rms_norm(%x: !t) -> !t {
  %y = "graph.normalize"(%x) {axes = array<i64: 1>, epsilon = 1.0e-5, centered = false} : (!t) -> !t
  return %y : !t
}

!heads = tensor<1x2x4x4xf32>

// Attention is left for a target's own kernel, or for decompose-attention.
// CHECK-LABEL: @attention
// CHECK-NEXT: "graph.attention"
func.func @attention(%x: !heads) -> !heads {
  %y = "graph.attention"(%x, %x, %x, %x) {scale = 0.5, causal = false} : (!heads, !heads, !heads, !heads) -> !heads
  return %y : !heads
}
