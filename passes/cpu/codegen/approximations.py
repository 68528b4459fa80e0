"""Rewrites a nest's arithmetic into operations that vector units have. What is left becomes calls to the C library."""

from collections.abc import Callable
from functools import lru_cache

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar, is_nan, select
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.functions import circular, exponential, wide
from aicomp.passes.cpu.codegen.functions.series import F32, F64, I32
from aicomp.symbolic import CACHE_SIZE

_EXPONENTIAL = "exp exp2 expm1 log log2 log10 log1p erf erfc sinh cosh tanh asinh acosh atanh"
_CIRCULAR = "sin cos tan asin acos atan atan2"
_FUNCTIONS: dict[tuple[str, DType], Callable[..., Scalar]] = {
    **{(f"math.{name}", F32): getattr(exponential, name) for name in _EXPONENTIAL.split()},
    **{(f"math.{name}", F32): getattr(circular, name) for name in _CIRCULAR.split()},
    ("math.powf", F32): wide.power,
    ("arith.remf", F32): wide.remainder,
    ("math.exp", F64): wide.exp,
    ("math.log", F64): wide.log,
}


def storage_dtype(dtype: DType) -> DType:
    """LLVM would call a library that we cannot link even to move a bfloat16, so those are held as their bits."""
    return DType.int16 if dtype == DType.bfloat16 else dtype


def _to_bfloat16(x: Scalar) -> Scalar:
    bits = x.bitcast(I32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return select(is_nan(x), bits.like(0x7FC0), rounded).to(DType.int16)


def _expand(node: Scalar) -> Scalar | None:
    if node.op == "arith.extf" and node.args[0].dtype == DType.int16:
        return (node.args[0].to(I32) << 16).bitcast(F32)
    if node.dtype == DType.bfloat16:
        if node.op == "constant":
            return _to_bfloat16(scalar.constant(node.data, F32))
        return (
            _to_bfloat16(*node.args)
            if node.op == "arith.truncf"
            else Scalar(node.op, DType.int16, node.args, node.data)
        )
    if function := _FUNCTIONS.get((node.op, node.dtype)):
        return function(*node.args)
    return None


@lru_cache(CACHE_SIZE)
def approximate(nest: Nest) -> Nest:
    return nest.transform(_expand)
