"""Cuts the range of a loop into whole tiles and a remainder."""

from typing import NamedTuple

from aicomp.dialects import scalar
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.symbolic import ONE, Expr, ceil_divide, expr

UNBOUNDED = expr(1 << 62)  # The extent of a variable of which we know only that it is not negative.
MAX_REMAINDERS = 2  # Each is a copy of the code. With more, the remainder is treated as unknown.


class NestSchedule(NamedTuple):
    """The attributes that fuse_kernels.py describes."""

    lanes: int
    tile: tuple[int, ...]
    order: tuple[int, ...]
    prefetch: int | None


class Range(NamedTuple):
    start: Expr
    length: Expr
    lengths: frozenset[int] | None  # What the length can be, if that is known.


class Segment(NamedTuple):
    """`trips` tiles of `tile` iterations each, from `start`."""

    start: Expr
    trips: Expr
    tile: int
    filled: Expr | None = None  # For vectors, how many of the tile's iterations are real, unless all are.
    last: Expr | None = None  # Rows beyond this one repeat it.

    def block(self, emitter: Emitter, counter: Expr) -> "Block":
        origin = self.start + counter * self.tile
        if self.last is None:
            return Block(origin, self.tile, self.filled)
        rows = [emitter.integer("minsi", *map(emitter.position, (origin + n, self.last))) for n in range(self.tile)]
        return Block(origin, self.tile, self.filled, tuple(emitter.define(row, UNBOUNDED) for row in rows))


class Block(NamedTuple):
    """The iterations of one loop that one tile covers."""

    origin: Expr
    size: int
    filled: Expr | None
    rows: tuple[Expr, ...] = ()  # Unless they are consecutive.


def static_range(length: Expr) -> Range:
    return Range(expr(0), length, frozenset([length.constant]) if length.is_constant else None)


def cut(emitter: Emitter, span: Range, tile: int, has_lanes: bool, may_repeat: bool) -> list[Segment]:
    """Builds the trip counts too, so that they are symbols for the affine loops.

    With `may_repeat`, doing an iteration twice does no harm.
    """
    start, length, lengths = span
    unit = emitter.lanes if has_lanes else 1
    whole = length // tile if lengths is None or max(lengths) >= tile else expr(0)
    segments = [Segment(start, whole, tile)]
    start, rest = start + whole * tile, length - whole * tile
    remainders = {n % tile for n in lengths} if lengths is not None else set(range(min(tile, MAX_REMAINDERS + 2)))
    if len(remainders - {0}) <= MAX_REMAINDERS:
        for size in sorted(remainders - {0}):
            trips = ONE if len(remainders) == 1 else _indicator(emitter, rest - size, size - rest)
            segments.append(Segment(start, trips, size + -size % unit, expr(size) if size % unit else None))
    elif has_lanes:
        for size in range(unit, tile + 1, unit):
            segments.append(Segment(start, _indicator(emitter, rest - (size - unit + 1), size - rest), size, rest))
    elif may_repeat:  # Some tiles are a row shorter, which is exact unless the range is only a few tiles long.
        trips = ceil_divide(length, tile)
        full = emitter.integer("maxsi", emitter.position(length - trips * (tile - 1)), emitter.position(0))
        whole = emitter.define(full, UNBOUNDED)
        shorter = emitter.define(emitter.position(trips - whole))
        segments = [Segment(span.start, whole, tile)]
        segments.append(Segment(span.start + whole * tile, shorter, tile - 1, last=span.start + length - 1))
    else:
        segments.append(Segment(start, rest, 1))
    segments = [segment for segment in segments if segment.trips]
    for segment in segments:
        emitter.position(segment.trips)
    return segments


def _indicator(emitter: Emitter, *conditions: Expr) -> Expr:
    """1 if none of them is negative, and else 0."""
    holds = scalar.holds(*conditions)
    if holds.op == "constant":
        return expr(holds.data)
    return emitter.as_index(holds.to(DType.int64), expr(2))
