// RUN: aicomp-opt %s --target=cuda:sm_90a --decompose-wide-attention | FileCheck %s

// CHECK-LABEL: @full_precision
// CHECK-NOT: graph.attention
// CHECK-COUNT-2: graph.matmul
func.func @full_precision(%x: tensor<1x2x8x16xf32>, %mask: tensor<f32>) -> tensor<1x2x8x16xf32> {
  %y = "graph.attention"(%x, %x, %x, %mask) {causal = false, scale = 0.25}
    : (tensor<1x2x8x16xf32>, tensor<1x2x8x16xf32>, tensor<1x2x8x16xf32>, tensor<f32>) -> tensor<1x2x8x16xf32>
  return %y : tensor<1x2x8x16xf32>
}

// CHECK-LABEL: @half_precision
// CHECK-NEXT: graph.attention
func.func @half_precision(%x: tensor<1x2x8x16xf16>, %mask: tensor<f32>) -> tensor<1x2x8x16xf32> {
  %y = "graph.attention"(%x, %x, %x, %mask) {causal = false, scale = 0.25}
    : (tensor<1x2x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8x16xf16>, tensor<f32>) -> tensor<1x2x8x16xf32>
  return %y : tensor<1x2x8x16xf32>
}
