// DEFINE: %{place} = aicomp-opt %s --target=cpu:znver4 --threads=2 --cpu-fused --outline-kernels --place-barriers
// RUN: %{place} | FileCheck %s
// RUN: %{place} --disable=elide-barriers | FileCheck %s --check-prefix=ALWAYS

!large = tensor<1024x1024xf32>
!small = tensor<8xf32>

// CHECK-LABEL: func.func @large_kernels
// CHECK-SAME: aicomp.parallel = true
// CHECK-NEXT: call {{.*}}aicomp.wave = 0
// CHECK-NEXT: call {{.*}}aicomp.wave = 0
// CHECK-NEXT: call {{.*}}aicomp.wave = 1
// ALWAYS-LABEL: func.func @large_kernels
// ALWAYS-NEXT: aicomp.wave = 0
// ALWAYS-NEXT: aicomp.wave = 1
// ALWAYS-NEXT: aicomp.wave = 2
func.func @large_kernels(%x: !large, %y: !large) -> (!large, !large, !large) {
  %a = "graph.unary"(%x) {fn = "exp"} : (!large) -> !large
  %b = "graph.unary"(%y) {fn = "exp"} : (!large) -> !large
  %c = "graph.matmul"(%a, %b) : (!large, !large) -> !large
  return %a, %b, %c : !large, !large, !large
}

// Small branches get a thread each. A barrier is needed only where they meet.
// CHECK-LABEL: func.func @small_branches
// CHECK: call {{.*}}aicomp.thread = 0 : i64, aicomp.wave = 0
// CHECK-NEXT: call {{.*}}aicomp.thread = 1 : i64, aicomp.wave = 0
// CHECK-NEXT: call {{.*}}aicomp.thread = 1 : i64, aicomp.wave = 0
// CHECK-NEXT: call {{.*}}aicomp.thread = 0 : i64, aicomp.wave = 1
func.func @small_branches(%x: !small, %y: !small, %z: !large) -> (!large, !small, !small, !small, !small) {
  %busy = "graph.unary"(%z) {fn = "exp"} : (!large) -> !large
  %a = "graph.unary"(%x) {fn = "exp"} : (!small) -> !small
  %b = "graph.unary"(%y) {fn = "exp"} : (!small) -> !small
  %c = "graph.unary"(%b) {fn = "exp"} : (!small) -> !small
  %d = "graph.binary"(%a, %c) {fn = "add"} : (!small, !small) -> !small
  return %busy, %a, %b, %c, %d : !large, !small, !small, !small, !small
}

// CHECK-LABEL: func.func @not_worth_a_thread
// CHECK-SAME: aicomp.parallel = false
func.func @not_worth_a_thread(%x: !small) -> !small {
  %y = "graph.unary"(%x) {fn = "exp"} : (!small) -> !small
  return %y : !small
}
