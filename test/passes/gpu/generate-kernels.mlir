// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --group-kernels --outline-kernels --choose-schedules \
// RUN:   --generate-kernels | FileCheck %s
// RUN: not aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --group-kernels --outline-kernels --generate-kernels 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNSCHEDULED

// UNSCHEDULED: needs an `aicomp.schedule`

// A size that the blocks divide needs no test, and no kernel writes an input, so it is read before the wait.
// CHECK-LABEL: llvm.func @kernel_0_0
// CHECK: llvm.load {{.*}} {alignment = 16 : i64} : !llvm.ptr<1> -> vector<4xf32>
// CHECK: nvvm.griddepcontrol launch_dependents
// CHECK-NOT: scf.if
// CHECK: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xf32>
func.func @map(%x: tensor<4096xf32>) -> tensor<4096xf32> {
  %y = "graph.unary"(%x) {fn = "neg"} : (tensor<4096xf32>) -> tensor<4096xf32>
  return %y : tensor<4096xf32>
}

// CHECK-LABEL: llvm.func @kernel_1_0
// CHECK-SAME: nvvm.grid_constant
// CHECK: nvvm.mbarrier.try_wait.parity
// CHECK: nvvm.wgmma.mma_async
// CHECK: nvvm.cp.async.bulk.tensor
func.func @product(%x: tensor<128x128xbf16>, %w: tensor<128x128xbf16>) -> tensor<128x128xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<128x128xbf16>, tensor<128x128xbf16>) -> tensor<128x128xf32>
  return %y : tensor<128x128xf32>
}
