// RUN: aicomp-opt %s --split-input-file --quantize-weights | FileCheck %s

// 44 inputs are padded to three groups, of two words each.
// CHECK-LABEL: @groups
// CHECK: "graph.quantize"{{.*}}greatest = 15 : i64, least = 0
// CHECK: %[[STEPS:.+]] = "graph.unpack"{{.*}}(tensor<5x6xi32>) -> tensor<5x48xf32>
// CHECK: "graph.dequantize"(%[[STEPS]], {{.*}}(tensor<5x48xf32>, tensor<5x48xbf16>, tensor<5x48xbf16>)
// CHECK: "graph.pad"(%arg0){{.*}} -> tensor<2x48xf32>
// CHECK: "graph.matmul"{{.*}}(tensor<2x48xf32>, tensor<48x5xf32>)
module attributes {aicomp.weights = "int4", aicomp.group_size = 16} {
  func.func @groups(%x: tensor<2x44xf32>, %w: tensor<44x5xf32> {aicomp.weight}) -> tensor<2x5xf32> {
    %y = "graph.matmul"(%x, %w) : (tensor<2x44xf32>, tensor<44x5xf32>) -> tensor<2x5xf32>
    return %y : tensor<2x5xf32>
  }
}

// -----

!table = tensor<9x32xf32>

module attributes {aicomp.weights = "int8"} {
  // A table and the layer that is tied to it share their bytes.
  // CHECK-LABEL: @tied
  // CHECK: %[[BYTES:.+]] = "graph.quantize"(%arg1, {{.*}} -> tensor<9x32xi8>
  // CHECK: "graph.gather"(%[[BYTES]],
  // CHECK-NOT: "graph.quantize"
  // CHECK: "graph.dequantize"(%[[BYTES]],
  func.func @tied(%ids: tensor<2xi64>, %w: !table {aicomp.weight}) -> tensor<2x9xf32> {
    %places = "graph.view"(%ids) {map = affine_map<(d0, d1) -> (d0)>} : (tensor<2xi64>) -> tensor<2x32xi64>
    %x = "graph.gather"(%w, %places) {axis = 0} : (!table, tensor<2x32xi64>) -> tensor<2x32xf32>
    %t = "graph.transpose"(%w) {permutation = array<i64: 1, 0>} : (!table) -> tensor<32x9xf32>
    %y = "graph.matmul"(%x, %t) : (tensor<2x32xf32>, tensor<32x9xf32>) -> tensor<2x9xf32>
    return %y : tensor<2x9xf32>
  }

  // CHECK-LABEL: @no_weight
  // CHECK-NEXT: "graph.matmul"(%arg0, %arg1)
  func.func @no_weight(%x: tensor<2x9xf32>, %y: !table) -> tensor<2x32xf32> {
    %z = "graph.matmul"(%x, %y) : (tensor<2x9xf32>, !table) -> tensor<2x32xf32>
    return %z : tensor<2x32xf32>
  }
}
