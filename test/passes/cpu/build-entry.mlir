// RUN: aicomp-opt %s --split-input-file --target=cpu:znver4 --threads=2 --cpu-affine --build-entry | FileCheck %s

!t = tensor<1024x1024xf32>

// CHECK-LABEL: module attributes {aicomp.main_bytes =
// CHECK: func.func private @main_thread(%{{.+}}: !llvm.ptr, %{{.+}}: i64, %{{.+}}: i64)
// CHECK-NOT: {{memref.alloc|@start_wave}}
// CHECK: call @kernel_0
// CHECK: %[[GOES_ON:.+]] = call @start_wave
// CHECK: scf.if %[[GOES_ON]]
// CHECK-NEXT: call @kernel_1
// CHECK-NOT: call @start_wave

// One parallel region, which starts only if the workspace is large enough.
// CHECK: func.func @main(%{{.+}}: !llvm.ptr) -> i64
// CHECK: %[[ENOUGH:.+]] = arith.cmpi sle
// CHECK-NEXT: scf.if %[[ENOUGH]]
// CHECK: call @main_thread
// CHECK: call_indirect
// CHECK: arith.select %[[ENOUGH]]
func.func @main(%x: !t) -> (!t, !t) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  return %a, %b : !t, !t
}

// -----

!t = tensor<8xf32>

// One thread has nobody to wait for.
// CHECK-LABEL: module attributes {aicomp.main_bytes =
// CHECK: func.func private @main_thread
// CHECK-NOT: call @{{barrier|start_wave}}
// CHECK: func.func @main(
func.func @main(%x: !t) -> (!t, !t) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  return %a, %b : !t, !t
}
