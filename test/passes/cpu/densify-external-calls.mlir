// RUN: aicomp-opt %s --split-input-file --densify-external-calls | FileCheck %s
// RUN: aicomp-opt %s --split-input-file --cpu-affine | FileCheck %s --check-prefix=CALL

// CHECK-LABEL: func.func @main
// CHECK: %[[DENSE:.*]] = linalg.generic {{.*}} ins(%arg0
// CHECK: %[[RESULT:.*]] = call @external(%[[DENSE]])
// CHECK: %[[COPY:.*]] = linalg.generic {{.*}} ins(%[[RESULT]]
// CHECK: return %[[COPY]]
// CALL: call @softclip({{.*}}) : (!llvm.ptr, f64, !llvm.ptr) -> i32
func.func private @external(tensor<2x3xf32>) -> tensor<2x3xf32>
func.func @main(%x: tensor<2x3xf32> {aicomp.strides = array<i64: 1, 2>})
    -> (tensor<2x3xf32> {aicomp.strides = array<i64: 1, 2>}) {
  %y = call @external(%x) {aicomp.symbol = "softclip", aicomp.arguments = ["tensor", 2.5]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

// What is row-major already is not copied.
// CHECK-LABEL: func.func @main
// CHECK-NEXT: call @external(%arg0)
// CHECK-NEXT: return
func.func private @external(tensor<2x3xf32>) -> tensor<2x3xf32>
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = call @external(%x) {aicomp.symbol = "softclip", aicomp.arguments = ["tensor", 2.5]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
