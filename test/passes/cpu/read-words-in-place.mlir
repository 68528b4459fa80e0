// RUN: aicomp-opt %s --target=cpu:znver4 --graph-to-linalg --fuse-elementwise --pack-factors --read-words-in-place | FileCheck %s

// CHECK-LABEL: @contiguous_along_the_sum
// CHECK-SAME: tensor<16x64xi32> {aicomp.strides = [1, 16], aicomp.weight}
func.func @contiguous_along_the_sum(%x: tensor<8x32xbf16>, %w: tensor<32x64xbf16> {aicomp.weight, aicomp.strides = array<i64: 1, 32>}) -> tensor<8x64xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<8x32xbf16>, tensor<32x64xbf16>) -> tensor<8x64xf32>
  return %y : tensor<8x64xf32>
}

// CHECK-LABEL: @contiguous_across_it
// CHECK-SAME: tensor<32x64xbf16> {aicomp.weight}
// CHECK: outs(%{{.+}} : tensor<16x64xi32>)
func.func @contiguous_across_it(%x: tensor<8x32xbf16>, %w: tensor<32x64xbf16> {aicomp.weight}) -> tensor<8x64xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<8x32xbf16>, tensor<32x64xbf16>) -> tensor<8x64xf32>
  return %y : tensor<8x64xf32>
}
