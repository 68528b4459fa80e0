"""Cuts the range of a loop into whole tiles and a remainder."""

from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.body import create
from aicomp.dtypes import DType
from aicomp.passes.cpu.emitter import Emitter
from aicomp.symbolic import ONE, Expr, expr

MAX_REMAINDERS = 2  # Each is a copy of the code. With more, the remainder is treated as unknown.
SHORT_TILE = 4  # The rows that an unknown remainder is taken in, before single ones.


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


class Block(NamedTuple):
    """The iterations of one loop that one tile covers."""

    origin: Expr
    size: int
    filled: Expr | None


def static_range(length: Expr) -> Range:
    return Range(expr(0), length, frozenset([length.constant]) if length.is_constant else None)


def cut(emitter: Emitter, span: Range, tile: int, has_lanes: bool) -> list[Segment]:
    """Builds the trip counts too, so that they are symbols for the affine loops."""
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
    else:
        short = SHORT_TILE if tile > SHORT_TILE else 1
        segments.append(Segment(start, rest // short, short))
        segments.append(Segment(start + rest // short * short, rest % short, 1))
    segments = [segment for segment in segments if segment.trips]
    for segment in segments:
        emitter.position(segment.trips)
    return segments


def _indicator(emitter: Emitter, *conditions: Expr) -> Expr:
    """1 if none of them is negative, and else 0."""
    holds = scalar.holds(*conditions)
    if holds.op == "constant":
        return expr(holds.data)
    value: ir.Value = emitter.value(holds.to(DType.int64))
    return emitter.define(create("arith.index_cast", emitter.index, value), expr(2))
