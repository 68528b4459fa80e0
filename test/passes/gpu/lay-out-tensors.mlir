// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --lay-out-tensors --split-input-file | FileCheck %s

// The image and the filters are copied with their channels innermost, and the result is written so.
// CHECK-DAG: #[[IMAGE:.*]] = affine_map<(d0, d1, d2) -> (d1 + d2 * 16)>
// CHECK-DAG: #[[RESULT:.*]] = affine_map<(d0, d1, d2) -> (d1 + d2 * 32)>
// CHECK: outs(%{{.*}} : tensor<1x16x20xbf16>) attrs = {aicomp.layout = #[[IMAGE]]}
// CHECK: outs(%{{.*}} : tensor<32x3x16xbf16>)
// CHECK: outs(%{{.*}} : tensor<1x32x18xf32>) attrs = {aicomp.layout = #[[RESULT]]}
func.func @main(%x: tensor<1x16x20xbf16>, %w: tensor<32x16x3xbf16> {aicomp.weight}) -> tensor<1x32x18xf32> {
  %c = "graph.conv"(%x, %w) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>}
    : (tensor<1x16x20xbf16>, tensor<32x16x3xbf16>) -> tensor<1x32x18xf32>
  %y = "graph.unary"(%c) {fn = "relu"} : (tensor<1x32x18xf32>) -> tensor<1x32x18xf32>
  return %y : tensor<1x32x18xf32>
}

// -----

// The copy engine reads both of these in place.
// CHECK-LABEL: @in_place
// CHECK: linalg.generic {{.*}} ins(%arg0, %arg1
// CHECK-NOT: linalg.generic
func.func @in_place(%x: tensor<1024x1024xbf16>, %y: tensor<1024x1024xbf16>) -> tensor<1024x1024xf32> {
  %z = "graph.matmul"(%x, %y) : (tensor<1024x1024xbf16>, tensor<1024x1024xbf16>) -> tensor<1024x1024xf32>
  return %z : tensor<1024x1024xf32>
}
