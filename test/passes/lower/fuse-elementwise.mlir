// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --fuse-elementwise | FileCheck %s --implicit-check-not=linalg.generic

!t = tensor<64x64xf32>

// CHECK-LABEL: @chain
// CHECK: linalg.generic
// CHECK: math.exp
// CHECK-NEXT: math.tanh
func.func @chain(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.transpose"(%a) {permutation = array<i64: 1, 0>} : (!t) -> !t
  %c = "graph.unary"(%b) {fn = "tanh"} : (!t) -> !t
  return %c : !t
}

// CHECK-LABEL: @diamond
// CHECK: linalg.generic
// CHECK: %[[TOP:.+]] = math.exp
// CHECK-DAG: math.tanh %[[TOP]]
// CHECK-DAG: math.erf %[[TOP]]
func.func @diamond(%x: !t) -> !t {
  %top = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %left = "graph.unary"(%top) {fn = "tanh"} : (!t) -> !t
  %right = "graph.unary"(%top) {fn = "erf"} : (!t) -> !t
  %y = "graph.binary"(%left, %right) {fn = "add"} : (!t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @cheap_producer_is_duplicated
// CHECK: linalg.generic
// CHECK: arith.mulf
// CHECK-NEXT: math.exp
// CHECK: linalg.generic
// CHECK: arith.mulf
// CHECK-NEXT: math.tanh
func.func @cheap_producer_is_duplicated(%x: !t) -> (!t, !t) {
  %square = "graph.binary"(%x, %x) {fn = "mul"} : (!t, !t) -> !t
  %a = "graph.unary"(%square) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%square) {fn = "tanh"} : (!t) -> !t
  return %a, %b : !t, !t
}

// Inlined, it would be computed once for each row.
// CHECK-LABEL: @costly_producer_is_not
// CHECK: linalg.generic {{.*}}outs(%{{.+}} : tensor<64xf32>)
// CHECK: math.erf
// CHECK: linalg.generic
func.func @costly_producer_is_not(%x: !t, %row: tensor<64xf32>) -> !t {
  %a = "graph.unary"(%row) {fn = "erf"} : (tensor<64xf32>) -> tensor<64xf32>
  %y = "graph.binary"(%x, %a) {fn = "add"} : (!t, tensor<64xf32>) -> !t
  return %y : !t
}

// CHECK-LABEL: @into_and_after_a_reduction
// CHECK: %[[SUM:.+]] = linalg.generic {{.*}}aicomp.in_registers
// CHECK: math.exp
// CHECK: linalg.generic {{.*}}ins(%[[SUM]] :
// CHECK: math.log
func.func @into_and_after_a_reduction(%x: !t) -> tensor<64x1xf32> {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.reduce"(%a) {combiner = "add", axes = array<i64: 1>} : (!t) -> tensor<64x1xf32>
  %c = "graph.unary"(%b) {fn = "log"} : (tensor<64x1xf32>) -> tensor<64x1xf32>
  return %c : tensor<64x1xf32>
}

// The transpose becomes indexing and the addition an epilogue. Arithmetic stays out of the innermost loop.
// CHECK-LABEL: @around_a_matmul
// CHECK: %[[POWERS:.+]] = linalg.generic
// CHECK: math.exp
// CHECK: %[[PRODUCT:.+]] = linalg.generic {{.*}}ins(%[[POWERS]], %arg1 {{.*}}aicomp.in_registers
// CHECK: linalg.generic {{.*}}ins(%[[PRODUCT]], %arg0
func.func @around_a_matmul(%x: !t, %w: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.transpose"(%w) {permutation = array<i64: 1, 0>} : (!t) -> !t
  %c = "graph.matmul"(%a, %b) : (!t, !t) -> !t
  %d = "graph.binary"(%c, %x) {fn = "add"} : (!t, !t) -> !t
  return %d : !t
}

// CHECK-LABEL: @a_returned_product_has_no_epilogue
// CHECK: %[[PRODUCT:.+]] = linalg.generic
// CHECK-NOT: aicomp.in_registers
// CHECK: linalg.generic {{.*}}ins(%[[PRODUCT]] :
func.func @a_returned_product_has_no_epilogue(%x: !t) -> (!t, !t) {
  %a = "graph.matmul"(%x, %x) : (!t, !t) -> !t
  %b = "graph.unary"(%a) {fn = "exp"} : (!t) -> !t
  return %a, %b : !t, !t
}
