// RUN: aicomp-opt %s --target=cuda:sm_90a --reduce-in-levels | FileCheck %s

// CHECK-LABEL: @one_result
// CHECK: "graph.pad"{{.*}}value = 0xFFF0000000000000
// CHECK: "graph.reduce"{{.*}}(tensor<13x8192xf32>) -> tensor<13x1xf32>
// CHECK: "graph.reduce"{{.*}}(tensor<13x1xf32>) -> tensor<1x1xf32>
func.func @one_result(%x: tensor<100000xf32>) -> tensor<1xf32> {
  %y = "graph.reduce"(%x) {combiner = "max", axes = array<i64: 0>} : (tensor<100000xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}

// CHECK-LABEL: @many_results
// CHECK-NEXT: graph.reduce
// CHECK-NEXT: return
func.func @many_results(%x: tensor<512x100000xf32>) -> tensor<512x1xf32> {
  %y = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 1>} : (tensor<512x100000xf32>) -> tensor<512x1xf32>
  return %y : tensor<512x1xf32>
}

// CHECK-LABEL: @long_scan
// CHECK-DAG: "graph.scan"{{.*}}(tensor<32x1xf32>)
// CHECK-DAG: "graph.scan"{{.*}}(tensor<32x32xf32>)
func.func @long_scan(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %y = "graph.scan"(%x) {combiner = "add", axis = 0} : (tensor<1000xf32>) -> tensor<1000xf32>
  return %y : tensor<1000xf32>
}
