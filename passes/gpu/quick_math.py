"""Float32 functions on the hardware's exponential and reciprocal, for results that are rounded to 16 bits.

Their errors are a few units in float32's last place, or for `1 + erf(x)` under 2e-6: far below that rounding.
"""

import math
from dataclasses import replace
from functools import reduce

from aicomp.dialects import scalar
from aicomp.dialects.scalar import Scalar, apply, select
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernel import Kernel, Step

# log2(erfc(x)) / x, highest power first. It falls for all positive x, so it needs no clamp.
_LOG_ERFC = (-1e-05, 0.000360234985, -0.00466555425, 0.0327534399, -0.151266413, -0.917599252, -1.62798956)
# After one of these, the least error can change a result by a whole step.
_STEPS = {"math.floor", "math.ceil", "math.trunc", "math.roundeven", "arith.fptosi", "arith.remf"}


def power_of_two(x: Scalar) -> Scalar:
    """With 0 for a denormal result."""
    return apply("llvm.nvvm.ex2.approx.ftz.f32", x)


def _divide(x: Scalar, y: Scalar) -> Scalar:
    return apply("llvm.nvvm.div.full", x, y)


def _one_plus_erf(x: Scalar) -> Scalar:
    size = abs(x)
    slope = reduce(lambda total, factor: scalar.fma(total, size, factor), _LOG_ERFC[1:], x.like(_LOG_ERFC[0]))
    tail = power_of_two(slope * size)
    return select(x < 0, tail, 2 - tail)


def _quicken(node: Scalar) -> Scalar | None:
    if node.dtype != DType.float32:
        return None
    if node.op == "arith.divf":
        return _divide(*node.args)
    if node.op == "math.exp":
        return apply("llvm.nvvm.ex2.approx.f32", node.args[0] * math.log2(math.e))
    if node.op == "arith.addf" and node.like(1) in node.args:
        other = node.args[node.args[0] is node.like(1)]
        if other.op == "math.erf":
            return _one_plus_erf(other.args[0])
        if other.op == "math.tanh":
            return 2 * apply("llvm.nvvm.rcp.approx.ftz.f", 1 + power_of_two(other.args[0] * (-2 * math.log2(math.e))))
    return None


def with_quick_math(kernel: Kernel) -> Kernel:
    stored = [step.nest.type.dtype for step in kernel.steps if step.result in kernel.buffers]
    ops = {node.op for step in kernel.steps for node in scalar.walk(*step.nest.roots)}
    if ops & _STEPS or not stored or any(dtype.widened == dtype for dtype in stored):
        return kernel
    return replace(kernel, steps=[Step(step.nest.transform(_quicken), step.result) for step in kernel.steps])
