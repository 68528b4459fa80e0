"""Operators that only rearrange elements."""

from collections.abc import Sequence
from typing import Any

from aicomp.dialects.array import Array, concatenate, full, indices, offsets, positions, replace, where
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, converts, require
from aicomp.symbolic import ONE, ZERO, Expr, Size, dot, expr


@converts(
    "view _unsafe_view _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims "
    "prims::reshape prims::squeeze prims::split_dim prims::collapse_view"
)
def reshape(call: Call, x: Array, *_: Any) -> Array:
    return x.reshape(call.shape)


@converts("permute prims::transpose")
def permute(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.permute([x.axis(dim) for dim in dims])


@converts("t transpose.int")
def transpose(call: Call, x: Array, first: int = 0, second: int = -1) -> Array:
    return x.swap(first, second) if x.rank else x


@converts("expand")
def expand(call: Call, x: Array, *_: Any) -> Array:
    return x.fit(call.shape)


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Array, shape: Any, axes: Sequence[int]) -> Array:
    return x.reshape([x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]).fit(call.shape)


def _from_start(call: Call, position: Size | None, size: Expr) -> Expr:
    """A Python index as a distance from the start, which it is if it lies before the start."""
    if position is None or call.sizes.holds(position):
        return expr(position or 0)
    return size + position if call.sizes.holds(size + position) else ZERO


@converts("slice.Tensor")
def take_slice(call: Call, x: Array, dim: int, start: Size | None, end: Size | None, step: Size) -> Array:
    axis = x.axis(dim)
    return x.slice(axis, _from_start(call, start, x.shape[axis]), call.shape[axis], step)


@converts("select.int")
def select(call: Call, x: Array, dim: int, index: Size) -> Array:
    axis = x.axis(dim)
    position = _from_start(call, index, x.shape[axis])
    return x.reindex(call.shape, lambda *i: (*i[:axis], position, *i[axis:]))


@converts("slice_scatter")
def slice_scatter(call: Call, x: Array, part: Array, dim: int, start: Size | None, end: Any, step: Size) -> Array:
    axis = x.axis(dim)
    if not part.size:
        return x
    first, reach = _from_start(call, start, x.shape[axis]), (part.shape[axis] - 1) * step + 1
    part = part.to(x.dtype).fit(replace(x.shape, axis, part.shape[axis]))
    if step == 1:
        # The pieces are kept apart, so that no element is read only to be thrown away.
        rest = x.shape[axis] - first - reach
        before = [x.slice(axis, 0, first)] if call.sizes.holds(first - 1) else []
        after = [x.slice(axis, first + reach, rest)] if call.sizes.holds(rest - 1) else []
        return concatenate([*before, part, *after], axis)
    spaced = part.along(axis, reach, lambda i: i // step).pad(offsets(x.rank, axis, first), x.shape)
    distance = positions(x.shape[axis], axis, x.rank) - first
    return where((distance >= 0) & (distance < reach) & distance.apply("remainder", step).equals(0), spaced, x)


@converts("select_scatter")
def select_scatter(call: Call, x: Array, part: Array, dim: int, index: Size) -> Array:
    axis = x.axis(dim)
    return slice_scatter(call, x, part.reshape(replace(x.shape, axis, 1)), axis, index, None, 1)


@converts("diagonal")
def diagonal(call: Call, x: Array, offset: int, first: int, second: int) -> Array:
    starts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}

    def at(*index: Expr) -> list[Expr]:
        others = iter(index)
        return [index[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.rank)]

    return x.reindex(call.shape, at)


@converts("diagonal_scatter")
def diagonal_scatter(call: Call, x: Array, part: Array, offset: int, first: int, second: int) -> Array:
    row, column = x.axis(first), x.axis(second)
    others = [axis for axis in range(x.rank) if axis not in (row, column)]
    by_row = part.to(x.dtype).pad(offsets(part.rank, part.rank - 1, max(-offset, 0)), (*part.shape[:-1], x.shape[row]))
    spread = by_row.reindex(x.shape, lambda *i: [i[axis] for axis in (*others, row)])
    return where(indices(x.shape, lambda *i: i[column] - i[row]).equals(offset), spread, x)


@converts("unfold")
def unfold(call: Call, x: Array, dim: int, size: int, step: int) -> Array:
    axis = x.axis(dim)
    return x.reindex(call.shape, lambda *i: replace(i[:-1], axis, i[axis] * step + i[-1])) if x.rank else x


@converts("flip prims::rev")
def flip(call: Call, x: Array, dims: Sequence[int]) -> Array:
    axes = [x.axis(dim) for dim in dims]
    return x.reindex(x.shape, lambda *i: [x.shape[a] - 1 - i[a] if a in axes else i[a] for a in range(x.rank)])


@converts("repeat")
def repeat(call: Call, x: Array, counts: Sequence[Size]) -> Array:
    sizes = (*[ONE] * (len(counts) - x.rank), *x.shape)
    tiled = x.reshape([part for size in sizes for part in (ONE, size)])
    return tiled.fit([part for pair in zip(counts, sizes, strict=True) for part in pair]).reshape(call.shape)


@converts("as_strided")
def as_strided(call: Call, x: Array, shape: Any, strides: Sequence[Size], offset: Size | None) -> Array:
    """Only where the operand is a dense block that holds all the elements which are read."""
    example = call.examples[0]
    order, span = sorted(range(x.rank), key=lambda axis: example.stride(axis), reverse=True), 1
    for axis in reversed(order):
        require(example.size(axis) == 1 or example.stride(axis) == span, "its operand is not dense")
        span *= example.size(axis)
    start = ZERO if offset is None else expr(offset) - int(example.storage_offset())
    last = start + dot([size - 1 for size in call.shape], strides)
    require(call.sizes.holds(start) and call.sizes.holds(x.size - 1 - last), "it reaches outside its operand")
    return x.permute(order).reshape([x.size]).reindex(call.shape, lambda *i: [start + dot(i, strides)])


@converts("cat")
def cat(call: Call, parts: Sequence[Array], dim: int) -> Array:
    return concatenate([part.to(call.dtype) for part in parts if part.size], dim % len(call.shape))


@converts("constant_pad_nd")
def constant_pad(call: Call, x: Array, padding: Sequence[Size], value: Any) -> Array:
    low = [*[0] * (x.rank - len(padding) // 2), *padding[-2::-2]]
    if isinstance(value, Array | Expr):
        return where(full(True, x.shape, DType.bool).pad(low, call.shape), x.pad(low, call.shape), value)
    return x.pad(low, call.shape, value)


@converts("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(call: Call, x: Array, padding: Sequence[Size]) -> Array:
    return _pad_from_within(call, x, padding, 1)


@converts("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(call: Call, x: Array, padding: Sequence[Size]) -> Array:
    return _pad_from_within(call, x, padding, 0)


def _pad_from_within(call: Call, x: Array, padding: Sequence[Size], step: int) -> Array:
    """An element `n` past an edge is the one `step * n` inside it. A concatenation fuses, where a gather does not."""
    for axis, low, high in zip(range(x.rank - 1, -1, -1), padding[::2], padding[1::2], strict=False):
        last = x.shape[axis] - 1
        if isinstance(low, int) and isinstance(high, int) and min(low, high) >= 0:
            edges = (low, step * low), (high, last - step)
            before, after = (x.slice(axis, start, size, -step) if size else None for size, start in edges)
            x = concatenate([part for part in (before, x, after) if part is not None], axis)
        else:
            places = positions(call.shape[axis]) - low
            x = x.take(axis, -abs(abs(places) - last) + last if step else places.clamp(0, last))
    return x


@converts("roll")
def roll(call: Call, x: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    x = x if dims and x.rank else x.reshape([x.size])
    for shift, axis in zip(map(expr, shifts), map(x.axis, dims or [0]), strict=True):
        size = x.shape[axis]
        if shift.is_constant and (size.is_constant or call.sizes.holds(size - 1 - abs(int(shift)))):
            count = shift % size if size.is_constant else shift + size * (int(shift) < 0)
            x = concatenate([x.slice(axis, size - count, count), x.slice(axis, 0, size - count)], axis) if count else x
        else:
            x = x.take(axis, (positions(size) - shift).apply("remainder", size))
    return x.reshape(call.shape)
