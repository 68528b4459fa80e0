// RUN: aicomp-opt %s --split-input-file --target=cpu:znver4 --threads=2 --disable=fuse-reductions --graph-to-linalg \
// RUN:   --choose-lanes --assign-layouts --fuse-kernels --outline-kernels --order-updates --place-barriers \
// RUN:   --update-in-place | FileCheck %s

!t = tensor<200x200xf32>

// The reader of the old values goes first, and a barrier follows it.
// CHECK: aicomp.in_place = array<i64: 0>
// CHECK-LABEL: func.func @main
// CHECK-NEXT: call @{{.+}}(%arg0, %arg2) {{.+}} aicomp.wave = 0
// CHECK-NEXT: call @{{.+}}(%arg0, %arg1) {aicomp.after = 1 {{.+}} aicomp.overwrites = true, aicomp.wave = 1
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @main(%x: !t) -> (!t, !t) {
    %new = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
    %y = "graph.unary"(%x) {fn = "tanh"} : (!t) -> !t
    return %new, %y : !t, !t
  }
}

// -----

!t = tensor<200x200xf32>

// One kernel needs both the old values and the new.
// CHECK: aicomp.in_place = array<i64>
// CHECK-NOT: aicomp.overwrites
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @main(%x: !t) -> (!t, !t) {
    %new = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
    %y = "graph.binary"(%x, %new) {fn = "add"} : (!t, !t) -> !t
    return %new, %y : !t, !t
  }
}

// -----

!t = tensor<200x200xf32>

// A kernel that can fail needs the new values.
// CHECK: aicomp.in_place = array<i64>
// CHECK-NOT: aicomp.overwrites
module attributes {aicomp.updates = [array<i64: 0, 0>]} {
  func.func @main(%x: !t, %at: tensor<5x200xi64>) -> (!t, tensor<5x200xf32>) {
    %new = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
    %y = "graph.gather"(%new, %at) {axis = 0} : (!t, tensor<5x200xi64>) -> tensor<5x200xf32>
    return %new, %y : !t, tensor<5x200xf32>
  }
}
