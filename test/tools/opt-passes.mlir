// Our passes and MLIR's mix in any order, as flags or as a pipeline.
// RUN: aicomp-opt %s --graph-cse --canonicalize --affine-loop-unroll=unroll-factor=2 | FileCheck %s
// RUN: aicomp-opt - -o %t < %s --pass-pipeline 'builtin.module(graph-cse, canonicalize{top-down=true}, \
// RUN:   func.func(affine-loop-unroll{unroll-factor=2}))' && FileCheck %s < %t
// RUN: aicomp-opt %s -graph-cse --cse --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 | FileCheck %s --check-prefix=TRACE
// RUN: aicomp-opt %s --target cpu:znver3 --threads=3 | FileCheck %s --check-prefix=SETTINGS

// TRACE: IR Dump After graph-cse
// TRACE: IR Dump After cse
// TRACE: ms graph-cse
// TRACE: ms total

// SETTINGS: target = "cpu:znver3", {{.*}}threads = 3
// SETTINGS-COUNT-2: graph.unary

// CHECK-LABEL: @main
// CHECK: %[[E:.*]] = "graph.unary"
// CHECK-NEXT: "graph.binary"(%[[E]], %[[E]])
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "graph.unary"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "graph.unary"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "graph.binary"(%0, %1) {fn = "add"} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}

// CHECK-LABEL: @fill
// CHECK: affine.for {{.*}} step 2
func.func @fill(%buffer: memref<8xf32>, %value: f32) {
  affine.for %i = 0 to 8 {
    affine.store %value, %buffer[%i] : memref<8xf32>
  }
  return
}
