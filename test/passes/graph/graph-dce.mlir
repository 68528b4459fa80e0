// RUN: aicomp-opt %s --graph-dce | FileCheck %s

!t = tensor<4xf32>

// CHECK-LABEL: @dead_chain
// CHECK-NEXT: return %arg0
func.func @dead_chain(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %b = tensor.concat dim(0) %a, %a : (!t, !t) -> tensor<8xf32>
  return %x : !t
}

// CHECK-LABEL: @one_live_reader
// CHECK-NEXT: fn = "exp"
// CHECK-NEXT: fn = "tanh"
// CHECK-NEXT: return
func.func @one_live_reader(%x: !t) -> !t {
  %a = "graph.unary"(%x) {fn = "exp"} : (!t) -> !t
  %dead = "graph.unary"(%a) {fn = "log"} : (!t) -> !t
  %y = "graph.unary"(%a) {fn = "tanh"} : (!t) -> !t
  return %y : !t
}
