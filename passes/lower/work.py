"""How much arithmetic a nest does: the unit of every cost model."""

from collections.abc import Sequence
from functools import lru_cache

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.linalg import Generic
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import type_of
from aicomp.symbolic import CACHE_SIZE, Expr, product

# Cycles for one vector, on a core that starts two simple operations in each.
SIMPLE, DIVISION, POLYNOMIAL, LANE_BY_LANE = 0.5, 4.0, 10.0, 200.0
_CYCLES = {
    **dict.fromkeys(("constant", "load", "total", "holds", "arith.andi", "arith.bitcast", "arith.extf"), 0.0),
    **dict.fromkeys(("math.absf", "math.fma", "math.floor", "math.ceil", "math.trunc", "math.roundeven"), SIMPLE),
    **dict.fromkeys(("arith.divf", "math.sqrt"), DIVISION),
    **dict.fromkeys(("math.exp", "math.log", "math.tanh", "math.erf", "math.sin", "math.cos"), POLYNOMIAL),
    **dict.fromkeys(("math.powf", "arith.remf"), 5 * POLYNOMIAL),  # They go through float64.
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), LANE_BY_LANE),
}


@lru_cache(CACHE_SIZE)
def work(*roots: Scalar) -> float:
    """Cycles to evaluate the expressions once, on one vector."""
    return sum(
        _CYCLES.get(node.op, 2 * POLYNOMIAL if node.op.startswith("math.") else SIMPLE) for node in scalar.walk(*roots)
    )


def operation_count(nest: Nest) -> Expr:
    """Arithmetic operations in all, with a multiply-add as two."""

    def count(root: Scalar) -> int:
        return sum(node.dtype.is_float and _CYCLES.get(node.op) != 0 for node in scalar.walk(root))

    if not nest.reduction:
        return nest.type.size * count(nest.body)
    term = nest.reduction.term
    step = 8 // term.data[0].bytes if term.op == "dot" else 2 if nest.factors else count(term) + 1
    return nest.type.size * count(nest.body) + product(nest.extents) * int(step)


def bytes_touched(value: ir.Value, generics: Sequence[Generic], sizes: Sequence[int]) -> int:
    """Those of the whole tensor, unless the nests gather fewer elements than it has, as from an embedding's table."""
    type = type_of(value)
    loads = [
        product(generic.nest.extents) if load in generic.nest.term_loads else generic.nest.type.size
        for generic in generics
        for load in generic.nest.loads
        if generic.inputs[load.data.operand] == value and load.args
    ]
    whole = type.size.evaluate(sizes)
    return int(min(whole, sum(count.evaluate(sizes) for count in loads) or whole)) * type.dtype.bytes
