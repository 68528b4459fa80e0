// RUN: aicomp-opt %s --target=cuda:sm_90a --unroll-recurrences | FileCheck %s

// CHECK-LABEL: @two_steps
// CHECK-COUNT-2: "graph.matmul"
// CHECK-NOT: graph.matmul
// CHECK: tensor.concat {{.*}} -> tensor<3x1x4xf32>
// CHECK-NOT: graph.recurrence
func.func @two_steps(%x: tensor<2x1x4xf32>, %w: tensor<1x4x1x16xf32>, %b: tensor<4xf32>, %h: tensor<1x1x4xf32>) -> tensor<3x1x4xf32> {
  %y = "graph.recurrence"(%x, %w, %b, %h) {cell = "rnn_tanh"}
    : (tensor<2x1x4xf32>, tensor<1x4x1x16xf32>, tensor<4xf32>, tensor<1x1x4xf32>) -> tensor<3x1x4xf32>
  return %y : tensor<3x1x4xf32>
}

// CHECK-LABEL: @scan
// CHECK-NEXT: "graph.scan"
func.func @scan(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "graph.scan"(%x) {combiner = "add", axis = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
