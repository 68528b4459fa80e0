// DEFINE: %{opt} = aicomp-opt %s --split-input-file --target=cpu:znver4
// RUN: %{opt} --threads=2 --cpu-fused | FileCheck %s
// RUN: %{opt} --threads=2 --cpu-affine | FileCheck %s --check-prefix=CODE
// RUN: %{opt} --threads=1 --cpu-fused | FileCheck %s --check-prefix=ALONE

!rows = tensor<?x256xf32, affine_map<()[s0] -> (s0, 256)>>
!wide = tensor<?x512xf32, affine_map<()[s0] -> (s0, 512)>>

// ALONE-NOT: shared_rows
// CHECK-LABEL: func.func @layers
// CHECK: aicomp.shared_rows = 64
// CODE-COUNT-3: call @meet
// CODE-NOT: call @meet
module attributes {aicomp.hints = array<i64: 512>} {
  func.func @layers(%s0: index, %x: !rows, %up: tensor<256x512xf32> {aicomp.weight},
                    %down: tensor<512x256xf32> {aicomp.weight}) -> !rows {
    %hidden = "graph.matmul"(%x, %up) : (!rows, tensor<256x512xf32>) -> !wide
    %y = "graph.matmul"(%hidden, %down) : (!wide, tensor<512x256xf32>) -> !rows
    return %y : !rows
  }
}

// -----

!rows = tensor<?x64xf32, affine_map<()[s0] -> (s0, 64)>>

// Every thread can afford to read a small weight.
// CHECK-LABEL: func.func @small
// CHECK-NOT: shared_rows
func.func @small(%s0: index, %x: !rows, %w: tensor<64x64xf32> {aicomp.weight}) -> !rows {
  %y = "graph.matmul"(%x, %w) : (!rows, tensor<64x64xf32>) -> !rows
  return %y : !rows
}
