// DEFINE: %{opt} = aicomp-opt %s --target=cpu:znver4 --threads=2
// RUN: %{opt} --cpu-fused | FileCheck %s
// RUN: %{opt} --cpu-linalg | FileCheck %s --check-prefix=MEMORY

!row = tensor<4096xf32>

// CHECK-LABEL: func.func @branch
// CHECK: scf.if
// CHECK-NEXT: scf.execute_region
// CHECK: math.exp
// CHECK: else
// CHECK-NEXT: scf.execute_region
// CHECK: math.sin
// CHECK-NOT: {{call|private}}

// Both arms write the caller's buffer.
// MEMORY-LABEL: func.func @branch
// MEMORY-NEXT: %[[FLAG:.*]] = memref.load %arg0[] {aicomp.wave = 1
// MEMORY-NEXT: scf.if %[[FLAG]] {
// MEMORY-NEXT: call {{.*}}(%arg1, %arg2) {{.*}}aicomp.wave = 2
// MEMORY-NEXT: else
// MEMORY-NEXT: call {{.*}}(%arg1, %arg2) {{.*}}aicomp.wave = 3
func.func @branch(%flag: tensor<i1>, %x: !row) -> !row {
  %condition = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %condition -> !row {
    %0 = func.call @exp(%x) : (!row) -> !row
    scf.yield %0 : !row
  } else {
    %0 = func.call @sin(%x) : (!row) -> !row
    scf.yield %0 : !row
  }
  return %y : !row
}

func.func private @exp(%x: !row) -> !row {
  %y = "graph.unary"(%x) {fn = "exp"} : (!row) -> !row
  return %y : !row
}

func.func private @sin(%x: !row) -> !row {
  %y = "graph.unary"(%x) {fn = "sin"} : (!row) -> !row
  return %y : !row
}
