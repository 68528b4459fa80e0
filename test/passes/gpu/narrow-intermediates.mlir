// RUN: aicomp-opt %s --target=cuda:sm_90a --graph-to-linalg --narrow-intermediates | FileCheck %s

// CHECK-LABEL: @widened
// CHECK-NOT: } -> tensor<8xf32>
// CHECK: ins(%{{.*}} : tensor<8xbf16>) outs(%{{.*}} : tensor<8xf32>)
// CHECK: arith.extf
// CHECK: math.exp
func.func @widened(%x: tensor<8xbf16>) -> tensor<8xf32> {
  %wide = "graph.cast"(%x) : (tensor<8xbf16>) -> tensor<8xf32>
  %y = "graph.unary"(%wide) {fn = "exp"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @read_both_ways
// CHECK: math.exp
// CHECK-NEXT: linalg.yield %{{.*}} : f32
func.func @read_both_ways(%x: tensor<8xf32>) -> (tensor<8xbf16>, tensor<8xf32>) {
  %wide = "graph.unary"(%x) {fn = "exp"} : (tensor<8xf32>) -> tensor<8xf32>
  %y = "graph.cast"(%wide) : (tensor<8xf32>) -> tensor<8xbf16>
  %z = "graph.unary"(%wide) {fn = "neg"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y, %z : tensor<8xbf16>, tensor<8xf32>
}
