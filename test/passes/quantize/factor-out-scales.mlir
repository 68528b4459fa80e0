// RUN: aicomp-opt %s --factor-out-scales | FileCheck %s

!x = tensor<3x8xf32>
!w = tensor<8x5xf32>
!y = tensor<3x5xf32>
!bytes = tensor<8x5xi8>
!one = tensor<f32>

// CHECK-LABEL: @integers
// CHECK: %[[TOTAL:.+]] = "graph.matmul"(%arg0, %arg1) : (tensor<3x8xui8>, tensor<8x5xi8>) -> tensor<3x5xi32>
// CHECK: "graph.reduce"{{.*}} -> tensor<1x5xi32>
// CHECK: "graph.binary"(%[[TOTAL]], {{.*}}fn = "sub"
// CHECK-NOT: graph.dequantize
func.func @integers(%a: tensor<3x8xui8>, %b: !bytes {aicomp.weight}, %scale: !one {aicomp.weight}) -> !y {
  %zero = "graph.full"() {value = 0.0} : () -> !one
  %seven = "graph.full"() {value = 7.0} : () -> !one
  %x = "graph.dequantize"(%a, %scale, %seven) : (tensor<3x8xui8>, !one, !one) -> !x
  %w = "graph.dequantize"(%b, %scale, %zero) : (!bytes, !one, !one) -> !w
  %y = "graph.matmul"(%x, %w) : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @scale_for_each_output
// CHECK: %[[STEPS:.+]] = "graph.unpack"(%arg1)
// CHECK: %[[TOTAL:.+]] = "graph.matmul"(%arg0, %[[STEPS]])
// CHECK: "graph.binary"(%[[TOTAL]], {{.*}}fn = "mul"
func.func @scale_for_each_output(%x: !x, %b: !bytes {aicomp.weight}, %scale: tensor<5xf32> {aicomp.weight}) -> !y {
  %zero = "graph.full"() {value = 0.0} : () -> !one
  %w = "graph.dequantize"(%b, %scale, %zero) : (!bytes, tensor<5xf32>, !one) -> !w
  %y = "graph.matmul"(%x, %w) : (!x, !w) -> !y
  return %y : !y
}

// A scale that changes along the sum stays in it.
// CHECK-LABEL: @scale_for_each_input
// CHECK: %[[W:.+]] = "graph.dequantize"(%arg1, %arg2,
// CHECK: "graph.matmul"(%arg0, %[[W]])
func.func @scale_for_each_input(%x: !x, %b: !bytes {aicomp.weight}, %scale: tensor<8x1xf32> {aicomp.weight}) -> !y {
  %zero = "graph.full"() {value = 0.0} : () -> !one
  %w = "graph.dequantize"(%b, %scale, %zero) : (!bytes, tensor<8x1xf32>, !one) -> !w
  %y = "graph.matmul"(%x, %w) : (!x, !w) -> !y
  return %y : !y
}
