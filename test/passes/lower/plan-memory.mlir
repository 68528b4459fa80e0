// RUN: aicomp-opt %s --plan-memory --mlir-print-local-scope | FileCheck %s
// RUN: aicomp-opt %s --disable=share-memory --plan-memory | FileCheck %s --check-prefix=UNSHARED

!m = memref<25xf32>

func.func private @kernel(!m, !m)

// The first buffer is dead when the third is born. Slots are aligned.
// CHECK-LABEL: @chain
// CHECK-SAME: aicomp.workspace_bytes = 256
// CHECK-NEXT: aicomp.offset = 0
// CHECK-NEXT: aicomp.offset = 128
// CHECK-NEXT: aicomp.offset = 0
// UNSHARED: @chain({{.*}}aicomp.workspace_bytes = 384
func.func @chain(%x: !m, %y: !m) {
  %a = memref.alloc() {aicomp.bytes = 100} : !m
  %b = memref.alloc() {aicomp.bytes = 100} : !m
  %c = memref.alloc() {aicomp.bytes = 100} : !m
  call @kernel(%x, %a) {aicomp.outputs = 1} : (!m, !m) -> ()
  call @kernel(%a, %b) {aicomp.outputs = 1} : (!m, !m) -> ()
  call @kernel(%b, %c) {aicomp.outputs = 1} : (!m, !m) -> ()
  call @kernel(%c, %y) {aicomp.outputs = 1} : (!m, !m) -> ()
  return
}

// One thread may still be reading %a when another writes %b.
// CHECK-LABEL: @same_wave
// CHECK-NEXT: aicomp.offset = 0
// CHECK-NEXT: aicomp.offset = 128
func.func @same_wave(%x: !m, %y: !m, %z: !m) {
  %a = memref.alloc() {aicomp.bytes = 100} : !m
  %b = memref.alloc() {aicomp.bytes = 100} : !m
  call @kernel(%x, %a) {aicomp.outputs = 1, aicomp.wave = 0} : (!m, !m) -> ()
  call @kernel(%a, %y) {aicomp.outputs = 1, aicomp.wave = 1} : (!m, !m) -> ()
  call @kernel(%x, %b) {aicomp.outputs = 1, aicomp.wave = 1} : (!m, !m) -> ()
  call @kernel(%b, %z) {aicomp.outputs = 1, aicomp.wave = 2} : (!m, !m) -> ()
  return
}

!rows = memref<?x64xf32>

func.func private @row_kernel(index, !rows, !rows)

// CHECK-LABEL: @symbolic
// CHECK-SAME: aicomp.workspace_bytes = affine_map<()[s0] -> (s0 * 512)>
// CHECK-NEXT: aicomp.offset = 0
// CHECK-NEXT: aicomp.offset = affine_map<()[s0] -> (s0 * 256)>
func.func @symbolic(%size: index, %x: !rows, %y: !rows) {
  %a = memref.alloc(%size) {aicomp.bytes = affine_map<()[s0] -> (s0 * 256)>} : !rows
  %b = memref.alloc(%size) {aicomp.bytes = affine_map<()[s0] -> (s0 * 256)>} : !rows
  call @row_kernel(%size, %x, %a) {aicomp.outputs = 1} : (index, !rows, !rows) -> ()
  call @row_kernel(%size, %a, %b) {aicomp.outputs = 1} : (index, !rows, !rows) -> ()
  call @row_kernel(%size, %b, %y) {aicomp.outputs = 1} : (index, !rows, !rows) -> ()
  return
}
