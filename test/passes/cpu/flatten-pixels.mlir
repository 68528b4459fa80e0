// RUN: aicomp-opt %s --target=cpu:znver4 --graph-to-linalg --fuse-elementwise --flatten-pixels | FileCheck %s

// Six pixels in two axes make a poor register tile.
// CHECK-LABEL: @indirect
// CHECK: outs(%{{.+}} : tensor<8x16x6xf32>) {{.*}}aicomp.lanes = 1
func.func @indirect(%x: tensor<8x8x7x6xf32>, %k: tensor<16x8x5x5xf32>) -> tensor<8x16x3x2xf32> {
  %y = "graph.conv"(%x, %k) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (tensor<8x8x7x6xf32>, tensor<16x8x5x5xf32>) -> tensor<8x16x3x2xf32>
  return %y : tensor<8x16x3x2xf32>
}

// Neither 8 filters nor rows of 9 fill a vector.
// CHECK-LABEL: @im2col
// CHECK: outs(%{{.+}} : tensor<3x9x9xf32>) {{.*}}aicomp.stage
// CHECK: outs(%{{.+}} : tensor<1x8x81xf32>) {{.*}}aicomp.lanes = 2
func.func @im2col(%x: tensor<1x3x9x9xf32>, %k: tensor<8x3x1x1xf32>) -> tensor<1x8x9x9xf32> {
  %y = "graph.conv"(%x, %k) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (tensor<1x3x9x9xf32>, tensor<8x3x1x1xf32>) -> tensor<1x8x9x9xf32>
  return %y : tensor<1x8x9x9xf32>
}

// CHECK-LABEL: @direct
// CHECK-NOT: aicomp.lanes
func.func @direct(%x: tensor<1x64x30x30xf32>, %k: tensor<64x64x3x3xf32>) -> tensor<1x64x28x28xf32> {
  %y = "graph.conv"(%x, %k) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (tensor<1x64x30x30xf32>, tensor<64x64x3x3xf32>) -> tensor<1x64x28x28xf32>
  return %y : tensor<1x64x28x28xf32>
}
