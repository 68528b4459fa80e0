// RUN: aicomp-opt %s --find-quantized | FileCheck %s

!t = tensor<4x8xf32>
!bytes = tensor<4x8xui8>
!one = tensor<f32>

// CHECK-LABEL: @pair
// CHECK: %[[BYTES:.+]] = "graph.quantize"(%arg0, {{.*}}greatest = 255 : i64, least = 0
// CHECK: "graph.dequantize"(%[[BYTES]], %arg1,
func.func @pair(%x: !t, %scale: !one) -> !t {
  %least = "graph.full"() {value = 0.0} : () -> !one
  %greatest = "graph.full"() {value = 255.0} : () -> !one
  %0 = "graph.unary"(%x) {fn = "round"} : (!t) -> !t
  %1 = "graph.binary"(%0, %least) {fn = "max"} : (!t, !one) -> !t
  %2 = "graph.binary"(%1, %greatest) {fn = "min"} : (!t, !one) -> !t
  %3 = "graph.cast"(%2) : (!t) -> !bytes
  %4 = "graph.cast"(%3) : (!bytes) -> !t
  %y = "graph.binary"(%4, %scale) {fn = "mul"} : (!t, !one) -> !t
  return %y : !t
}

// A zero point that may be any float is not one, and neither is a mask a quantised tensor.
// CHECK-LABEL: @other_arithmetic
// CHECK-NOT: graph.dequantize
func.func @other_arithmetic(%bytes: !bytes, %number: !one, %x: !t) -> (!t, !t) {
  %0 = "graph.cast"(%bytes) : (!bytes) -> !t
  %1 = "graph.binary"(%0, %number) {fn = "sub"} : (!t, !one) -> !t
  %shifted = "graph.binary"(%1, %number) {fn = "mul"} : (!t, !one) -> !t
  %masked = "graph.binary"(%0, %x) {fn = "mul"} : (!t, !t) -> !t
  return %shifted, %masked : !t, !t
}
