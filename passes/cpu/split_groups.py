"""
    sum_k(x[k] * unpack(w[k // 8], k % 8) * scale[k // 32])

becomes

    sum_g,j,i(x[32 g + 8 j + i] * unpack(w[4 g + j], i) * scale[g])

With a loop for the groups of a quantised weight and one for the fields of its words, a word and a scale are each loaded
once, and every shift is a constant.
"""

import itertools

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions
from aicomp.dialects.nest import Nest, Reduction, loads_in
from aicomp.dialects.types import loop_index
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.work import work
from aicomp.passes.registry import define_pass
from aicomp.symbolic import Quotient, dense_strides, dot, expr


def _split(nest: Nest) -> Nest | None:
    """Along the last loop that a computed factor divides."""
    assert nest.reduction
    computed = [factor for factor in nest.factors if work(factor)]
    atoms = [atom for load in loads_in(*computed) for position in load.data.index for atom in position.atoms]
    for loop in reversed(nest.loops[nest.type.rank :]):
        divisors = {atom.divisor for atom in atoms if isinstance(atom, Quotient) and atom.dividend == loop.expr}
        lengths = [nest.extents[loop.number], *divisors, expr(1)]
        if not divisors or not all(length.is_constant for length in lengths):
            continue
        pairs = list(itertools.pairwise(sorted(set(map(int, lengths)), reverse=True)))
        if any(longer % shorter for longer, shorter in pairs):
            continue
        parts, axis = tuple(expr(longer // shorter) for longer, shorter in pairs), loop.number
        extents = (*nest.extents[:axis], *parts, *nest.extents[axis + 1 :])
        index = list(loop_index(extents))
        index[axis : axis + len(parts)] = [dot(index[axis : axis + len(parts)], dense_strides(parts))]
        term = scalar.substitute(nest.reduction.term, dict(zip(nest.loops, index, strict=True)))
        return Nest(nest.type, nest.operands, nest.body, Reduction(extents[nest.type.rank :], "add", term))
    return None


@define_pass
def split_groups(module: ir.Operation) -> None:
    """Give a contraction a loop for the groups of a quantised weight, and one for the fields of its words."""
    for function in functions(module):
        flow = Dataflow(function)
        for generic in reversed(flow.generics):
            if generic.nest.factors and (nest := _split(generic.nest)):
                generic.replace(nest, generic.inputs, flow.sizes)
