"""`grid_sample`. The places and weights of a pixel's taps are worked out once, for all its channels."""

from aicomp.dialects.array import Array, number, where
from aicomp.dtypes import DType
from aicomp.importer.ops.resize import cubic_weights
from aicomp.importer.registry import Call, converts
from aicomp.symbolic import Expr

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(place: Array, size: Expr, padding: int, aligns_corners: bool) -> Array:
    """Moves a place that is outside the image to the one that stands for it."""
    if padding == _REFLECTION:
        edge, period = (0.0, 2 * size - 2) if aligns_corners else (-0.5, 2 * size)
        length, distance = number(period, place.dtype).maximum(1), abs(place - edge)
        rest = distance - (distance / length).apply("floor") * length
        place = rest.minimum(length - rest) + edge
    return place if padding == _ZEROS else where(place > 0, place, 0).minimum(size - 1)


def _taps(grid: Array, size: Expr, mode: int, padding: int, aligns_corners: bool) -> list[tuple[Array, Array | None]]:
    """Along one axis: the places that are read, and their weights."""
    half = number(size - 1 if aligns_corners else size, grid.dtype) / 2
    place = (grid + 1) * half if aligns_corners else (grid + 1) * half - 0.5
    if mode == _BICUBIC:
        below = place.apply("floor")
        weights = enumerate(cubic_weights(place - below), start=-1)
        return [(_padded(below + step, size, padding, aligns_corners), weight) for step, weight in weights]
    place = _padded(place, size, padding, aligns_corners)
    if mode == _NEAREST:
        return [(place.apply("round"), None)]
    below = place.apply("floor")
    return [(below, 1 - (place - below)), (below + 1, place - below)]


@converts("grid_sampler_2d")
def sample(call: Call, x: Array, grid: Array, *options: int) -> Array:
    (batch, channels, height, width), count = x.shape, grid.shape[1] * grid.shape[2]
    mode, padding, aligns_corners = options
    image, points = x.wide.reshape([batch, channels, height * width]), grid.wide.reshape([batch, 1, count, 2])
    columns, rows = (
        _taps(points.slice(3, axis, 1).reshape([batch, 1, count]), size, mode, padding, bool(aligns_corners))
        for axis, size in enumerate((width, height))
    )
    terms = []
    for row, down in rows:
        for column, across in columns:
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            y, offset = (where(is_inside, place, 0).to(DType.int64) for place in (row, column))
            value = where(is_inside, image.gather(2, (y * width + offset).fit([batch, channels, count])), 0)
            terms.append(value if down is None or across is None else value * (down * across))
    return sum(terms[1:], start=terms[0]).reshape(call.shape)
