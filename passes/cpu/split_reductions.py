"""
    y = sum_k(x[k])      becomes      p[c] = sum_k(x[4096 c + k]); y = sum_c(p[c])

The chunks of a long reduction can go to different threads, and those of a contraction have panels that fit the cache.
"""

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.function import functions
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.types import Tensor, loop_index
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.symbolic import Expr, ceil_divide, expr, product
from aicomp.target import CpuTarget

CHUNK = 1 << 14  # Terms: a few microseconds' work.
PANEL_VECTORS = 2  # The width of the narrowest efficient register tile.


def _chunk_size(nest: Nest, axis: int, flow: Dataflow, target: CpuTarget) -> int | None:
    """How many iterations of the reduction's outermost loop a chunk should have."""
    extent, depth = nest.extents[axis], flow.measure(product(nest.extents[axis + 1 :]))
    length, results = flow.measure(extent) * depth, flow.measure(nest.type.size)
    if nest.factors and results > lane_count(target):
        most = target.l2_bytes // (PANEL_VECTORS * target.vector_bytes)
        if length <= most or not extent.is_constant:
            return None
        # A test for the last chunk's end would slow the innermost loop, so the chunks must be equal.
        sizes = range(most // 2 // depth, most // 16 // depth, -1)
        return 1 if depth > most // 2 else next((size for size in sizes if extent.constant % size == 0), None)
    too_few_results = results < target.threads * lane_count(target) * 4
    return max(1, CHUNK // depth) if too_few_results and length >= 4 * CHUNK else None


def _split(generic: Generic, flow: Dataflow, target: CpuTarget) -> None:
    nest, reduction, rank = generic.nest, generic.nest.reduction, generic.nest.type.rank
    axis = next((axis for axis in range(rank, len(nest.extents)) if nest.extents[axis] != 1), None)
    if reduction is None or axis is None or generic.reach is not None:  # Stopping early gains more.
        return
    if not (size := _chunk_size(nest, axis, flow, target)):
        return
    dtype, chunks = reduction.term.dtype, ceil_divide(nest.extents[axis], size)
    partials = Tensor((chunks, *nest.type.shape), dtype)
    inner = tuple(expr(size) if number == axis else extent for number, extent in enumerate(nest.extents))[rank:]
    chunk, *index = loop_index(partials.shape + inner)
    index[axis] += chunk * size
    term = scalar.substitute(reduction.term, dict(zip(nest.loops, index, strict=True)))
    term = scalar.guard(
        scalar.holds(nest.extents[axis] - 1 - index[axis]), term, elementwise.identity(reduction.combiner, dtype)
    )
    first = Nest(partials, nest.operands, scalar.total(dtype), Reduction(inner, reduction.combiner, term))
    with ir.InsertionPoint(generic.operation), generic.operation.location:
        written = write_nest(first, generic.inputs, flow.sizes)
    at: list[Expr] = list(loop_index((*nest.type.shape, chunks)))
    second = Reduction((chunks,), reduction.combiner, scalar.load(len(nest.operands), dtype, (at[-1], *at[:-1])))
    generic.replace(
        Nest(nest.type, (*nest.operands, partials), nest.body, second), [*generic.inputs, written.result], flow.sizes
    )
    _split(written, flow, target)


@define_pass
def split_reductions(module: ir.Operation) -> None:
    """Cut reductions into chunks where they are too long for the cache, or too few for the threads."""
    for function in functions(module):
        flow = Dataflow(function)
        for generic in reversed(flow.generics):
            _split(generic, flow, cpu_target_of(module))
