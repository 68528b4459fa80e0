// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --mlir-print-local-scope | FileCheck %s

!t = tensor<4x8xf32>

// CHECK-LABEL: @broadcast
// CHECK: linalg.generic {{.*}}affine_map<(d0, d1) -> (d1)>{{.*}}iterator_types = ["parallel", "parallel"]
// CHECK: arith.addf
func.func @broadcast(%x: !t, %bias: tensor<8xf32>) -> !t {
  %y = "graph.binary"(%x, %bias) {fn = "add"} : (!t, tensor<8xf32>) -> !t
  return %y : !t
}

// CHECK-LABEL: @matmul
// CHECK: linalg.fill
// CHECK: iterator_types = ["parallel", "parallel", "reduction"]
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
func.func @matmul(%x: !t, %w: tensor<8x8xf32>) -> !t {
  %y = "graph.matmul"(%x, %w) : (!t, tensor<8x8xf32>) -> !t
  return %y : !t
}

!signal = tensor<1x2x8xf32>

// The padding is a nest of its own, so the contraction has no tests.
// CHECK-LABEL: @convolution
// CHECK: %[[PADDED:.+]] = linalg.generic {{.*}}outs(%{{.+}} : tensor<1x2x10xf32>)
// CHECK: "reduction", "reduction"]} ins(%[[PADDED]], %arg1
// CHECK-NEXT: ^bb0
// CHECK-NEXT: arith.mulf
func.func @convolution(%x: !signal, %w: tensor<2x2x3xf32>) -> !signal {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1>, low = array<i64: 1>, dilations = array<i64: 1>} : (!signal, tensor<2x2x3xf32>) -> !signal
  return %y : !signal
}

// CHECK-LABEL: @gather
// CHECK: cf.assert {{.*}}"INDEX_OUT_OF_RANGE"
// CHECK: tensor.extract %arg0
func.func @gather(%x: !t, %indices: tensor<4x8xi64>) -> !t {
  %y = "graph.gather"(%x, %indices) {axis = 0} : (!t, tensor<4x8xi64>) -> !t
  return %y : !t
}

// Each result needs a buffer of its own.
// CHECK-LABEL: @input_returned_twice
// CHECK: %[[FIRST:.+]] = linalg.generic
// CHECK: %[[SECOND:.+]] = linalg.generic
// CHECK: return %[[FIRST]], %[[SECOND]]
func.func @input_returned_twice(%x: !t) -> (!t, !t) {
  return %x, %x : !t, !t
}

// A long scan stays, for a kernel of its own.
// CHECK-LABEL: @scans
// CHECK: "parallel", "reduction"]
// CHECK: "graph.scan"(%arg1)
func.func @scans(%short: !t, %long: tensor<500xf32>) -> (!t, tensor<500xf32>) {
  %a = "graph.scan"(%short) {combiner = "add", axis = 1} : (!t) -> !t
  %b = "graph.scan"(%long) {combiner = "add", axis = 0} : (tensor<500xf32>) -> tensor<500xf32>
  return %a, %b : !t, tensor<500xf32>
}
