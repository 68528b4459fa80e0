// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --disable=fuse-reductions --graph-to-linalg --choose-lanes \
// RUN:   --assign-layouts --fuse-kernels --outline-kernels --place-barriers --update-in-place | FileCheck %s

!t = tensor<200x200xf32>

// The caller's input stays as it is.
// CHECK-LABEL: func.func @chain
// CHECK-NEXT: %[[A:.+]] = memref.alloc
// CHECK-NEXT: call @{{.+}}(%arg0, %[[A]])
// CHECK-NEXT: call @{{.+}}(%[[A]], %[[A]])
// CHECK-NEXT: call @{{.+}}(%[[A]], %arg1)
func.func @chain(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  %y = "graph.unary"(%b) {fn = "erf"} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: func.func @needed_later
// CHECK-COUNT-2: memref.alloc
func.func @needed_later(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  %y = "graph.binary"(%a, %b) {fn = "add"} : (!t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: func.func @reads_other_elements
// CHECK-COUNT-2: memref.alloc
func.func @reads_other_elements(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.view"(%a) {map = affine_map<(i, j) -> (199 - i, j)>} : (!t) -> !t
  %y = "graph.unary"(%b) {fn = "erf"} : (!t) -> !t
  return %y : !t
}
