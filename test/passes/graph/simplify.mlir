// RUN: aicomp-opt %s --simplify --mlir-print-local-scope | FileCheck %s

!t = tensor<4x6xf32>
!number = tensor<f32>

// CHECK-LABEL: @views_that_cancel
// CHECK-NEXT: return %arg0
func.func @views_that_cancel(%x: !t) -> !t {
  %a = "graph.reshape"(%x) : (!t) -> tensor<24xf32>
  %b = "graph.reshape"(%a) : (tensor<24xf32>) -> !t
  %c = "graph.transpose"(%b) {permutation = array<i64: 1, 0>} : (!t) -> tensor<6x4xf32>
  %d = "graph.transpose"(%c) {permutation = array<i64: 1, 0>} : (tensor<6x4xf32>) -> !t
  return %d : !t
}

// CHECK-LABEL: @slice_of_a_slice
// CHECK-NEXT: "graph.view"(%arg0) {map = affine_map<(d0) -> (d0 * 2 + 3)>}
// CHECK-NEXT: return
func.func @slice_of_a_slice(%x: tensor<16xf32>) -> tensor<4xf32> {
  %a = "graph.view"(%x) {map = affine_map<(i) -> (2 * i + 1)>} : (tensor<16xf32>) -> tensor<8xf32>
  %b = "graph.view"(%a) {map = affine_map<(i) -> (i + 1)>} : (tensor<8xf32>) -> tensor<4xf32>
  return %b : tensor<4xf32>
}

// CHECK-LABEL: @a_flip_keeps_the_type_but_is_no_identity
// CHECK-NEXT: "graph.view"
func.func @a_flip_keeps_the_type_but_is_no_identity(%x: !t) -> !t {
  %y = "graph.view"(%x) {map = affine_map<(i, j) -> (3 - i, j)>} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @neutral_operands
// CHECK-NEXT: return %arg0
func.func @neutral_operands(%x: !t) -> !t {
  %one = "graph.full"() {value = 1.0} : () -> !number
  %zero = "graph.full"() {value = 0.0} : () -> !number
  %minus_zero = "graph.full"() {value = -0.0} : () -> !number
  %a = "graph.binary"(%one, %x) {fn = "mul"} : (!number, !t) -> !t
  %b = "graph.binary"(%a, %zero) {fn = "sub"} : (!t, !number) -> !t
  %c = "graph.binary"(%b, %minus_zero) {fn = "add"} : (!t, !number) -> !t
  return %c : !t
}

// -0 + 0 is +0, and so is -0 - -0.
// CHECK-LABEL: @signed_zero
// CHECK: fn = "add"
// CHECK: fn = "sub"
func.func @signed_zero(%x: !t) -> (!t, !t) {
  %zero = "graph.full"() {value = 0.0} : () -> !number
  %minus_zero = "graph.full"() {value = -0.0} : () -> !number
  %a = "graph.binary"(%x, %zero) {fn = "add"} : (!t, !number) -> !t
  %b = "graph.binary"(%x, %minus_zero) {fn = "sub"} : (!t, !number) -> !t
  return %a, %b : !t, !t
}

// Each of these is NaN for an infinity or a NaN.
// CHECK-LABEL: @nan_and_infinity
// CHECK: fn = "mul"
// CHECK: fn = "sub"
// CHECK: fn = "div"
func.func @nan_and_infinity(%x: !t) -> (!t, !t, !t) {
  %zero = "graph.full"() {value = 0.0} : () -> !number
  %a = "graph.binary"(%x, %zero) {fn = "mul"} : (!t, !number) -> !t
  %b = "graph.binary"(%x, %x) {fn = "sub"} : (!t, !t) -> !t
  %c = "graph.binary"(%x, %x) {fn = "div"} : (!t, !t) -> !t
  return %a, %b, %c : !t, !t, !t
}

// Only a power of two has an exact reciprocal.
// CHECK-LABEL: @divisions
// CHECK: %[[QUARTER:.+]] = "graph.full"() {value = 2.5{{0*}}e-01
// CHECK: (%arg0, %[[QUARTER]]) {fn = "mul"}
// CHECK: fn = "div"
func.func @divisions(%x: !t) -> (!t, !t) {
  %three = "graph.full"() {value = 3.0} : () -> !number
  %four = "graph.full"() {value = 4.0} : () -> !number
  %a = "graph.binary"(%x, %four) {fn = "div"} : (!t, !number) -> !t
  %b = "graph.binary"(%x, %three) {fn = "div"} : (!t, !number) -> !t
  return %a, %b : !t, !t
}

// 100 + 100 wraps to -56, as the two additions would.
// CHECK-LABEL: @integer_constants
// CHECK-NEXT: value = -56
// CHECK-NEXT: fn = "add"
// CHECK-NEXT: return
func.func @integer_constants(%x: tensor<4xi8>) -> tensor<4xi8> {
  %hundred = "graph.full"() {value = 100} : () -> tensor<i8>
  %a = "graph.binary"(%x, %hundred) {fn = "add"} : (tensor<4xi8>, tensor<i8>) -> tensor<4xi8>
  %b = "graph.binary"(%a, %hundred) {fn = "add"} : (tensor<4xi8>, tensor<i8>) -> tensor<4xi8>
  return %b : tensor<4xi8>
}

// The first product may overflow to infinity.
// CHECK-LABEL: @up_and_down
// CHECK-COUNT-2: fn = "mul"
func.func @up_and_down(%x: !t) -> !t {
  %two = "graph.full"() {value = 2.0} : () -> !number
  %half = "graph.full"() {value = 0.5} : () -> !number
  %a = "graph.binary"(%x, %two) {fn = "mul"} : (!t, !number) -> !t
  %b = "graph.binary"(%a, %half) {fn = "mul"} : (!t, !number) -> !t
  return %b : !t
}

// CHECK-LABEL: @widening_cast
// CHECK-NEXT: return %arg0
func.func @widening_cast(%x: !t) -> !t {
  %a = "graph.cast"(%x) : (!t) -> tensor<4x6xf64>
  %b = "graph.cast"(%a) : (tensor<4x6xf64>) -> !t
  return %b : !t
}

// CHECK-LABEL: @casts_that_round
// CHECK-COUNT-4: "graph.cast"
func.func @casts_that_round(%x: !t) -> (!t, !t) {
  %a = "graph.cast"(%x) : (!t) -> tensor<4x6xf16>
  %b = "graph.cast"(%a) : (tensor<4x6xf16>) -> !t
  %c = "graph.cast"(%x) : (!t) -> tensor<4x6xi64>
  %d = "graph.cast"(%c) : (tensor<4x6xi64>) -> !t
  return %b, %d : !t, !t
}

!signal = tensor<1x2x8xf32>
!padded = tensor<1x2x10xf32>
!filter = tensor<2x2x3xf32>

// A convolution pads with zeros, and with nothing else.
// CHECK-LABEL: @padding
// CHECK: %[[ONES:.+]] = "graph.pad"
// CHECK-NEXT: "graph.conv"(%arg0, %arg1) {{.*}}low = array<i64: 1>
// CHECK-NEXT: "graph.conv"(%[[ONES]], %arg1) {{.*}}low = array<i64: 0>
func.func @padding(%x: !signal, %w: !filter) -> (!signal, !signal) {
  %zeros = "graph.pad"(%x) {low = array<i64: 0, 0, 1>, value = 0.0} : (!signal) -> !padded
  %ones = "graph.pad"(%x) {low = array<i64: 0, 0, 1>, value = 1.0} : (!signal) -> !padded
  %a = "graph.conv"(%zeros, %w) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!padded, !filter) -> !signal
  %b = "graph.conv"(%ones, %w) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>} : (!padded, !filter) -> !signal
  return %a, %b : !signal, !signal
}
