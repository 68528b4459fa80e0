// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --disable=fuse-reductions --graph-to-linalg --choose-lanes --assign-layouts \
// RUN:   --fuse-kernels --outline-kernels | FileCheck %s
// RUN: not aicomp-opt %s --graph-to-linalg --outline-kernels 2>&1 | FileCheck %s --check-prefix=UNGROUPED

// UNGROUPED: error: {{.*}} is in no kernel

!t = tensor<?xf32, affine_map<()[s0] -> (s0)>>

// CHECK: func.func private @kernel_0(%arg0: index, %arg1: memref<?xf32>, %arg2: memref<?xf32>)
// CHECK: bufferization.to_tensor %arg1
// CHECK: math.exp
// CHECK: bufferization.materialize_in_destination {{.*}} %arg2

// Equal kernels are one function, and the last writes straight to the caller's buffer.
// CHECK-LABEL: func.func @main
// CHECK-SAME: %arg1: memref<?xf32> {aicomp.input}, %[[Y:[^:]+]]: memref<?xf32> {aicomp.output}) {
// CHECK: %[[A:.+]] = memref.alloc(%{{.+}}) {aicomp.bytes =
// CHECK: call @kernel_0(%arg0, %arg1, %[[A]])
// CHECK: call @kernel_0(%arg0, %[[A]], %[[B:[^)]+]])
// CHECK-NEXT: call @kernel_1(%arg0, %[[B]], %[[Y]]) {{.*}}aicomp.outputs = 1
func.func @main(%size: index, %x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.unary"(%a) {fn = "exp"} : (!t) -> !t
  %c = "graph.unary"(%b) {fn = "tanh"} : (!t) -> !t
  return %c : !t
}
