"""The loops of one nest around its register tile. Maps, reductions and contractions differ only in their tiles."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import TRUE, Scalar, holds
from aicomp.passes.cpu import approximations
from aicomp.passes.cpu.emitter import Emitter, Mask
from aicomp.passes.cpu.segments import Range, Segment, cut, static_range
from aicomp.symbolic import ZERO, Expr, Variable, ceil_divide, expr

LINE_BYTES = 64
MAX_WINDOW = 7  # An innermost reduction this short is unrolled, and neighbouring outputs share its loads.
CHAIN = 256  # Additions into one accumulator.
_KINDS = {"max": ("maximumf", "maxsi", "maxui"), "min": ("minimumf", "minsi", "minui")}


@dataclass(frozen=True)
class NestSchedule:
    lanes: int
    tile: tuple[int, ...]
    order: tuple[int, ...]
    prefetch: int | None


class Block(NamedTuple):
    """The iterations of one loop that a tile covers."""

    origin: Expr
    size: int
    filled: Expr | None


class Point(NamedTuple):
    """One scalar or vector of a tile."""

    at: dict[Variable, Expr]
    tail: Scalar


Tile = dict[int, Block]
Carry = Callable[[Tile, list[ir.Value]], list[ir.Value]]


class NestWriter:
    """The nest's loads are at flat offsets into `emitter.memories`, and its result goes to `offset` of `memory`."""

    def __init__(
        self,
        emitter: Emitter,
        nest: Nest,
        schedule: NestSchedule,
        ranges: Sequence[Range],
        memory: ir.Value,
        offset: Expr,
    ) -> None:
        self.emitter, self.nest, self.schedule = emitter, approximations.approximate(nest), schedule
        self.memory, self.offset, self.rank = memory, offset, nest.type.rank
        self.ranges = [*ranges, *map(static_range, nest.extents[self.rank :])]
        self.steps = [axis for axis in range(self.rank, len(nest.extents)) if nest.extents[axis] != 1]
        self.streamed = next((load for load in self.nest.term_loads if load.data.operand == schedule.prefetch), None)
        self.is_matrix_product = bool(nest.factors)
        tile = list(schedule.tile)
        self.rolled: int | None = None  # A loop that runs in short stretches, within which addresses are linear.
        if self.steps and (last := self.steps[-1]) != schedule.lanes:
            extent, loop = nest.extents[last], nest.loops[last]
            if extent.is_constant and extent.constant <= MAX_WINDOW:
                tile[last] = extent.constant
            elif self.streamed is not None or any(i.data.index[0].stride(loop) is None for i in self.nest.term_loads):
                tile[last], self.rolled = emitter.lanes, last
        self.segments = [
            cut(emitter, span, tile[axis], axis == schedule.lanes) for axis, span in enumerate(self.ranges)
        ]

    def write(self) -> None:
        self._loops(self.schedule.order, {}, [], self._write_tile)

    def _loops(self, axes: Sequence[int], tile: Tile, carried: list[ir.Value], body: Carry) -> list[ir.Value]:
        if not axes:
            return body(tile, carried)
        for segment in self.segments[axes[0]]:

            def step(counter: Expr, values: list[ir.Value], segment: Segment = segment) -> list[ir.Value]:
                block = Block(segment.start + counter * segment.tile, segment.tile, segment.filled)
                return self._loops(axes[1:], tile | {axes[0]: block}, values, body)

            carried = (self._in_chains if axes[0] >= self.rank else self.emitter.loop)(segment.trips, step, carried)
        return carried

    def _in_chains(
        self, trips: Expr, step: Callable[[Expr, list[ir.Value]], list[ir.Value]], carried: list[ir.Value]
    ) -> list[ir.Value]:
        """A long sum starts afresh now and then, so that its terms are not rounded away against the total."""
        emitter, reduction = self.emitter, self.nest.reduction
        assert reduction
        dtype, most = reduction.term.dtype, trips.extreme(upper=True)
        is_short = most is not None and (4 * CHAIN - most).is_nonnegative()
        if is_short or self.is_matrix_product or reduction.combiner != "add" or not dtype.is_float:
            return emitter.loop(trips, step, carried)

        def chain(number: Expr, totals: list[ir.Value]) -> list[ir.Value]:
            zeros = [emitter.widen(emitter.value(scalar.constant(0, dtype)))] * len(totals)
            sums = emitter.loop(expr(CHAIN), lambda counter, values: step(number * CHAIN + counter, values), zeros)
            return [
                emitter.value(emitter.bind(a, dtype) + emitter.bind(b, dtype))
                for a, b in zip(totals, sums, strict=True)
            ]

        carried = emitter.loop(trips // CHAIN, chain, carried)
        return emitter.loop(
            trips % CHAIN, lambda counter, values: step(trips // CHAIN * CHAIN + counter, values), carried
        )

    def _points(self, tile: Tile, axes: Sequence[int]) -> list[Point]:
        """With the lanes' loop varying fastest, so that a broadcast is used up before the next is loaded."""
        lane, lanes = self.emitter.lane.expr, self.emitter.lanes
        choices = []
        for axis in sorted(axes, key=lambda axis: axis == self.schedule.lanes):
            (origin, size, filled), loop = tile[axis], self.nest.loops[axis]
            if axis != self.schedule.lanes:
                choices.append([(loop, origin + row, TRUE) for row in range(size)])
                continue
            tails = [TRUE] * (size // lanes - 1) + [
                TRUE if filled is None else holds(filled - 1 - (size - lanes) - lane)
            ]
            choices.append([(loop, origin + lane + number * lanes, tail) for number, tail in enumerate(tails)])
        return [
            Point({loop: at for loop, at, _ in parts}, parts[-1][2] if parts else TRUE)
            for parts in itertools.product(*choices)
        ]

    def _write_tile(self, tile: Tile, _: list[ir.Value]) -> list[ir.Value]:
        points = self._points(tile, range(self.rank))
        if self._transpose(tile, points):
            return []
        totals: Sequence[Scalar | None] = self._reduce(tile, points) if self.nest.reduction else [None] * len(points)
        for point, total in zip(points, totals, strict=True):
            body = scalar.substitute(self.nest.body, point.at, total)
            self.emitter.store(body, self.memory, self.offset.substitute(point.at), point.tail)
        return []

    def _transpose(self, tile: Tile, points: list[Point]) -> bool:
        """A copy whose source is contiguous along the rows of its tile loads those, and transposes in registers."""
        emitter, lanes, body = self.emitter, self.schedule.lanes, self.nest.body
        rows = [axis for axis, block in tile.items() if axis != lanes and block.size > 1]
        if not self.nest.is_view or len(rows) != 1 or lanes not in tile or len(points) != tile[rows[0]].size:
            return False
        row, column, filled = self.nest.loops[rows[0]], self.nest.loops[lanes], tile[lanes].filled
        at = points[0].at | {row: tile[rows[0]].origin + emitter.lane.expr}
        loads = [scalar.substitute(body, at | {column: tile[lanes].origin + n}) for n in range(emitter.lanes)]
        if any(load.data.index[0].stride(emitter.lane) != 1 for load in loads):
            return False
        mask = Mask(tail=holds(len(points) - 1 - emitter.lane.expr))
        guarded = [
            load if filled is None else scalar.guard(holds(filled - 1 - n), load, 0) for n, load in enumerate(loads)
        ]
        columns = emitter.transpose([emitter.widen(emitter.value(load, mask)) for load in guarded])
        for point, value in zip(points, columns, strict=False):
            emitter.store(emitter.bind(value, body.dtype), self.memory, self.offset.substitute(point.at), point.tail)
        return True

    def _reduce(self, tile: Tile, points: list[Point]) -> list[Scalar]:
        emitter, reduction, lanes = self.emitter, self.nest.reduction, self.schedule.lanes
        assert reduction
        dtype, across = reduction.term.dtype, lanes >= self.rank
        # Along a reduced loop, each vector of the tile has its own accumulators.
        copies = max(segment.tile for segment in self.segments[lanes]) // emitter.lanes if across else 1
        start = emitter.value(elementwise.identity(reduction.combiner, dtype))
        start = emitter.widen(start) if lanes >= 0 else start

        def accumulate(inner: Tile, carried: list[ir.Value]) -> list[ir.Value]:
            for number, step in enumerate(self._points(inner, self.steps)):
                first = number % (inner[lanes].size // emitter.lanes) * len(points) if across else 0
                for slot, point in enumerate(points, first):
                    so_far, tail = emitter.bind(carried[slot], dtype), step.tail if across else point.tail
                    combined = self._combine(so_far, scalar.substitute(reduction.term, point.at | step.at))
                    carried[slot] = emitter.value(scalar.select(step.tail, combined, so_far), Mask(tail=tail))
            return carried

        def stretch(inner: Tile, carried: list[ir.Value]) -> list[ir.Value]:
            if self.streamed is not None:
                self._prefetch(self.streamed, inner)
            if (axis := self.rolled) is None:
                return accumulate(inner, carried)
            origin, size, _ = inner[axis]
            return emitter.loop(
                expr(size), lambda n, v: accumulate(inner | {axis: Block(origin + n, 1, None)}, v), carried
            )

        values = self._loops(self.steps, tile, [start] * (copies * len(points)), stretch)
        totals = [emitter.bind(value, dtype) for value in values]
        if not across:
            return totals
        kind = _KINDS.get(reduction.combiner, [reduction.combiner] * 3)[0 if dtype.is_float else 2 - dtype.is_signed]
        kind = "or" if kind == "add" and dtype.bits == 1 else kind
        merged = [self._combine(*totals[number :: len(points)]) for number in range(len(points))]
        return [emitter.bind(emitter.across_lanes(emitter.value(total), kind), dtype) for total in merged]

    def _combine(self, total: Scalar, *terms: Scalar) -> Scalar:
        assert self.nest.reduction
        for term in terms:
            if self.nest.reduction.combiner == "add" and term.op == "arith.mulf":
                total = scalar.fma(*term.args, total)
            else:
                total = elementwise.combine(self.nest.reduction.combiner, total, term)
                total = total if (cheaper := approximations.expand(total)) is None else cheaper
        return total

    def _prefetch(self, load: Scalar, tile: Tile) -> None:
        """Fetch what this stretch of the reduction will read in the next tile of the streamed operand.

        The tiles of the other factor all read the same stretch, so they share its lines out among themselves.
        """
        emitter, nest, (offset,) = self.emitter, self.nest, load.data.index
        own = [axis for axis in self.schedule.order if axis in nest.axes_of(load)]
        if not own or load.args:
            return
        turn, turns = ZERO, 1
        for axis in self.schedule.order:
            if axis not in own and (lengths := self.ranges[axis].lengths):
                count = ceil_divide(max(lengths), self.schedule.tile[axis])
                turn = turn * count + (tile[axis].origin - self.ranges[axis].start) // self.schedule.tile[axis]
                turns *= count
        corner = {loop: ZERO for loop in nest.loops}

        def distance(axis: int, iterations: int) -> Expr:
            return offset.substitute(corner | {nest.loops[axis]: expr(iterations)}) - offset.substitute(corner)

        ahead, last = distance(own[-1], self.schedule.tile[own[-1]]), self.steps[-1]
        line = LINE_BYTES // load.dtype.bytes
        stride = distance(last, 1)
        gap = max(1, line // max(stride.constant, 1)) if stride.is_constant else 1  # Iterations from line to line.
        lines = ceil_divide(tile[last].size, gap)
        share = math.ceil(lines / turns)
        origins = {nest.loops[axis]: tile[axis].origin for axis in self.steps}
        for point in self._points(tile, own):
            first = offset.substitute(point.at | origins).substitute({emitter.lane: ZERO}) + ahead
            for number in range(share):
                emitter.prefetch(
                    emitter.memories[load.data.operand], first + (turn * share % lines + number) * gap * stride
                )
