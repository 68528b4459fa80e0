"""
    scatter(full(0) : 30000x384, ...)      becomes      scatter(full(0) : 1x1, ...) : 30000x384

A scatter has a kernel of its own, whose operands are in memory. An embedding's gradient starts from a table of zeros.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("scatter")
def broadcast_fill(op: Op) -> ir.Value | None:
    if not (fill := producer(op.input, "full")) or type_of(op.input).size == 1:
        return None
    return op.rebuild(graph.full(fill["value"], [1] * op.type.rank, op.type.dtype), *op.operands[1:])


@define_pass
def shrink_fills(module: ir.Operation) -> None:
    """Let a scatter into a constant start from one number, in place of a tensor full of it."""
    rewrite(module, [broadcast_fill])
