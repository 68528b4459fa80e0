// DEFINE: %{layouts} = aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --choose-lanes --assign-layouts --mlir-print-local-scope
// RUN: %{layouts} | FileCheck %s
// RUN: %{layouts} --disable=blocked-layouts | FileCheck %s --check-prefix=UNBLOCKED --implicit-check-not=floordiv

!image = tensor<1x64x11x11xf32>
!filters = tensor<64x64x3x3xf32>
!middle = tensor<1x64x9x9xf32>
!result = tensor<1x64x7x7xf32>

// The filters are packed in panels, and the image between the convolutions has blocks of channels.
// CHECK-LABEL: @convolutions
// CHECK: ins(%arg1 : {{.*}}aicomp.arrangement = {minor = 0 {{.*}}aicomp.layout = {{.*}}d0 floordiv 16
// CHECK: "reduction"]{{.*}}tensor<1x64x9x9xf32>) {{.*}}aicomp.lanes = 1 {{.*}}aicomp.layout = affine_map<(d0, d1, d2, d3) -> (d1 +
// UNBLOCKED-LABEL: @convolutions
// UNBLOCKED: ins(%arg1 : {{.*}}aicomp.arrangement = {minor = -1
func.func @convolutions(%x: !image, %w: !filters {aicomp.weight}) -> !result {
  %a = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !middle
  %b = "graph.conv"(%a, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!middle, !filters) -> !result
  return %b : !result
}

!t = tensor<64x1024xf32>

// Rows 4 KiB apart would share cache sets, so the intermediate's are padded. The result's are the caller's.
// CHECK-LABEL: @padded_rows
// CHECK: aicomp.arrangement = {{.*}}aicomp.layout = affine_map<(d0, d1) -> (d0 * 1040 + d1)>
// CHECK-NOT: aicomp.arrangement
// CHECK: aicomp.layout = affine_map<(d0, d1) -> (d0 * 1024 + d1)>
func.func @padded_rows(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  return %b : !t
}
