// RUN: aicomp-opt %s --shrink-fills | FileCheck %s

!table = tensor<1000x8xf32>

// CHECK-LABEL: @into_zeros
// CHECK-NEXT: %[[ZERO:.+]] = "graph.full"() {{.*}} -> tensor<1x1xf32>
// CHECK-NEXT: "graph.scatter"(%[[ZERO]], {{.*}} -> tensor<1000x8xf32>
func.func @into_zeros(%ids: tensor<4x1xi64>, %rows: tensor<4x8xf32>) -> !table {
  %zeros = "graph.full"() {value = 0.0 : f64} : () -> !table
  %y = "graph.scatter"(%zeros, %ids, %rows) {combiner = "add", axis = 0} : (!table, tensor<4x1xi64>, tensor<4x8xf32>) -> !table
  return %y : !table
}

// CHECK-LABEL: @and_added
// CHECK-NEXT: %[[SUM:.+]] = "graph.scatter"(%arg0,
// CHECK-NEXT: return %[[SUM]]
func.func @and_added(%x: !table, %ids: tensor<4x1xi64>, %rows: tensor<4x8xf32>) -> !table {
  %zeros = "graph.full"() {value = 0.0 : f64} : () -> !table
  %y = "graph.scatter"(%zeros, %ids, %rows) {combiner = "add", axis = 0} : (!table, tensor<4x1xi64>, tensor<4x8xf32>) -> !table
  %z = "graph.binary"(%x, %y) {fn = "add"} : (!table, !table) -> !table
  return %z : !table
}

// CHECK-LABEL: @into_an_input
// CHECK-NEXT: "graph.scatter"(%arg0,
func.func @into_an_input(%x: !table, %ids: tensor<4x1xi64>, %rows: tensor<4x8xf32>) -> !table {
  %y = "graph.scatter"(%x, %ids, %rows) {combiner = "add", axis = 0} : (!table, tensor<4x1xi64>, tensor<4x8xf32>) -> !table
  return %y : !table
}
