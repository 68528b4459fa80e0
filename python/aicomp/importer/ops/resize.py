"""Interpolation, one axis at a time. Source positions are computed in the precision that eager computes them in."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from aicomp.dialects.array import Array, number, positions
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, converts, require
from aicomp.symbolic import Expr

_CUBIC = -0.75  # The slope of the cubic convolution kernel at a distance of 1.
_SMALL_IMAGE = 128  # Up to this sum of the result's sides, eager's CPU code uses its channels-last kernel.


def _axes(call: Call, x: Array, scales: tuple[Any, ...]) -> Iterator[tuple[int, Expr, Expr, float | None]]:
    for axis, scale in enumerate(scales, start=2):
        require(not isinstance(scale, Array), "its scale depends on a size")
        yield axis, x.shape[axis], call.shape[axis], scale or None


def _step(size: Expr, count: Expr, scale: float | None, dtype: DType) -> Array:
    return number(1 / scale, dtype) if scale else number(size, dtype) / count


def _uses_channels_last_kernel(call: Call, x: Array) -> bool:
    if not call.is_cpu or x.rank == 3:
        return False
    layout = torch.channels_last if x.rank == 4 else torch.channels_last_3d
    if call.examples[0].is_contiguous(memory_format=layout) and call.sizes.holds(x.shape[1] - 4):
        return True
    return x.rank == 4 and call.sizes.holds(_SMALL_IMAGE - call.shape[2] - call.shape[3])


def nearest(is_centered: bool, call: Call, x: Array, _: Any, *scales: Any) -> Array:
    for axis, size, count, scale in _axes(call, x, scales):
        if not call.is_cpu and call.sizes.equal(size, count):  # CUDA's kernel for images then ignores the scale.
            require(x.rank == 4 or scale in (None, 1), "it scales an axis whose size stays the same")
            continue
        ratio = count // size
        is_whole = ratio.is_constant and ratio * size == count and scale in (None, int(ratio))
        # That kernel ignores the scale where the size stays the same or doubles.
        if not is_whole and scale and not is_centered and not float(scale).is_integer():
            for shortcut in (1, 2):
                if shortcut < scale < shortcut + 1 and call.sizes.equal(count, size * shortcut):
                    ratio, is_whole = count // count * shortcut, _uses_channels_last_kernel(call, x)
        if is_whole and ratio in (1, 2, 4, 8, 16):  # Other ratios are rounded, and the rounding picks the pixel.
            x = x.along(axis, count, lambda i: i // ratio)  # noqa: B023
            continue
        dtype = DType.float64 if x.dtype == DType.float64 and not _uses_channels_last_kernel(call, x) else DType.float32
        source = (positions(count).to(dtype) + 0.5 * is_centered) * _step(size, count, scale, dtype)
        x = x.take(axis, source.to(DType.float32).to(DType.int64).minimum(size - 1))
    return x


def _source(size: Expr, count: Expr, scale: float | None, aligns_corners: bool, dtype: DType) -> Array:
    places = positions(count).to(dtype)
    if aligns_corners:
        return places * (number(size - 1, dtype) / number(count - 1, dtype).maximum(1))
    return (places + 0.5) * _step(size, count, scale, dtype) - 0.5


def cubic_weights(fraction: Array) -> list[Array]:
    def near(distance: Array) -> Array:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Array) -> Array:
        return ((_CUBIC * distance - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def interpolate(is_cubic: bool, call: Call, x: Array, _: Any, aligns_corners: bool, *scales: Any) -> Array:
    require(x.dtype.is_float, "there is no kernel that interpolates integers")
    if not call.is_cpu and all(map(call.sizes.equal, x.shape, call.shape)):
        return x
    x = x.wide
    for axis, size, count, scale in reversed(list(_axes(call, x, scales))):
        if call.is_cpu and not is_cubic and call.sizes.equal(size, count):
            continue
        source = _source(size, count, scale, aligns_corners, x.dtype)
        source = source if is_cubic else source.maximum(0)
        below = source.apply("floor").minimum(size - 1)
        fraction = (source - below).clamp(0, 1)
        weights = cubic_weights(fraction) if is_cubic else [1 - fraction, fraction]
        first, *others = [
            x.take(axis, (below.to(DType.int64) + offset).clamp(0, size - 1)) * weight.spread(axis, x.rank)
            for offset, weight in enumerate(weights, start=-1 if is_cubic else 0)
        ]
        x = sum(others, start=first)
    return x


converts("upsample_nearest1d upsample_nearest2d upsample_nearest3d")(partial(nearest, False))
converts("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")(partial(nearest, True))
converts("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(partial(interpolate, False))
converts("upsample_bicubic2d")(partial(interpolate, True))
