// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --graph-to-linalg --choose-lanes --assign-layouts --fuse-kernels --merge-siblings \
// RUN:   | FileCheck %s --implicit-check-not=scf.execute_region

!t = tensor<8x64xf32>
!w = tensor<64x64xf32>

// CHECK-LABEL: @query_key_value
// CHECK: scf.execute_region -> (tensor<8x64xf32>, tensor<8x64xf32>, tensor<8x64xf32>)
func.func @query_key_value(%x: !t, %q: !w, %k: !w, %v: !w) -> (!t, !t, !t) {
  %a = "graph.matmul"(%x, %q) : (!t, !w) -> !t
  %b = "graph.matmul"(%x, %k) : (!t, !w) -> !t
  %c = "graph.matmul"(%x, %v) : (!t, !w) -> !t
  return %a, %b, %c : !t, !t, !t
}

// CHECK-LABEL: @one_reads_the_other
// CHECK-COUNT-2: scf.execute_region -> tensor<8x64xf32>
func.func @one_reads_the_other(%x: !t) -> (!t, !t) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = "graph.binary"(%x, %a) {fn = "add"} : (!t, !t) -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @only_a_weight_in_common
// CHECK-COUNT-2: scf.execute_region -> tensor<8x64xf32>
func.func @only_a_weight_in_common(%x: !t, %y: !t, %w: !t {aicomp.weight}) -> (!t, !t) {
  %a = "graph.binary"(%x, %w) {fn = "add"} : (!t, !t) -> !t
  %b = "graph.binary"(%y, %w) {fn = "add"} : (!t, !t) -> !t
  return %a, %b : !t, !t
}
