// RUN: aicomp-opt %s --remove-empty | FileCheck %s

!empty = tensor<4x0xf32>
!column = tensor<4x1xf32>

// CHECK-LABEL: @empty_result
// CHECK-NEXT: "graph.full"() {{.*}} -> tensor<4x0xf32>
// CHECK-NEXT: return
func.func @empty_result(%x: !empty) -> !empty {
  %y = "graph.unary"(%x) {fn = "exp"} : (!empty) -> !empty
  return %y : !empty
}

// CHECK-LABEL: @reductions_of_nothing
// CHECK-NEXT: "graph.full"() {value = 1.0
// CHECK-NEXT: "graph.full"() {value = 0
// CHECK-NEXT: return
func.func @reductions_of_nothing(%x: !empty, %w: tensor<0x1xf32>) -> (!column, !column) {
  %a = "graph.reduce"(%x) {combiner = "mul", axes = array<i64: 1>} : (!empty) -> !column
  %b = "graph.matmul"(%x, %w) : (!empty, tensor<0x1xf32>) -> !column
  return %a, %b : !column, !column
}

// CHECK-LABEL: @empty_part
// CHECK-NEXT: tensor.concat dim(1) %arg1, %arg1 :
func.func @empty_part(%x: !empty, %y: !column) -> tensor<4x2xf32> {
  %z = tensor.concat dim(1) %y, %x, %y : (!column, !empty, !column) -> tensor<4x2xf32>
  return %z : tensor<4x2xf32>
}

// CHECK-LABEL: @rank_zero_has_an_element
// CHECK-NEXT: fn = "exp"
func.func @rank_zero_has_an_element(%x: tensor<f32>) -> tensor<f32> {
  %y = "graph.unary"(%x) {fn = "exp"} : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
