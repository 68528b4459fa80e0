// RUN: aicomp-opt %s --target=cpu:znver4 --graph-to-linalg --fuse-elementwise --split-groups | FileCheck %s

// Groups, the words of a group, and the fields of a word.
// CHECK-LABEL: @groups_of_32
// CHECK: iterator_types = ["parallel", "parallel", "reduction", "reduction", "reduction"]
func.func @groups_of_32(%x: tensor<2x64xf32>, %words: tensor<8x16xi32>, %scales: tensor<2x16xf32>) -> tensor<2x16xf32> {
  %levels = "graph.unpack"(%words) {axis = 0} : (tensor<8x16xi32>) -> tensor<64x16xf32>
  %spread = "graph.view"(%scales) {map = affine_map<(k, n) -> (k floordiv 32, n)>} : (tensor<2x16xf32>) -> tensor<64x16xf32>
  %w = "graph.dequantize"(%levels, %spread, %spread) : (tensor<64x16xf32>, tensor<64x16xf32>, tensor<64x16xf32>) -> tensor<64x16xf32>
  %y = "graph.matmul"(%x, %w) : (tensor<2x64xf32>, tensor<64x16xf32>) -> tensor<2x16xf32>
  return %y : tensor<2x16xf32>
}

// A plain factor is only indexed in another way.
// CHECK-LABEL: @repeated_rows
// CHECK: iterator_types = ["parallel", "parallel", "reduction"]
func.func @repeated_rows(%x: tensor<2x64xf32>, %w: tensor<2x16xf32>) -> tensor<2x16xf32> {
  %spread = "graph.view"(%w) {map = affine_map<(k, n) -> (k floordiv 32, n)>} : (tensor<2x16xf32>) -> tensor<64x16xf32>
  %y = "graph.matmul"(%x, %spread) : (tensor<2x64xf32>, tensor<64x16xf32>) -> tensor<2x16xf32>
  return %y : tensor<2x16xf32>
}
