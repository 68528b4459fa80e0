// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --group-kernels --outline-kernels --overlap-launches | FileCheck %s

// CHECK: call @{{.*}}aicomp.wave = 0
// CHECK: call @{{.*}}aicomp.wave = 0
// CHECK: call @{{.*}}aicomp.wave = 1
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = "graph.unary"(%x) {fn = "exp"} : (tensor<8xf32>) -> tensor<8xf32>
  %b = "graph.unary"(%x) {fn = "sin"} : (tensor<8xf32>) -> tensor<8xf32>
  %y = "graph.binary"(%a, %b) {fn = "add"} : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
