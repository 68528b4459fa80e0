"""The instructions that multiply the narrow fields of two words, and add all the products to an accumulator."""

from mlir import ir
from mlir.dialects import llvm

from aicomp.dialects.body import create
from aicomp.dialects.types import element_type
from aicomp.dtypes import DType
from aicomp.target import DotProduct

_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def accumulate(instruction: DotProduct, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
    """All three are vectors of one register."""
    bits = 32 * total.type.shape[0]

    def fields(words: ir.Value, dtype: DType) -> ir.Value:
        return create("vector.bitcast", ir.VectorType.get([bits // dtype.bits], element_type(dtype)), words)

    def call(name: str, *operands: ir.Value) -> ir.Value:
        return llvm.call_intrinsic(total.type, f"llvm.{name}", list(operands), [], [])

    factors = list(map(fields, (first, second), instruction.value))
    match instruction:
        case DotProduct.BFLOAT16:
            return call(f"x86.avx512bf16.dpbf16ps.{bits}", total, *factors)
        case DotProduct.MIXED_BYTES:
            return call(f"x86.avx512.vpdpbusd.{bits}", total, *factors)
        case DotProduct.SIGNED_BYTES:
            return call("aarch64.neon.sdot", total, *factors)
        case DotProduct.INT16:
            return create("arith.addi", total.type, total, call(f"x86.{_PMADDWD[bits]}", *factors))
