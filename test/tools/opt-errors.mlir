// RUN: not aicomp-opt %s --split-input-file 2>&1 | FileCheck %s --implicit-check-not=Traceback
// RUN: not aicomp-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s --check-prefix=VERIFY

func.func @syntax() {
  // CHECK: opt-errors.mlir:[[@LINE+2]]:10: error: use of undeclared SSA value name
  // VERIFY: opt-errors.mlir:[[@LINE+1]]:10: error: unexpected error: use of undeclared
  return %missing : f32
}

// -----

func.func @shapes(%a: tensor<2x3xf32>) {
  // VERIFY: error: expected error "something else" was not produced
  // CHECK: opt-errors.mlir:[[@LINE+2]]:8: error: 'graph.matmul' op cannot multiply
  // expected-error @below {{something else}}
  %0 = "graph.matmul"(%a, %a) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @from_python(%a: tensor<2xf32>) {
  // CHECK: model.py:12:0: error: 'graph.unary' op has no function 'nothing'
  %0 = "graph.unary"(%a) {fn = "nothing"} : (tensor<2xf32>) -> tensor<2xf32> loc("aten.relu"("model.py":12:0))
  return
}

// -----

// The parts after a faulty one still run.
// CHECK: func.func private @sound
func.func private @sound()
