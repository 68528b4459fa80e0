"""
    vector.maskedload %m[%i], %mask : vector<8xf64>      gets      llvm.arithmetic.fence(%mask)

With AVX2, LLVM 22 cuts a masked load that is wider than a register into parts. If it only then finds that the mask of
one part is all false, it loads that part with no mask, or aborts. Behind the fence it finds nothing. A constant mask
is handled well, and gives better code as it is.
"""

from mlir import ir
from mlir.dialects import arith, llvm, vector

from aicomp.passes.registry import cpu_target_of, define_pass

REGISTER_BITS = 256


def _is_constant(value: ir.Value, known: dict[ir.Value, bool]) -> bool:
    if value not in known:
        is_pure = isinstance(value, ir.OpResult) and value.owner.name.startswith(("arith.", "vector."))
        known[value] = is_pure and all(_is_constant(operand, known) for operand in value.owner.operands)
    return known[value]


def _fenced(mask: ir.Value) -> ir.Value:
    """The fence takes only floats, and the instruction reads their signs."""
    words, floats = (
        ir.VectorType.get(mask.type.shape, type) for type in (ir.IntegerType.get_signless(32), ir.F32Type.get())
    )
    signs = arith.bitcast(floats, arith.extsi(words, mask))
    hidden = arith.bitcast(words, llvm.call_intrinsic(floats, "llvm.arithmetic.fence", [signs], [], []))
    return arith.cmpi(arith.CmpIPredicate.slt, hidden, llvm.mlir_zero(words))


@define_pass
def fence_masks(module: ir.Operation) -> None:
    """Hide from LLVM the masks of the wide loads that it would miscompile for AVX2."""
    target, known = cpu_target_of(module), dict[ir.Value, bool]()

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == vector.MaskedLoadOp.OPERATION_NAME:
            type, mask = op.result.type, op.operands[-2]
            if type.shape[0] * type.element_type.width > REGISTER_BITS and not _is_constant(mask, known):
                with ir.InsertionPoint(op), op.location:
                    op.operands[len(op.operands) - 2] = _fenced(mask)
        return ir.WalkResult.ADVANCE

    if not target.is_arm and (8 * target.vector_bytes <= REGISTER_BITS or "-avx512f" in target.features.split(",")):
        module.walk(visit)
