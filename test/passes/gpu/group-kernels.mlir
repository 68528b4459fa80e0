// RUN: aicomp-opt %s --target=cuda:sm_90a --decompose --graph-to-linalg --fuse-elementwise --group-kernels | FileCheck %s
// RUN: aicomp-opt %s --target=cuda:sm_90a --disable=merge-siblings,fuse-reductions --decompose --graph-to-linalg \
// RUN:   --fuse-elementwise --group-kernels | FileCheck %s --check-prefix=OFF

// OFF-COUNT-9: scf.execute_region

!t = tensor<64x64xf32>

// CHECK-LABEL: @along_rows
// CHECK-NEXT: scf.execute_region -> tensor<64x64xf32>
// CHECK-NOT: scf.execute_region
func.func @along_rows(%x: !t) -> !t {
  %y = "graph.softmax"(%x) {axis = 1} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @along_columns
// CHECK-COUNT-3: scf.execute_region
func.func @along_columns(%x: !t) -> !t {
  %y = "graph.softmax"(%x) {axis = 0} : (!t) -> !t
  return %y : !t
}

// The third product needs the first, so it cannot be its sibling.
// CHECK-LABEL: @siblings
// CHECK-NEXT: scf.execute_region -> (tensor<64x64xf32>, tensor<64x64xf32>)
// CHECK: scf.execute_region -> tensor<64x64xf32>
func.func @siblings(%x: !t, %v: !t, %w: !t) -> (!t, !t) {
  %a = "graph.matmul"(%x, %v) : (!t, !t) -> !t
  %b = "graph.matmul"(%x, %w) : (!t, !t) -> !t
  %c = "graph.matmul"(%x, %a) : (!t, !t) -> !t
  return %b, %c : !t, !t
}
