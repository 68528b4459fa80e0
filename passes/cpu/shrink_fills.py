"""
    scatter(full(0) : 30000x384, ...)      becomes      scatter(full(0) : 1x1, ...) : 30000x384
    scatter(full(0), ...) + x              becomes      scatter(x, ...)

A scatter has a kernel of its own, whose operands are in memory. An embedding's gradient starts from a table of zeros.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import has_one_use, pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("scatter")
def broadcast_fill(op: Op) -> ir.Value | None:
    if not (fill := producer(op.input, "full")) or type_of(op.input).size == 1:
        return None
    return op.rebuild(graph.full(fill["value"], [1] * op.type.rank, op.type.dtype), *op.operands[1:])


@pattern("binary")
def scatter_into_addend(op: Op) -> ir.Value | None:
    """As in the gradient of a table that is also the weight of a linear layer."""
    for sparse, dense in (op.operands, op.operands[::-1]) if op["fn"] == "add" else ():
        scatter = producer(sparse, "scatter")
        if not scatter or scatter["combiner"] != "add" or not has_one_use(sparse) or type_of(dense) != scatter.type:
            continue
        if (fill := producer(scatter.input, "full")) and fill["value"] == 0:
            return scatter.rebuild(dense, *scatter.operands[1:])
    return None


@define_pass
def shrink_fills(module: ir.Operation) -> None:
    """Let a scatter into a constant start from one number, or from the tensor that it is then added to."""
    rewrite(module, [broadcast_fill, scatter_into_addend])
