// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --group-kernels --outline-kernels --choose-schedules \
// RUN:   | FileCheck %s --check-prefix=HOPPER
// RUN: aicomp-opt %s --target=cuda:sm_80 --graph-to-linalg --group-kernels --outline-kernels --choose-schedules \
// RUN:   | FileCheck %s --check-prefix=AMPERE

// Few tiles of a deep product are split among the blocks of a cluster.
// HOPPER: aicomp.schedule = {{.*}}kind = "warpgroup_product"{{.*}}splits = {{[248]}}{{.*}}aicomp.steady = array<i64: 0, 1>
// AMPERE: aicomp.schedule = {{.*}}kind = "warp_product"{{.*}}tensor_cores = true
func.func @half_precision(%x: tensor<64x8192xf16>, %w: tensor<8192x256xf16> {aicomp.weight}) -> tensor<64x256xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<64x8192xf16>, tensor<8192x256xf16>) -> tensor<64x256xf32>
  return %y : tensor<64x256xf32>
}

// HOPPER: aicomp.schedule = {{.*}}kind = "warp_product"{{.*}}tensor_cores = false
func.func @full_precision(%x: tensor<64x64xf32>, %w: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %y = "graph.matmul"(%x, %w) : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}
