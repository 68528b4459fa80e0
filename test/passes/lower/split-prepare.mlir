// RUN: aicomp-opt %s --target=cpu:znver4 --threads=2 --cpu-fused --outline-kernels --split-prepare | FileCheck %s
// RUN: sed 's/ {aicomp.weight}//g' %s | aicomp-opt --target=cpu:znver4 --threads=2 --cpu-fused --outline-kernels --split-prepare \
// RUN:   | FileCheck %s --check-prefix=NO-WEIGHTS --implicit-check-not=prepare

!image = tensor<1x64x14x14xf32>
!filters = tensor<64x64x1x1xf32>
!channels = tensor<64x1x1xf32>

// Conv-BN-ReLU-add. The batch norm's scale and shift are computed ahead, and the rest is the convolution's epilogue.
// CHECK: module attributes {aicomp.prepared_bytes =
// CHECK: math.sqrt
// CHECK: aicomp.in_registers
// CHECK-NOT: {{func.func|math.sqrt}}
// CHECK: linalg.generic
// CHECK-NOT: {{linalg.generic|math.sqrt}}
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
// CHECK-NOT: {{linalg.generic|math.sqrt}}
// CHECK: arith.select
// CHECK-NEXT: arith.addf

// CHECK-LABEL: func.func @prepare
// CHECK-SAME: {aicomp.prepared = 0 : i64}
// CHECK-COUNT-2: call {{.*}}aicomp.constant
// CHECK-LABEL: func.func @main
// CHECK-SAME: {aicomp.output}, {{.*}}{aicomp.prepared = 0 : i64}
// CHECK-NEXT: call
// CHECK-NEXT: return

// NO-WEIGHTS: func.func @main
func.func @main(%x: !image, %w: !filters {aicomp.weight}, %mean: !channels {aicomp.weight}, %variance: !channels {aicomp.weight}, %bias: !channels {aicomp.weight}) -> !image {
  %scale = "graph.unary"(%variance) {fn = "rsqrt"} : (!channels) -> !channels
  %moved = "graph.binary"(%mean, %scale) {fn = "mul"} : (!channels, !channels) -> !channels
  %shift = "graph.binary"(%bias, %moved) {fn = "sub"} : (!channels, !channels) -> !channels
  %a = "graph.conv"(%x, %w) {strides = array<i64: 1, 1>, low = array<i64: 0, 0>, dilations = array<i64: 1, 1>} : (!image, !filters) -> !image
  %b = "graph.binary"(%a, %scale) {fn = "mul"} : (!image, !channels) -> !image
  %c = "graph.binary"(%b, %shift) {fn = "add"} : (!image, !channels) -> !image
  %d = "graph.unary"(%c) {fn = "relu"} : (!image) -> !image
  %y = "graph.binary"(%d, %x) {fn = "add"} : (!image, !image) -> !image
  return %y : !image
}
