// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --fuse-elementwise --choose-lanes \
// RUN:   | FileCheck %s --implicit-check-not=linalg.generic

!t = tensor<256x256xf32>

// Vectors follow the caller's layout, with no copy.
// CHECK-LABEL: @row_major
// CHECK: linalg.generic {{.*}}aicomp.lanes = 1
func.func @row_major(%x: !t) -> !t {
  %y = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @column_major
// CHECK: linalg.generic {{.*}}aicomp.lanes = 0
func.func @column_major(%x: !t {aicomp.strides = array<i64: 1, 256>}) -> (!t {aicomp.strides = array<i64: 1, 256>}) {
  %y = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @along_the_reduction
// CHECK: linalg.generic {{.*}}"parallel", "reduction"]{{.*}}aicomp.lanes = 2
func.func @along_the_reduction(%x: !t) -> tensor<256x1xf32> {
  %y = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 1>} : (!t) -> tensor<256x1xf32>
  return %y : tensor<256x1xf32>
}

// CHECK-LABEL: @transposing_copy
// CHECK: linalg.generic {{.*}}aicomp.unroll = array<i64: {{16, 1|1, 16}}>
func.func @transposing_copy(%x: !t) -> !t {
  %y = "graph.transpose"(%x) {permutation = array<i64: 1, 0>} : (!t) -> !t
  return %y : !t
}

!image = tensor<1x64x9x9xf32>
!filters = tensor<64x64x3x3xf32>
!result = tensor<1x64x7x7xf32>

// The vectors run along the filters, which a copy of the weight makes contiguous.
// CHECK-LABEL: @channels_last
// CHECK: %[[PACKED:.+]] = linalg.generic {{.*}}ins(%arg1 : {{.*}}aicomp.lanes = 0
// CHECK: linalg.generic {{.*}}ins(%arg0, %[[PACKED]] : {{.*}}aicomp.lanes = 1
func.func @channels_last(%x: !image {aicomp.strides = array<i64: 5184, 1, 576, 64>}, %w: !filters {aicomp.weight}) -> (!result {aicomp.strides = array<i64: 3136, 1, 448, 64>}) {
  %y = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !result
  return %y : !result
}
