"""
    reduce(x : 1000000)      becomes      reduce(reduce(reshape(pad(x)) : 123x8192, axis 1), axis 0)

A long reduction with few results would keep few blocks busy, so it is done in two levels. A scan is done in levels of
32 elements, each of which adds the totals of those before it.
"""

from functools import partial

from mlir import ir

from aicomp.dialects import elementwise, graph
from aicomp.dialects.function import size_hints
from aicomp.dialects.graph import Op
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import Pattern, rewrite
from aicomp.passes.registry import define_pass
from aicomp.symbolic import ceil_divide, product

# Terms in a part, the least length that is split, and the number of results that fills a GPU by itself. A block takes
# a part of a row, but a thread takes a part of a column.
ALONG_ROWS, ALONG_COLUMNS = (8192, 65536, 128), (256, 2048, 65536)
SCAN_PART = 32  # Each element of a part sums all before it.


def _in_parts(value: ir.Value, axis: int, part: int, combiner: str) -> ir.Value:
    """The axis as two, of which the second has that size."""
    type = type_of(value)
    before, parts, after = type.shape[:axis], ceil_divide(type.shape[axis], part), type.shape[axis + 1 :]
    neutral = elementwise.identity(combiner, type.dtype).data
    padded = graph.pad(value, [0] * type.rank, neutral, (*before, parts * part, *after))
    return graph.reshape(padded, (*before, parts, part, *after))


def _split_reduce(hints: tuple[int, ...], op: Op) -> ir.Value | None:
    shape, axes = type_of(op.input).shape, sorted(op["axes"])
    length = product(shape[axis] for axis in axes)
    part, least, plenty = ALONG_ROWS if axes and product(shape[axes[-1] + 1 :]) == 1 else ALONG_COLUMNS
    if length.evaluate(hints) < least or op.type.size.evaluate(hints) >= plenty:
        return None
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = graph.reshape(graph.transpose(op.input, kept + axes), (*[shape[axis] for axis in kept], length))
    partials = graph.reduce(_in_parts(rows, len(kept), part, op["combiner"]), op["combiner"], [len(kept) + 1])
    return graph.reshape(graph.reduce(partials, op["combiner"], [len(kept)]), op.type.shape)


def _split_scan(hints: tuple[int, ...], op: Op) -> ir.Value | None:
    axis, combiner, shape = op["axis"], op["combiner"], op.type.shape
    if shape[axis].evaluate(hints) <= 4 * SCAN_PART:
        return None
    parts = _in_parts(op.input, axis, SCAN_PART, combiner)
    totals = graph.scan(graph.reduce(parts, combiner, [axis + 1]), combiner, axis)
    shift = [int(other == axis) for other in range(len(shape) + 1)]
    earlier = graph.pad(totals, shift, elementwise.identity(combiner, op.type.dtype).data, type_of(totals).shape)
    whole = graph.binary(earlier, graph.scan(parts, combiner, axis + 1), combiner)
    return graph.reindex(
        whole, shape, lambda *i: (*i[:axis], i[axis] // SCAN_PART, i[axis] % SCAN_PART, *i[axis + 1 :])
    )


@define_pass
def reduce_in_levels(module: ir.Operation) -> None:
    """Do long reductions with few results, and long scans, in levels."""
    hints = size_hints(module)
    rewrite(
        module, [Pattern(("reduce",), partial(_split_reduce, hints)), Pattern(("scan",), partial(_split_scan, hints))]
    )
