// RUN: aicomp-opt %s --split-input-file --verify-diagnostics

func.func @inner_sizes(%a: tensor<2x3xf32>, %b: tensor<4x5xf32>) {
  // expected-error @+1 {{cannot multiply float32[2, 3] by float32[4, 5]}}
  %0 = "graph.matmul"(%a, %b) : (tensor<2x3xf32>, tensor<4x5xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @result_type(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{gives float32[2, 1], but its type says float32[2]}}
  %0 = "graph.reduce"(%a) {combiner = "add", axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @broadcast(%a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{cannot broadcast the shapes}}
  %0 = "graph.binary"(%a, %b) {fn = "add"} : (tensor<2xf32>, tensor<3xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @mixed_types(%a: tensor<2xf32>, %b: tensor<2xi64>) {
  // expected-error @+1 {{needs operands of one type}}
  %0 = "graph.binary"(%a, %b) {fn = "add"} : (tensor<2xf32>, tensor<2xi64>) -> tensor<2xf32>
  return
}

// -----

func.func @function_of_integers(%a: tensor<2xi32>) {
  // expected-error @+1 {{has no function 'exp' of int32}}
  %0 = "graph.unary"(%a) {fn = "exp"} : (tensor<2xi32>) -> tensor<2xi32>
  return
}

// -----

func.func @narrow_arithmetic(%a: tensor<2xbf16>) {
  // expected-error @+1 {{to be cast to float32 first}}
  %0 = "graph.unary"(%a) {fn = "exp"} : (tensor<2xbf16>) -> tensor<2xbf16>
  return
}

// -----

func.func @missing_attribute(%a: tensor<2xf32>) {
  // expected-error @+1 {{attribute "fn" is expected but not provided}}
  %0 = "graph.unary"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @attribute_kind(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{'graph.transpose' op}}
  %0 = "graph.transpose"(%a) {permutation = 1.5} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  return
}

// -----

func.func @element_count(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot reshape float32[2, 3] to [7]}}
  %0 = "graph.reshape"(%a) : (tensor<2x3xf32>) -> tensor<7xf32>
  return
}

// -----

func.func @view_outside(%a: tensor<4xf32>) {
  // expected-error @+1 {{reads position 4 of an axis of size 4}}
  %0 = "graph.view"(%a) {map = affine_map<(d0) -> (d0 * 2)>} : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @axis(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs distinct axes of float32[4], not [1]}}
  %0 = "graph.softmax"(%a) {axis = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @channels(%x: tensor<1x5x8xf32>, %w: tensor<4x2x3xf32>) {
  // expected-error @+1 {{cannot convolve}}
  %0 = "graph.conv"(%x, %w) {strides = array<i64: 1>, low = array<i64: 0>, dilations = array<i64: 1>}
      : (tensor<1x5x8xf32>, tensor<4x2x3xf32>) -> tensor<1x4x6xf32>
  return
}

// -----

func.func @float_indices(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot index axis 0}}
  %0 = "graph.gather"(%a, %a) {axis = 0} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @size_with_no_name(%a: tensor<?xf32>) {
  // expected-error @+1 {{needs an encoding that spells its shape}}
  %0 = "graph.unary"(%a) {fn = "exp"} : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

!row = tensor<?xf32, affine_map<()[s0] -> (s0)>>
func.func @size_with_no_argument(%a: !row) {
  // expected-error @+1 {{uses more run-time sizes than the 0 that its function takes first}}
  %0 = "graph.unary"(%a) {fn = "exp"} : (!row) -> !row
  return
}

// -----

!row = tensor<?xf32, affine_map<()[s0] -> (s0)>>
!other = tensor<?xf32, affine_map<()[s0, s1] -> (s1)>>
func.func @different_symbols(%s0: index, %s1: index, %a: !row, %b: !other) {
  %valid = "graph.binary"(%a, %a) {fn = "add"} : (!row, !row) -> !row
  // expected-error @+1 {{cannot broadcast the shapes [[s0], [s1]]}}
  %0 = "graph.binary"(%a, %b) {fn = "add"} : (!row, !other) -> !row
  return
}
