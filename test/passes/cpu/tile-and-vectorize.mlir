// DEFINE: %{lower} = aicomp-opt %s --split-input-file --threads=2 --cpu-linalg --tile-and-vectorize
// DEFINE: %{check} = FileCheck %s --implicit-check-not=linalg.generic
// RUN: %{lower} --target=cpu:znver4 | %{check} -DLANES=16
// RUN: %{lower} --target=cpu:znver3 | %{check} -DLANES=8
// RUN: %{lower} --target=cpu:neoverse-n1 | %{check} -DLANES=4

!t = tensor<192x192xf32>

// The accumulators stay in registers, and the epilogue comes before the only store.
// CHECK-LABEL: func.func private @kernel_0_task0
// CHECK: affine.for {{.*}}iter_args{{.*}} -> (vector<[[LANES]]xf32>, vector<[[LANES]]xf32>,
// CHECK-NOT: vector.store
// CHECK: math.fma {{.*}} : vector<[[LANES]]xf32>
// CHECK-NOT: vector.store
// CHECK: affine.yield
// CHECK-NOT: vector.store
// CHECK: math.absf {{.*}} : vector<[[LANES]]xf32>
// CHECK: vector.store
// CHECK-LABEL: func.func private @kernel_0(
// CHECK: scf.for
// CHECK: call @kernel_0_task0
func.func @main(%x: !t, %y: !t) -> !t {
  %a = "graph.matmul"(%x, %y) : (!t, !t) -> !t
  %b = "graph.unary"(%a) {fn = "abs"} : (!t) -> !t
  return %b : !t
}

// -----

// Whole vectors need no mask, and exp is a polynomial.
// CHECK-LABEL: func.func private @kernel_0_task0
// CHECK-NOT: {{masked|math.exp}}
// CHECK: math.fma {{.*}} : vector<[[LANES]]xf32>
// CHECK-NOT: {{masked|math.exp}}
// CHECK: func.func @main
func.func @main(%x: tensor<256xf32>) -> tensor<256xf32> {
  %y = "graph.unary"(%x) {fn = "exp"} : (tensor<256xf32>) -> tensor<256xf32>
  return %y : tensor<256xf32>
}

// -----

!any = tensor<?xf32, affine_map<()[s0] -> (s0)>>

// A tail touches no memory past the end.
// CHECK-LABEL: func.func private @kernel_0_task0
// CHECK: vector.store
// CHECK: vector.maskedload
// CHECK: vector.maskedstore
func.func @main(%size: index, %x: !any) -> !any {
  %y = "graph.unary"(%x) {fn = "abs"} : (!any) -> !any
  return %y : !any
}
