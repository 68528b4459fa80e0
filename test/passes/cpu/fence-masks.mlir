// RUN: aicomp-opt %s --target=cpu:haswell --fence-masks | FileCheck %s
// RUN: aicomp-opt %s --target=cpu:znver4 --fence-masks | FileCheck %s --check-prefix=AVX512

// AVX512-NOT: fence

// CHECK-LABEL: @two_registers
// CHECK: llvm.call_intrinsic "llvm.arithmetic.fence"
// CHECK: %[[MASK:.+]] = arith.cmpi slt
// CHECK: vector.maskedload {{.*}}, %[[MASK]],
func.func @two_registers(%m: memref<?xf64>, %i: index, %mask: vector<8xi1>, %other: vector<8xf64>) -> vector<8xf64> {
  %v = vector.maskedload %m[%i], %mask, %other : memref<?xf64>, vector<8xi1>, vector<8xf64> into vector<8xf64>
  return %v : vector<8xf64>
}

// CHECK-LABEL: @one_register
// CHECK-NEXT: vector.maskedload
func.func @one_register(%m: memref<?xf32>, %i: index, %mask: vector<8xi1>, %other: vector<8xf32>) -> vector<8xf32> {
  %v = vector.maskedload %m[%i], %mask, %other : memref<?xf32>, vector<8xi1>, vector<8xf32> into vector<8xf32>
  return %v : vector<8xf32>
}

// CHECK-LABEL: @constant_mask
// CHECK-NOT: fence
func.func @constant_mask(%m: memref<?xf64>, %i: index, %other: vector<8xf64>) -> vector<8xf64> {
  %mask = vector.constant_mask [3] : vector<8xi1>
  %v = vector.maskedload %m[%i], %mask, %other : memref<?xf64>, vector<8xi1>, vector<8xf64> into vector<8xf64>
  return %v : vector<8xf64>
}
