// RUN: aicomp-opt %s --split-input-file --find-updates | FileCheck %s

// CHECK: #[[ROWS:.+]] = affine_map<(d0, d1, d2) -> (d1 + 3, d2)>
// CHECK-LABEL: func.func @slice
// CHECK-NOT: tensor.concat
// CHECK: %[[NEW:.+]] = "graph.update"(%arg0, {{.+}} map = #[[ROWS]]
// CHECK-NEXT: return %[[NEW]]
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @slice(%x: tensor<9x8xf32>, %part: tensor<2x8xf32>) -> tensor<9x8xf32> {
    %a = "graph.view"(%x) {map = affine_map<(i, j) -> (i, j)>} : (tensor<9x8xf32>) -> tensor<3x8xf32>
    %b = "graph.view"(%x) {map = affine_map<(i, j) -> (i + 5, j)>} : (tensor<9x8xf32>) -> tensor<4x8xf32>
    %y = tensor.concat dim(0) %a, %part, %b : (tensor<3x8xf32>, tensor<2x8xf32>, tensor<4x8xf32>) -> tensor<9x8xf32>
    return %y : tensor<9x8xf32>
  }
}

// -----

// CHECK-LABEL: func.func @rows
// CHECK: %[[CHECKED:.+]] = "graph.gather"
// CHECK-NEXT: "graph.update"(%arg0, %[[CHECKED]], %arg2)
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @rows(%x: tensor<9x8xf32>, %at: tensor<2x1xi64>, %part: tensor<2x8xf32>) -> tensor<9x8xf32> {
    %y = "graph.scatter"(%x, %at, %part) {combiner = "replace", axis = 0}
      : (tensor<9x8xf32>, tensor<2x1xi64>, tensor<2x8xf32>) -> tensor<9x8xf32>
    return %y : tensor<9x8xf32>
  }
}

// -----

// CHECK-LABEL: func.func @every_row_moves
// CHECK-NOT: graph.update
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @every_row_moves(%x: tensor<9x8xf32>, %part: tensor<2x8xf32>) -> tensor<9x8xf32> {
    %a = "graph.view"(%x) {map = affine_map<(i, j) -> (i + 2, j)>} : (tensor<9x8xf32>) -> tensor<7x8xf32>
    %y = tensor.concat dim(0) %a, %part : (tensor<7x8xf32>, tensor<2x8xf32>) -> tensor<9x8xf32>
    return %y : tensor<9x8xf32>
  }
}
