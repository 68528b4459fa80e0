"""Maximum and average pooling, with fixed or adaptive windows, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, full, indices, positions, replace, where
from aicomp.dtypes import DType
from aicomp.importer.ops.convolution import per_axis
from aicomp.importer.ops.indexing import scatter_into
from aicomp.importer.registry import Call, Results, converts, require
from aicomp.symbolic import Expr, Shape, ceil_divide, dense_strides, dot, product

Index = Callable[[Expr, Expr], Expr]


def _pool(call: Call, x: Array, combiner: str, *options: Sequence[int]) -> Array:
    kept = x.rank - len(options[0])
    return Array(graph.pool(x.wide.value, combiner, *options, (*x.shape[:kept], *call.shape[kept:])))


def _position_of_maximum(windows: Array, peak: Array, places: Array, axes: Sequence[int]) -> Array:
    """The first position of the maximum, or the last of a NaN. Padding has the position -1."""
    is_peak = windows.equals(peak) & (places >= 0)
    first = where(is_peak, places, DType.int64.limits[1]).reduce("min", axes)
    if not windows.dtype.is_float:
        return first
    return where(peak.apply("is_nan"), where(windows.apply("is_nan"), places, -1).reduce("max", axes), first)


def _places(shape: Shape) -> Array:
    return indices(shape, lambda *i: dot(i, dense_strides(shape)))


def max_pool(
    rank: int, call: Call, x: Array, window: Any, strides: Any, padding: Any, dilations: Any, _: bool
) -> Results:
    options = [per_axis(call, values, rank) for values in (window, strides or window, padding, dilations)]
    window, strides, padding, dilations = options
    peak = _pool(call, x, "max", *options)
    sizes = peak.shape[-rank:]
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(sizes, strides, window, dilations, strict=True)]

    def windows(source: Array, filler: float) -> Array:
        kept = source.shape[:-rank]

        def at(*index: Any) -> list[Any]:
            parts = zip(index[-2 * rank : -rank], strides, index[-rank:], dilations, strict=True)
            return [*index[: len(kept)], *[i * stride + k * dilation for i, stride, k, dilation in parts]]

        padded = source.pad([*[0] * len(kept), *padding], (*kept, *reach), filler)
        return padded.reindex((*kept, *sizes, *window), at)

    def position() -> Array:
        peaks, places = peak.reshape((*peak.shape, *[1] * rank)), windows(_places(x.shape[-rank:]), -1)
        return _position_of_maximum(windows(x, 0), peaks, places, range(x.rank, x.rank + rank))

    return peak, position


def average_pool(rank: int, call: Call, x: Array, window: Any, strides: Any, padding: Any, *rest: Any) -> Array:
    options = [per_axis(call, values, rank) for values in (window, strides or window, padding)]
    return _averaged(_pool(call, x, "add", *options, (1,) * rank), x, *options, *rest)


def _averaged(total: Array, x: Array, window: Any, strides: Any, padding: Any, *rest: Any) -> Array:
    """Each window's value, divided by the number of its elements."""
    rounds_up, counts_padding, divisor = rest
    fn = "div" if x.dtype.is_float else "trunc_divide"
    if divisor is not None or (not rounds_up and (counts_padding or not any(padding))):
        return total.apply(fn, divisor or product(window))
    count = full(1, (), DType.int64)
    for axis, size, stride, low in zip(range(x.rank - len(window), x.rank), window, strides, padding, strict=True):
        start, margin = positions(total.shape[axis], axis, x.rank) * stride - low, low * counts_padding
        count *= (start + size).minimum(x.shape[axis] + margin) - start.maximum(-margin)
    return total.apply(fn, count.to(total.dtype))


def _adaptive_windows(call: Call, x: Array, rank: int) -> tuple[Array, Array]:
    """Each pooled axis becomes a pair, of windows and of their elements. The mask leaves out the repeats at an end."""
    mask = full(True, (), DType.bool)
    for done, axis in enumerate(range(x.rank - 1, x.rank - 1 - rank, -1)):
        size, count = x.shape[axis], call.sizes.fix(call.shape[-1 - done])
        require(size, "it pools an empty axis")
        longest = ceil_divide(size + (count - 1) * bool(size % count), count)
        place = indices((count, longest), lambda i, k: i * size // count + k)  # noqa: B023
        end = indices((count, 1), lambda i, _: ceil_divide((i + 1) * size, count))  # noqa: B023
        x = x.take(axis, place.minimum(end - 1))
        mask &= (place < end).reshape((count, longest, *[1, 1] * done))
    return x, mask


def adaptive_average_pool(rank: int, call: Call, x: Array, _: Any) -> Array:
    pairs = list(zip(x.shape[-rank:], call.shape[-rank:], strict=True))
    if all(count == 1 for _, count in pairs):
        return x.mean(range(x.rank - rank, x.rank))
    if all(size.is_constant and count.is_constant and size and not size % count for size, count in pairs):
        window = tuple(int(size // count) for size, count in pairs)
        return _pool(call, x, "add", window, window, (0,) * rank, (1,) * rank) / product(window)
    windows, mask = _adaptive_windows(call, x, rank)
    total = where(mask, windows, 0).reduce("add", range(x.rank - rank + 1, windows.rank, 2))
    return total / mask.to(total.dtype).reduce("add", range(1, mask.rank, 2))


def adaptive_max_pool(rank: int, call: Call, x: Array, _: Any) -> Results:
    windows = _adaptive_windows(call, x, rank)[0]
    axes = range(x.rank - rank + 1, windows.rank, 2)
    peak = windows.reduce("max", axes)
    return peak, lambda: _position_of_maximum(
        windows, peak, _adaptive_windows(call, _places(x.shape[-rank:]), rank)[0], axes
    )


def _spread(shares: Array, axis: int, size: Expr, reach: int, window: Index, margin: Index) -> Array:
    """Element `i` of the axis sums the shares `window(i, k)`, for each `k` below `reach` with `margin(i, k) >= 0`."""
    low = [reach * (other == axis) for other in range(shares.rank)]
    padded = shares.pad(low, replace(shares.shape, axis, 2 * reach + shares.shape[axis] + size))
    shape = replace(shares.shape, axis, size, reach)
    near = padded.reindex(shape, lambda *i: (*i[:axis], window(*i[axis : axis + 2]) + reach, *i[axis + 2 :]))
    is_inside = indices((size, reach, *[1] * (shares.rank - axis - 1)), lambda i, k, *_: margin(i, k)) >= 0
    return where(is_inside, near, 0).reduce("add", [axis + 1]).reshape(replace(shares.shape, axis, size))


def average_pool_gradient(
    rank: int, call: Call, gradient: Array, x: Array, window: Any, strides: Any, *rest: Any
) -> Array:
    options = [per_axis(call, values, rank) for values in (window, strides or window, rest[0])]

    def spread(shares: Array, axis: int, size: int, stride: int, low: int) -> Array:
        return _spread(
            shares,
            axis,
            x.shape[axis],
            -(-size // stride),
            lambda i, k: (i + low) // stride - k,
            lambda i, k: size - 1 - (i + low) % stride - k * stride,
        )

    shares = _averaged(gradient.wide, x, *options, *rest[1:])
    for axis, *along in zip(range(x.rank - rank, x.rank), *options, strict=True):
        shares = spread(shares, axis, *along)
    return shares


def adaptive_average_pool_gradient(rank: int, call: Call, gradient: Array, x: Array) -> Array:
    def spread(shares: Array, axis: int) -> Array:
        size, count = x.shape[axis], call.sizes.fix(shares.shape[axis])
        lengths = indices((count,), lambda k: ceil_divide((k + 1) * size, count) - k * size // count)
        reach = min(count, 2 if call.sizes.holds(size - count) else ceil_divide(count, call.sizes.fix(size)) + 1)

        def window(i: Expr, k: Expr) -> Expr:
            return i * count // size + k

        shares = shares / lengths.to(shares.dtype).spread(axis, x.rank)
        return _spread(shares, axis, size, reach, window, lambda i, k: i - window(i, k) * size // count)

    return reduce(spread, range(x.rank - rank, x.rank), gradient.wide)


def max_pool_gradient(rank: int, call: Call, gradient: Array, x: Array, *rest: Any) -> Array:
    kept, axes = x.shape[:-rank], range(x.rank - rank, x.rank)
    places, shares = (item.reshape((*kept, item.count(axes))) for item in (rest[-1], gradient.wide))
    return scatter_into(full(0, (*kept, x.count(axes)), shares.dtype), len(kept), places, shares, "add").reshape(
        x.shape
    )


for _rank in (2, 3):
    converts(f"avg_pool{_rank}d_backward")(partial(average_pool_gradient, _rank))
    converts(f"_adaptive_avg_pool{_rank}d_backward")(partial(adaptive_average_pool_gradient, _rank))
    converts(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward")(
        partial(max_pool_gradient, _rank)
    )
    converts(f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(average_pool, _rank))
    converts(f"_adaptive_avg_pool{_rank}d")(partial(adaptive_average_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
