"""Sorting, and what follows from it. The order is stable, and a NaN is greater than any number."""

from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, Operand, full, number, positions, replace, where
from aicomp.dtypes import DType
from aicomp.importer.ops.reductions import first_position
from aicomp.importer.registry import Call, Results, converts, require
from aicomp.symbolic import Size

# Comparing all pairs is one vectorised reduction, which beats a heap's unpredictable branches on rows this short.
_SHORT_ROW = 32


def _precedes(x: Array, y: Array) -> Array:
    return (x < y) | (y.apply("is_nan") & ~x.apply("is_nan")) if x.dtype.is_float else x < y


def _order(x: Array, axis: int, count: Size, descending: bool) -> Array:
    """The positions of the first `count` elements in sorted order."""
    size = x.shape[axis]
    if not size.is_constant or int(size) > _SHORT_ROW:
        return Array(graph.sort(x.wide.value, axis, descending, replace(x.shape, axis, count)))
    own, other = x.reshape(replace(x.shape, axis, size, 1)), x.reshape(replace(x.shape, axis, 1, size))
    lower, higher = (own, other) if descending else (other, own)
    place = positions(size, axis, x.rank + 1)
    is_earlier = positions(size, axis + 1, x.rank + 1) < place
    is_ahead = _precedes(lower, higher) | (is_earlier & ~_precedes(higher, lower))
    ranks = is_ahead.to(DType.int32).reduce("add", [axis + 1])
    lands = ranks.equals(positions(count, axis + 1, x.rank + 1).to(DType.int32))
    return where(lands, place.to(DType.int32), 0).reduce("add", [axis]).reshape(replace(x.shape, axis, count))


def _first(x: Array, dim: int, count: Size | None, descending: bool) -> tuple[Array, Array]:
    x = x.reshape(x.shape or [1])
    axis = x.axis(dim)
    order = _order(x, axis, x.shape[axis] if count is None else count, descending)
    return x.gather(axis, order), order


@converts("sort sort.stable")
def sort(call: Call, x: Array, *options: Any) -> Results:
    dim, descending = options[-2:]
    return _first(x, dim, None, descending)


@converts("topk")
def top(call: Call, x: Array, count: Size, dim: int, largest: bool, is_sorted: bool) -> Results:
    return _first(x, dim, count, largest)


@converts("kthvalue")
def kth_value(call: Call, x: Array, k: Size, dim: int, keepdim: bool) -> Results:
    return [result.slice(x.axis(dim), k - 1, 1) for result in _first(x, dim, k, False)]


def _median(x: Array, dim: int, skips_nan: bool) -> Results:
    """The lower one, if there are two."""
    x = x.reshape(x.shape or [1])
    axis, is_nan = x.axis(dim), x.apply("is_nan")
    nans = is_nan.to(DType.int64).reduce("add", [axis])
    middle = (-nans + (x.shape[axis] - 1)).maximum(0)
    place = _first(x, axis, (x.shape[axis] + 1) // 2, False)[1].gather(axis, middle.apply("shift_right", 1))
    if not skips_nan:
        place = where(nans > 0, first_position(is_nan, number(True, DType.bool), [axis]), place.to(DType.int64))
    return x.gather(axis, place), place


def _medians(name: str) -> None:
    converts(f"{name}.dim")(lambda call, x, dim, keepdim: _median(x, dim, name == "nanmedian"))

    @converts(name)
    def of_all(call: Call, x: Array) -> Any:
        require(x.size, "it has no elements")
        return _median(x.reshape([x.size]), 0, name == "nanmedian")[0]


_medians("median")
_medians("nanmedian")


@converts("searchsorted.Tensor searchsorted.Scalar")
def search(
    call: Call, row: Array, keys: Operand, _: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    """A binary search, step for step as eager's, so that a row with a NaN in it gives the same."""
    axis, size = row.rank - 1, call.sizes.fix(row.shape[-1])
    dtype = call.common_dtype
    row, keys = (row if sorter is None else row.gather(axis, sorter)).to(dtype), number(keys, dtype)
    keys = keys.reshape([keys.size]) if row.rank == 1 else keys
    start, end = full(0, keys.shape, DType.int64), full(size, keys.shape, DType.int64)
    for _step in range(size.bit_length()):
        middle = (start + end).apply("shift_right", 1)
        value = row.gather(axis, middle.minimum(size - 1))
        is_beyond = ~(value > keys if right or side == "right" else value >= keys) & (start < end)
        start, end = where(is_beyond, middle + 1, start), where(is_beyond, end, middle)
    return start.reshape(call.shape)


@converts("bucketize.Tensor bucketize.Scalar")
def bucketize(call: Call, keys: Operand, row: Array, narrow: bool, right: bool) -> Array:
    return search(call, row, keys, narrow, right, None, None)
