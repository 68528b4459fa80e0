"""Reading and writing at positions that are data. A position outside its axis makes the call fail."""

import math
from collections.abc import Sequence
from typing import Any

from aicomp.dialects import elementwise, graph
from aicomp.dialects.array import Array, Operand, common_shape, full, number, replace, where
from aicomp.dtypes import DType
from aicomp.importer.ops.reductions import scan
from aicomp.importer.registry import Call, converts, require
from aicomp.symbolic import Expr, Size

_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _with_axis(x: Array) -> Array:
    return x.reshape(x.shape or [1])


def _wrapped(places: Array, size: Expr) -> Array:
    places = places.to(DType.int64)
    return where(places < 0, places + size, places)


@converts("embedding")
def embedding(call: Call, table: Array, ids: Array, *_: Any) -> Array:
    return table.take(0, ids)


@converts("index_select")
def index_select(call: Call, x: Array, dim: int, places: Array) -> Array:
    return _with_axis(x).take(x.axis(dim), _with_axis(places))


@converts("gather")
def gather(call: Call, x: Array, dim: int, places: Array, sparse_gradient: bool) -> Array:
    return _with_axis(x).gather(x.axis(dim), _with_axis(places))


@converts("take")
def take(call: Call, x: Array, places: Array) -> Array:
    return x.reshape([x.size]).take(0, _wrapped(places, x.size))


class _Selection:
    """NumPy's advanced indexing, as one index into one axis: the indexed axes are brought together and merged."""

    def __init__(self, x: Array, indices: Sequence[Array | None]) -> None:
        given = {axis: places for axis, places in enumerate(indices) if places is not None}
        require(all(places.dtype.bits > 8 for places in given.values()), "it selects by a mask")
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.gathered = x.permute(self.order)
        shape = self.gathered.shape
        self.merged = self.gathered.reshape((*shape[: self.axis], x.count(axes), *shape[self.axis + len(axes) :]))
        wrapped = [_wrapped(places, x.shape[axis]) for axis, places in given.items()]
        self.places = wrapped[0]
        if len(wrapped) > 1:
            is_inside, flat = full(True, (), DType.bool), number(0, DType.int64)
            for axis, places in zip(axes, wrapped, strict=True):
                is_inside &= (places >= 0) & (places < x.shape[axis])
                flat = flat * x.shape[axis] + places
            self.places = where(is_inside, flat, -1).fit(common_shape(*wrapped))

    def restore(self, merged: Array) -> Array:
        return merged.reshape(self.gathered.shape).permute([self.order.index(axis) for axis in sorted(self.order)])


@converts("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    selection = _Selection(x, indices)
    return selection.merged.take(selection.axis, selection.places)


def scatter_into(x: Array, axis: int, places: Array, updates: Operand, combiner: str) -> Array:
    """The updates are cut, or broadcast, to the shape of the places."""
    if not places.size:
        return x
    places = _with_axis(places)
    return _scatter(_with_axis(x), axis, places, number(updates, x.dtype).fit(places.shape), combiner)


def _scatter(x: Array, axis: int, places: Array, updates: Array, combiner: str) -> Array:
    if combiner != "replace":
        x, updates = x.wide, updates.wide
    return Array(graph.scatter(x.value, places.to(DType.int64).value, updates.value, combiner, axis))


def _scatter_slices(x: Array, axis: int, places: Array, updates: Operand, combiner: str) -> Array:
    """The inverse of `take`."""
    x = _with_axis(x)
    shape = replace(x.shape, axis, places.size)
    if not places.size:
        return x
    updates = number(updates, x.dtype).fit(replace(x.shape, axis, *places.shape)).reshape(shape)
    return _scatter(x, axis, places.spread(axis, x.rank), updates, combiner)


@converts("index_put _unsafe_index_put")
def index_put(call: Call, x: Array, indices: Sequence[Array | None], values: Array, accumulates: bool) -> Array:
    *skipped, last = indices
    if last is not None and last.dtype == DType.bool and all(item is None for item in skipped) and values.size == 1:
        mask = last.reshape((*last.shape, *[1] * (x.rank - len(skipped) - last.rank)))
        value = values.reshape(()).to(x.dtype)
        return where(mask, (x + value).to(x.dtype) if accumulates else value, x)
    selection = _Selection(x, indices)
    rank = selection.merged.rank - 1 + selection.places.rank
    values = values.reshape(values.shape[max(values.rank - rank, 0) :])
    combiner = "add" if accumulates else "replace"
    return selection.restore(_scatter_slices(selection.merged, selection.axis, selection.places, values, combiner))


@converts("index_add")
def index_add(call: Call, x: Array, dim: int, places: Array, source: Array, alpha: Operand) -> Array:
    source = source.scaled(number(alpha, source.dtype.widened) if isinstance(alpha, Array) else alpha)
    return _scatter_slices(x, x.axis(dim), _with_axis(places), source, "add")


@converts("index_copy")
def index_copy(call: Call, x: Array, dim: int, places: Array, source: Array) -> Array:
    return _scatter_slices(x, x.axis(dim), _with_axis(places), source, "replace")


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(call: Call, x: Array, dim: int, places: Array, value: Operand) -> Array:
    places = _wrapped(_with_axis(places), _with_axis(x).shape[dim])
    return _scatter_slices(x, x.axis(dim), places, value, "replace")


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(call: Call, x: Array, dim: int, places: Array, source: Operand, reduction: str | None = None) -> Array:
    return scatter_into(x, x.axis(dim), places, source, _COMBINERS[reduction] if reduction else "replace")


@converts("scatter_add")
def scatter_add(call: Call, x: Array, dim: int, places: Array, source: Array) -> Array:
    return scatter_into(x, x.axis(dim), places, source, "add")


@converts("scatter_reduce.two")
def scatter_reduce(call: Call, x: Array, dim: int, places: Array, source: Array, *options: Any) -> Array:
    reduction, includes_self = options
    axis, combiner = x.axis(dim), _COMBINERS[reduction]
    if not includes_self:
        x = scatter_into(x, axis, places, elementwise.identity(combiner, x.dtype).data, "replace")
    result = scatter_into(x, axis, places, source, combiner)
    if reduction != "mean":
        return result
    count = scatter_into(full(includes_self, x.shape, DType.int64), axis, places, 1, "add").maximum(1)
    return result.apply("div" if x.dtype.is_float else "floor_divide", count.to(result.dtype.widened))


@converts("index_reduce")
def index_reduce(call: Call, x: Array, dim: int, places: Array, source: Array, *options: Any) -> Array:
    source = _with_axis(source)
    return scatter_reduce(call, x, dim, places.spread(x.axis(dim), source.rank).fit(source.shape), source, *options)


@converts("histc")
def histogram(call: Call, x: Array, bins: Size, least: float, greatest: float) -> Array:
    """It rounds as eager does on a CPU, so that a number on the edge of a bin falls on the same side."""
    is_given = isinstance(least, int | float) and isinstance(greatest, int | float)
    require(is_given and -math.inf < least < greatest < math.inf, "its range depends on the data")
    require(call.is_cpu and x.dtype.bits >= 32 and x.dtype.is_float, "it has a kernel only for wide floats on CPUs")
    x, bins = x.reshape([x.size]), call.sizes.fix(bins)
    is_inside, span = (x >= least) & (x <= greatest), x.like(greatest) - least
    places = where(is_inside, (x - least) * bins / span, 0).to(DType.int64).clamp(0, bins - 1)
    return scatter_into(full(0, [bins], DType.int64), 0, places, is_inside, "add")


@converts("put")
def put(call: Call, x: Array, places: Array, source: Array, accumulates: bool) -> Array:
    places, source = _wrapped(places, x.size).reshape([places.size]), source.reshape([places.size])
    return scatter_into(x.reshape([x.size]), 0, places, source, "add" if accumulates else "replace").reshape(x.shape)


@converts("masked_scatter")
def masked_scatter(call: Call, x: Array, mask: Array, source: Array) -> Array:
    mask = mask.fit(call.shape)
    counts = scan(mask.to(DType.int64).reshape([mask.size]), "add", 0).reshape(call.shape)
    return where(mask, source.reshape([source.size]).take(0, where(mask, counts - 1, 0)), x)
