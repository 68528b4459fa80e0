// RUN: aicomp-opt %s --target=cuda:sm_90a --sort-by-ranks --graph-dce | FileCheck %s

// CHECK-LABEL: @one_run
// CHECK: "graph.reduce"{{.*}}(tensor<3x50x50xi32>)
// CHECK-NOT: graph.gather
// CHECK: graph.scatter
func.func @one_run(%x: tensor<3x50xf32>) -> tensor<3x5xi64> {
  %y = "graph.sort"(%x) {axis = 1, descending = true} : (tensor<3x50xf32>) -> tensor<3x5xi64>
  return %y : tensor<3x5xi64>
}

// CHECK-LABEL: @two_runs
// CHECK: "graph.reduce"{{.*}}(tensor<1x2000x1024xi32>)
// CHECK-COUNT-11: graph.gather
// CHECK-NOT: graph.gather
// CHECK: graph.scatter
func.func @two_runs(%x: tensor<2000xf32>) -> tensor<2000xi64> {
  %y = "graph.sort"(%x) {axis = 0, descending = false} : (tensor<2000xf32>) -> tensor<2000xi64>
  return %y : tensor<2000xi64>
}
