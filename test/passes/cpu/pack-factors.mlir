// RUN: aicomp-opt %s --target=cpu:znver4 --graph-to-linalg --fuse-elementwise --pack-factors | aicomp-opt --target=cpu:znver4 --choose-lanes | FileCheck %s
// RUN: aicomp-opt %s --target=cpu:haswell --graph-to-linalg --fuse-elementwise --pack-factors | FileCheck %s --check-prefix=WIDE

// 33 products are 17 pairs, of which the last ends in a zero.
// CHECK-LABEL: @matmul
// CHECK-DAG: outs(%{{.+}} : tensor<16x17xi32>)
// CHECK-DAG: outs(%{{.+}} : tensor<17x64xi32>)
// CHECK: arith.mulf {{.*}} : vector<2xf32>
// CHECK: vector.reduction <add>

// WIDE-LABEL: @matmul
// WIDE: outs(%{{.+}} : tensor<16x33xf32>)
// WIDE-NOT: vector.reduction
func.func @matmul(%x: tensor<16x33xbf16>, %w: tensor<33x64xbf16> {aicomp.weight}) -> tensor<16x64xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<16x33xbf16>, tensor<33x64xbf16>) -> tensor<16x64xf32>
  return %y : tensor<16x64xf32>
}

// Packing the matrix would take as long as the product.
// CHECK-LABEL: @read_once
// CHECK-NOT: xi32>
func.func @read_once(%x: tensor<1x32xbf16>, %y: tensor<32x64xbf16>) -> tensor<1x64xf32> {
  %z = "graph.matmul"(%x, %y) : (tensor<1x32xbf16>, tensor<32x64xbf16>) -> tensor<1x64xf32>
  return %z : tensor<1x64xf32>
}
