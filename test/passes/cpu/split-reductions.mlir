// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --split-reductions | FileCheck %s --implicit-check-not=linalg.generic

// The last chunk is short, and what lies past its end counts as -inf.
// CHECK-LABEL: @one_long_maximum
// CHECK: %[[CHUNKS:.+]] = linalg.generic {{.*}}outs(%{{.+}} : tensor<{{[0-9]+}}x1xf32>)
// CHECK: arith.constant 0xFF800000
// CHECK: linalg.generic {{.*}}ins(%[[CHUNKS]] : {{.*}}outs(%{{.+}} : tensor<1xf32>)
func.func @one_long_maximum(%x: tensor<1000003xf32>) -> tensor<1xf32> {
  %y = "graph.reduce"(%x) {combiner = "max", axes = array<i64: 0>} : (tensor<1000003xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}

// CHECK-LABEL: @deep_matmul
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<{{[0-9]+}}x64x64xf32>)
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<64x64xf32>)
func.func @deep_matmul(%x: tensor<64x65536xf32>, %y: tensor<65536x64xf32>) -> tensor<64x64xf32> {
  %z = "graph.matmul"(%x, %y) : (tensor<64x65536xf32>, tensor<65536x64xf32>) -> tensor<64x64xf32>
  return %z : tensor<64x64xf32>
}

// CHECK-LABEL: @enough_rows_for_every_thread
// CHECK: linalg.generic
func.func @enough_rows_for_every_thread(%x: tensor<4096x100000xf32>) -> tensor<4096x1xf32> {
  %y = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 1>} : (tensor<4096x100000xf32>) -> tensor<4096x1xf32>
  return %y : tensor<4096x1xf32>
}

// CHECK-LABEL: @short
// CHECK: linalg.generic
func.func @short(%x: tensor<1000xf32>) -> tensor<1xf32> {
  %y = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 0>} : (tensor<1000xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}
