// DEFINE: %{fuse} = aicomp-opt %s --target=cpu:znver4 --threads=2 --decompose --graph-to-linalg --fuse-elementwise \
// DEFINE:   --choose-lanes --assign-layouts --fuse-kernels
// RUN: %{fuse} | FileCheck %s
// RUN: %{fuse} --disable=joint | FileCheck %s --check-prefix=BY-RULE

!t = tensor<512x512xf32>

// The result post-dominates both reductions. A task takes whole rows.
// CHECK-LABEL: @along_rows
// CHECK: scf.execute_region
// CHECK: aicomp.task = array<i64: {{[1-9][0-9]*}}, 0>, aicomp.tile =
// CHECK-NOT: scf.execute_region
func.func @along_rows(%x: !t) -> !t {
  %a = "graph.normalize"(%x) {axes = array<i64: 1>, epsilon = 1.0e-5, centered = true} : (!t) -> !t
  %b = "graph.softmax"(%a) {axis = 1} : (!t) -> !t
  return %b : !t
}

!heads = tensor<8x1024x64xf32>
!keys = tensor<8x64x1024xf32>
!scores = tensor<8x1024x1024xf32>

// The scores are a stage, and no kernel's result. The keys may be packed beforehand.
// CHECK-LABEL: @attention_by_hand
// CHECK-NOT: linalg.fill
// CHECK: scf.execute_region -> tensor<8x1024x64xf32>
// CHECK-NOT: scf.execute_region
// BY-RULE-LABEL: @attention_by_hand
// BY-RULE: scf.execute_region -> tensor<8x1024x1024xf32>
// BY-RULE: aicomp.boundary = "a contraction ends a kernel"
func.func @attention_by_hand(%query: !heads, %key: !keys, %value: !heads) -> !heads {
  %scores = "graph.matmul"(%query, %key) : (!heads, !keys) -> !scores
  %weights = "graph.softmax"(%scores) {axis = 2} : (!scores) -> !scores
  %y = "graph.matmul"(%weights, %value) : (!scores, !heads) -> !heads
  return %y : !heads
}

!number = tensor<1x1xf32>

// Every task would have to repeat the whole sum, or one thread do all the work.
// CHECK-LABEL: @all_needs_all
// CHECK: scf.execute_region -> tensor<128x1xf32>
// CHECK: aicomp.boundary = "fused with what follows, it would take {{.*}}x as long"
// CHECK: scf.execute_region -> tensor<1x2048xf32>
func.func @all_needs_all(%x: tensor<128x2048xf32>) -> tensor<1x2048xf32> {
  %sums = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 1>} : (tensor<128x2048xf32>) -> tensor<128x1xf32>
  %a = "graph.binary"(%x, %sums) {fn = "div"} : (tensor<128x2048xf32>, tensor<128x1xf32>) -> tensor<128x2048xf32>
  %y = "graph.reduce"(%a) {combiner = "add", axes = array<i64: 0>} : (tensor<128x2048xf32>) -> tensor<1x2048xf32>
  return %y : tensor<1x2048xf32>
}

// CHECK-LABEL: @no_post_dominator
// CHECK: scf.execute_region -> tensor<512x1xf32>
// CHECK: aicomp.boundary = "several kernels read its result"
// CHECK-COUNT-2: scf.execute_region -> tensor<512x512xf32>
func.func @no_post_dominator(%x: !t) -> (!t, !t) {
  %sums = "graph.reduce"(%x) {combiner = "add", axes = array<i64: 1>} : (!t) -> tensor<512x1xf32>
  %a = "graph.binary"(%x, %sums) {fn = "div"} : (!t, tensor<512x1xf32>) -> !t
  %b = "graph.binary"(%x, %sums) {fn = "sub"} : (!t, tensor<512x1xf32>) -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @sort
// CHECK: scf.execute_region
// CHECK-NEXT: graph.sort
// CHECK: aicomp.boundary = "it has a kernel of its own"
func.func @sort(%x: !t) -> tensor<512x512xi64> {
  %y = "graph.sort"(%x) {axis = 1, descending = false} : (!t) -> tensor<512x512xi64>
  return %y : tensor<512x512xi64>
}
