// RUN: aicomp-opt %s --decompose-attention --mlir-print-local-scope | FileCheck %s

!heads = tensor<1x4x6x8xf32>
!shared = tensor<1x2x6x8xf32>
!mask = tensor<6x6xf32>

// Two heads share each key, and the division comes after the second product.
// CHECK-LABEL: @masked
// CHECK: "graph.view"(%arg1) {{.*}}d1 floordiv 2, d3, d2)
// CHECK: "graph.matmul"(%arg0,
// CHECK: , %arg2) {fn = "add"}
// CHECK-NOT: {{fn = "ge"|reach}}
// CHECK: %[[POWERS:.+]] = {{.*}}fn = "exp"
// CHECK: %[[SUM:.+]] = "graph.matmul"(%[[POWERS]],
// CHECK-NEXT: %[[Y:.+]] = "graph.binary"(%[[SUM]], %{{.+}}) {fn = "mul"}
// CHECK-NEXT: return %[[Y]]
func.func @masked(%query: !heads, %key: !shared, %mask: !mask) -> !heads {
  %y = "graph.attention"(%query, %key, %key, %mask) {scale = 0.5, causal = false} : (!heads, !shared, !shared, !mask) -> !heads
  return %y : !heads
}

// A mask of zeros is not added, and the reductions may stop at the diagonal.
// CHECK-LABEL: @causal
// CHECK-NOT: fn = "add"
// CHECK: "graph.index"() {map = affine_map<(d0, d1) -> (d0 - d1)>}
// CHECK: fn = "ge"
// CHECK-NEXT: "graph.select"
// CHECK-COUNT-3: aicomp.reach = affine_map<(d0, d1, d2, d3) -> (d2)>
func.func @causal(%x: !heads) -> !heads {
  %mask = "graph.full"() {value = 0.0} : () -> !mask
  %y = "graph.attention"(%x, %x, %x, %mask) {scale = 0.5, causal = true} : (!heads, !heads, !heads, !mask) -> !heads
  return %y : !heads
}

// Keys that were repeated for each head are read once, by a product whose rows are the group's heads.
// CHECK-LABEL: @one_query
// CHECK: "graph.matmul"{{.+}} : (tensor<1x2x3x8xf32>, tensor<1x2x8x5xf32>)
func.func @one_query(%query: tensor<1x6x1x8xf32>, %shared: tensor<1x2x5x8xf32>, %mask: tensor<5xf32>) -> tensor<1x6x1x8xf32> {
  %key = "graph.view"(%shared) {map = affine_map<(b, h, k, f) -> (0, h floordiv 3, k, f)>} : (tensor<1x2x5x8xf32>) -> tensor<1x6x5x8xf32>
  %y = "graph.attention"(%query, %key, %key, %mask) {scale = 0.5, causal = false}
    : (tensor<1x6x1x8xf32>, tensor<1x6x5x8xf32>, tensor<1x6x5x8xf32>, tensor<5xf32>) -> tensor<1x6x1x8xf32>
  return %y : tensor<1x6x1x8xf32>
}

// CHECK-LABEL: @softmax
// CHECK-NEXT: "graph.softmax"
func.func @softmax(%x: !mask) -> !mask {
  %y = "graph.softmax"(%x) {axis = 1} : (!mask) -> !mask
  return %y : !mask
}
