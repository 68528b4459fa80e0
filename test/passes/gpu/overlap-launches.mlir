// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --group-kernels --outline-kernels --overlap-launches | FileCheck %s
// RUN: aicomp-opt %s --target=cuda:sm_90a --disable=elide-barriers --graph-to-linalg --group-kernels --outline-kernels \
// RUN:   --overlap-launches | FileCheck %s --check-prefix=OFF

// OFF: aicomp.wave = 2

// CHECK: call @{{.*}}aicomp.wave = 0
// CHECK: call @{{.*}}aicomp.wave = 0
// CHECK: call @{{.*}}aicomp.wave = 1
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = "graph.unary"(%x) {fn = "exp"} : (tensor<8xf32>) -> tensor<8xf32>
  %b = "graph.unary"(%x) {fn = "sin"} : (tensor<8xf32>) -> tensor<8xf32>
  %y = "graph.binary"(%a, %b) {fn = "add"} : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
