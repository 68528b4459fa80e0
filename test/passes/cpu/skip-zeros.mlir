// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --skip-zeros | FileCheck %s

!x = tensor<64x512xf32>
!w = tensor<512x512xf32>

// Of the first weight's blocks of 1 by 16, 10% are not zero; of the second's single values, 60%.
module attributes {aicomp.densities = [[1, [array<i64: 1, 16, 10>]], [2, [array<i64: 1, 1, 60>]]]} {
  // CHECK-LABEL: @main
  // CHECK: %[[Y:.+]] = "graph.sparse_matmul"({{.*}}, %arg3) {tile = {{.*}}inputs = 1 : i64, outputs = 16
  // CHECK: "graph.matmul"(%[[Y]], %arg2)
  func.func @main(%x: !x, %first: !w {aicomp.weight}, %second: !w {aicomp.weight}, %bias: tensor<512xf32>) -> !x {
    %0 = "graph.matmul"(%x, %first) : (!x, !w) -> !x
    %1 = "graph.binary"(%0, %bias) {fn = "add"} : (!x, tensor<512xf32>) -> !x
    %2 = "graph.matmul"(%1, %second) : (!x, !w) -> !x
    return %2 : !x
  }
}
