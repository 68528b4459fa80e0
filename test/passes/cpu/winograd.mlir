// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --winograd | FileCheck %s

!image = tensor<1x128x28x28xf32>
!filters = tensor<128x128x3x3xf32>

module attributes {aicomp.winograd} {

// A test of each pixel, two transforms, a product over channels alone, and a transform back that heeds the test.
// CHECK-LABEL: @wide
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<1x1x28x28xi1>)
// CHECK-COUNT-2: linalg.generic {{.*}}aicomp.unroll
// CHECK: linalg.generic {{.*}}"parallel", "reduction"]
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<1x128x28x28xf32>) {{.*}}aicomp.unroll
// CHECK: cf.assert {{.*}}"NOT_FINITE"
// CHECK-NOT: graph.conv
func.func @wide(%x: !image, %w: !filters {aicomp.weight}) -> !image {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 1, 1>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !image
  return %y : !image
}

// CHECK-LABEL: @filters_change_with_each_call
// CHECK-NOT: graph.conv
func.func @filters_change_with_each_call(%x: !image, %w: !filters) -> !image {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 1, 1>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !image
  return %y : !image
}

// So few tiles do not pay for transforming the filters.
// CHECK-LABEL: @many_filters_change_with_each_call
// CHECK-NEXT: graph.conv
func.func @many_filters_change_with_each_call(%x: tensor<1x512x7x7xf32>, %w: tensor<512x512x3x3xf32>) -> tensor<1x512x7x7xf32> {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 1, 1>, dilations = array<i64: 1, 1>} : (tensor<1x512x7x7xf32>, tensor<512x512x3x3xf32>) -> tensor<1x512x7x7xf32>
  return %y : tensor<1x512x7x7xf32>
}

// No test could vouch for it.
// CHECK-LABEL: @gradient_of_filters
// CHECK-NEXT: graph.conv_filters
func.func @gradient_of_filters(%x: !image, %g: !image) -> tensor<128x128x9xf32> {
  %w = "graph.conv_filters"(%x, %g) {window = array<i64: 3, 3>, strides = array<i64: 1, 1>, low = array<i64: 1, 1>, dilations = array<i64: 1, 1>, groups = 1} : (!image, !image) -> tensor<128x128x9xf32>
  return %w : tensor<128x128x9xf32>
}

// It is two by two images, interleaved.
// CHECK-LABEL: @dilated
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<6x6x1x128x4x4x2x2xf32>)
// CHECK-NOT: graph.conv
func.func @dilated(%x: !image, %w: !filters {aicomp.weight}) -> !image {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 2, 2>, dilations = array<i64: 2, 2>} : (!image, !filters) -> !image
  return %y : !image
}

// Eleven taps are three pieces of four. Each reads the next tile, so there are two more tiles than results need.
// CHECK-LABEL: @long_filter
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<7x1x64x102xf32>)
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<7x64x64x3xf32>)
// CHECK: linalg.generic {{.*}}"reduction", "reduction"]{{.*}}outs(%{{.+}} : tensor<7x1x64x100xf32>)
func.func @long_filter(%x: tensor<1x64x400xf32>, %w: tensor<64x64x11xf32> {aicomp.weight}) -> tensor<1x64x400xf32> {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1>, low = array<i64: 5>, dilations = array<i64: 1>} : (tensor<1x64x400xf32>, tensor<64x64x11xf32>) -> tensor<1x64x400xf32>
  return %y : tensor<1x64x400xf32>
}

// The transforms would cost more than the products that they save.
// CHECK-LABEL: @one_channel
// CHECK-NEXT: graph.conv
func.func @one_channel(%x: tensor<1x1x28x28xf32>, %w: tensor<128x1x3x3xf32> {aicomp.weight}) -> !image {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 1, 1>, dilations = array<i64: 1, 1>} : (tensor<1x1x28x28xf32>, tensor<128x1x3x3xf32>) -> !image
  return %y : !image
}

}
