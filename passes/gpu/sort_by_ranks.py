"""
    sort(x)      becomes      scatter(positions, at = sum_j(x[j] comes before x[i]))

An element's place is the number of those before it, which threads can count apart. That is quadratic, so only short
runs are sorted so. Then runs are merged in pairs: each element finds by bisection how many of the other run go first.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, binary, number, select
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass
from aicomp.symbolic import Expr, ceil_divide, expr

RUN = 1024  # Counting that many takes about as long as the launches of one merge.


def _precedes(first: ir.Value, second: ir.Value, wins_ties: ir.Value, descending: bool) -> ir.Value:
    def is_less(x: ir.Value, y: ir.Value) -> ir.Value:
        is_number = graph.unary(graph.unary(x, "is_nan"), "not")
        return binary(binary(x, y, "lt"), binary(is_number, graph.unary(y, "is_nan"), "and"), "or")

    low, high = (second, first) if descending else (first, second)
    return select(wins_ties, graph.unary(is_less(high, low), "not"), is_less(low, high))


def _integer(value: int | Expr) -> ir.Value:
    return number(value, DType.int64)


def _places_in_runs(keys: ir.Value, run: Expr, descending: bool) -> ir.Value:
    lines, length = shape = type_of(keys).shape
    own = graph.indices((length, 1), lambda i, _: i)
    other = graph.indices((length, run), lambda i, j: (0 if run == length else i // run * run) + j)
    padded = graph.pad(keys, (0, 0), 0, (lines, length if run == length else ceil_divide(length, run) * run))
    others = graph.reindex(
        padded, (*shape, run), lambda line, i, j: (line, (0 if run == length else i // run * run) + j)
    )
    is_before = _precedes(others, graph.reshape(keys, (*shape, 1)), binary(other, own, "lt"), descending)
    counted = graph.cast(binary(is_before, binary(other, _integer(length), "lt"), "and"), DType.int32)
    counts = graph.cast(graph.reshape(graph.reduce(counted, "add", [2]), shape), DType.int64)
    return counts if run == length else binary(counts, graph.indices((length,), lambda i: i // run * run), "add")


def _places_in_pairs(keys: ir.Value, run: int, descending: bool) -> ir.Value:
    length = type_of(keys).shape[1]
    start = graph.indices((length,), lambda i: (i // run + 1 - i // run % 2 * 2) * run)
    is_second = binary(graph.indices((length,), lambda i: i // run % 2), _integer(1), "eq")
    end = binary(binary(start, _integer(run), "add"), _integer(length), "min")
    found = graph.broadcast(start, type_of(keys).shape)
    for step in [run >> shift for shift in range(run.bit_length())]:
        reach = binary(found, _integer(step), "add")
        other = graph.gather(keys, binary(binary(reach, end, "min"), _integer(1), "sub"), 1)
        found = select(
            binary(binary(reach, end, "le"), _precedes(other, keys, is_second, descending), "and"), reach, found
        )
    return binary(
        binary(found, start, "sub"), graph.indices((length,), lambda i: i // (2 * run) * 2 * run + i % run), "add"
    )


@pattern("sort")
def rank(op: Op) -> ir.Value:
    source, axis = type_of(op.input), op["axis"]
    order = [*[other for other in range(source.rank) if other != axis], axis]
    length, moved = source.shape[axis], graph.transpose(op.input, order)
    keys = graph.reshape(moved, shape := (source.size // length, length))
    positions = graph.indices(shape, lambda _, i: i)
    run = expr(RUN) if length.is_constant and length.constant > RUN else length
    places = _places_in_runs(keys, run, op["descending"])
    while True:
        keys, positions = (graph.scatter(each, places, each, "replace", 1) for each in (keys, positions))
        if (run - length).is_nonnegative():
            break
        places, run = _places_in_pairs(keys, int(run), op["descending"]), 2 * run
    whole = graph.reshape(positions, type_of(moved).shape)
    return graph.reindex(whole, op.type.shape, lambda *index: [index[other] for other in order])


@define_pass
def sort_by_ranks(module: ir.Operation) -> None:
    """Write sorting as counting, bisection and scatters."""
    rewrite(module, [rank])
