// RUN: aicomp-opt %s --quantize-activations | FileCheck %s

!image = tensor<1x8x4x4xf32>
!filters = tensor<8x8x1x1xf32>

module attributes {aicomp.activations = "int8", aicomp.ranges = [[1, -1.0, 2.0]]} {
  // The shortcut reads the same bytes as the convolution.
  // CHECK-LABEL: @calibrated
  // CHECK: "graph.full"() {value = 8.500000e+01
  // CHECK: %[[BYTES:.+]] = "graph.quantize"{{.*}} -> tensor<1x8x4x4xui8>
  // CHECK: %[[X:.+]] = "graph.dequantize"(%[[BYTES]],
  // CHECK: %[[Y:.+]] = "graph.conv"(%[[X]], %arg1)
  // CHECK: "graph.binary"(%[[Y]], %[[X]])
  func.func @calibrated(%input: !image, %w: !filters {aicomp.weight}) -> !image {
    %x = "graph.unary"(%input) {fn = "tanh"} : (!image) -> !image
    %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !image
    %z = "graph.binary"(%y, %x) {fn = "add"} : (!image, !image) -> !image
    return %z : !image
  }

  // No range is listed for the first tensor, so each row finds its own.
  // CHECK-LABEL: @dynamic
  // CHECK: "graph.reduce"(%arg1) {axes = array<i64: 1>, combiner = "min"}
  // CHECK: "graph.dequantize"{{.*}}(tensor<3x8xui8>, tensor<3x1xf32>, tensor<3x1xf32>)
  func.func @dynamic(%w: tensor<8x8xf32> {aicomp.weight}, %x: tensor<3x8xf32>) -> tensor<3x8xf32> {
    %y = "graph.matmul"(%x, %w) : (tensor<3x8xf32>, tensor<8x8xf32>) -> tensor<3x8xf32>
    return %y : tensor<3x8xf32>
  }

  // CHECK-LABEL: @depthwise
  // CHECK-NEXT: "graph.conv"(%arg0, %arg1)
  func.func @depthwise(%x: !image, %w: tensor<8x1x1x1xf32> {aicomp.weight}) -> !image {
    %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!image, tensor<8x1x1x1xf32>) -> !image
    return %y : !image
  }
}
