"""The loops of one nest around its register tile. Maps, reductions and contractions differ only in their tiles."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import TRUE, Scalar, holds
from aicomp.passes.cpu.codegen import approximations
from aicomp.passes.cpu.codegen.emitter import Emitter, Mask
from aicomp.passes.cpu.codegen.prefetch import find_streams
from aicomp.passes.cpu.codegen.scaled_sums import FEW_ROWS, ScaledSum, find_scaled_sum
from aicomp.passes.cpu.codegen.segments import Block, NestSchedule, Range, Segment, cut
from aicomp.symbolic import Expr, Variable, expr

MAX_WINDOW = 8  # An innermost reduction this short is unrolled, and neighbouring outputs share its loads.
CHAIN = 256  # Additions into one accumulator.
# Beside the few accumulators that narrow vectors come with, a loop's own instructions cost 5% on a core that is shared.
# A last, thinner tile is not worth the time to compile.
STEPS_PER_TRIP, SMALL_TILES = 4, range(8, 15)
PACED_STEPS = 2  # They share the arithmetic for prefetches whose pace is known only at run time.
_KINDS = {"max": ("maximumf", "maxsi", "maxui"), "min": ("minimumf", "minsi", "minui")}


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
        self.ranges = list(ranges)
        self.steps = [axis for axis in range(self.rank, len(nest.extents)) if nest.extents[axis] != 1]
        self.streams = find_streams(self.nest, schedule, self.ranges, emitter.lanes)
        self.is_matrix_product = bool(nest.factors)
        tile = list(schedule.tile)
        self.rolled: int | None = None  # A loop that runs in short stretches, within which addresses are linear.
        if self.steps and (last := self.steps[-1]) != schedule.lanes:
            extent, loop = nest.extents[last], nest.loops[last]
            if extent.is_constant and extent.constant <= MAX_WINDOW:
                tile[last] = extent.constant
            elif self.streams or any(i.data.index[0].stride(loop) is None for i in self.nest.term_loads):
                tile[last], self.rolled = emitter.lanes, last
        self.segments = [
            cut(emitter, span, tile[axis], axis == schedule.lanes, bool(nest.reduction) and axis < self.rank)
            for axis, span in enumerate(self.ranges)
        ]

    def write(self) -> None:
        self._loops(self.schedule.order, {}, [], self._write_tile)

    def _loops(self, axes: Sequence[int], tile: Tile, carried: list[ir.Value], body: Carry) -> list[ir.Value]:
        if not axes:
            return body(tile, carried)
        for segment in self.segments[axes[0]]:

            def step(counter: Expr, values: list[ir.Value], segment: Segment = segment) -> list[ir.Value]:
                block = segment.block(self.emitter, counter)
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
            (origin, size, filled, rows), loop = tile[axis], self.nest.loops[axis]
            if axis != self.schedule.lanes:
                choices.append([(loop, row, TRUE) for row in rows or [origin + n for n in range(size)]])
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
        for stream in () if self.nest.reduction else self.streams:
            stream.prefetch(self.emitter, tile, 1)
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
        places = [self.offset.substitute(point.at) for point in points]
        is_dense = self.offset.stride(column) == 1 and self.offset.stride(row) == filled
        if is_dense and filled is not None and filled.is_constant and len(points) == emitter.lanes:
            # Short rows that follow one another are stored as whole vectors, since a masked store is slow.
            vectors = emitter.interleave([emitter.value(load) for load in loads[: filled.constant]])
            for number, value in enumerate(vectors):
                emitter.store(emitter.bind(value, body.dtype), self.memory, places[0] + number * emitter.lanes)
            return True
        guarded = [
            load if filled is None else scalar.guard(holds(filled - 1 - n), load, 0) for n, load in enumerate(loads)
        ]
        columns = emitter.transpose([emitter.widen(emitter.value(load, mask)) for load in guarded])
        for point, place, value in zip(points, places, columns, strict=False):
            emitter.store(emitter.bind(value, body.dtype), self.memory, place, point.tail)
        return True

    def _reduce(self, tile: Tile, points: list[Point]) -> list[Scalar]:
        emitter, reduction, lanes = self.emitter, self.nest.reduction, self.schedule.lanes
        assert reduction
        dtype, term = reduction.term.dtype, reduction.term
        if scaled := find_scaled_sum(self.nest):
            rows = {scalar.substitute(scaled.other, point.at): point for point in points}
            if len(rows) <= FEW_ROWS and lanes < self.rank and lanes not in self.nest.axes_of(scaled.other):
                return self._reduce_by_groups(scaled, tile, points, rows)
            term = scaled.term
        totals = self._accumulate(self.steps, tile, [(term, point) for point in points])
        if lanes < self.rank:
            return totals
        kind = _KINDS.get(reduction.combiner, [reduction.combiner] * 3)[0 if dtype.is_float else 2 - dtype.is_signed]
        kind = "or" if kind == "add" and dtype.bits == 1 else kind
        merged = [self._combine(*totals[number :: len(points)]) for number in range(len(points))]
        return [emitter.bind(emitter.across_lanes(emitter.value(total), kind), dtype) for total in merged]

    def _reduce_by_groups(
        self, scaled: ScaledSum, tile: Tile, points: list[Point], rows: dict[Scalar, Point]
    ) -> list[Scalar]:
        emitter, dtype = self.emitter, scaled.level.dtype
        outer = [axis for axis in self.steps if axis <= scaled.last_outer_loop]
        terms = [(scaled.unscaled_term, point) for point in points] + [(scaled.other, row) for row in rows.values()]

        def group(inner: Tile, carried: list[ir.Value]) -> list[ir.Value]:
            sums, (step,) = self._accumulate(self.steps[len(outer) :], inner, terms), self._points(inner, outer)
            row_sums = dict(zip(rows, sums[len(points) :], strict=True))
            for slot, (at, tail) in enumerate(points):
                scale, offset = (scalar.substitute(part, at | step.at) for part in (scaled.scale, scaled.offset))
                total = scalar.fma(
                    row_sums[scalar.substitute(scaled.other, at)], offset, emitter.bind(carried[slot], dtype)
                )
                carried[slot] = emitter.value(scalar.fma(sums[slot], scale, total), Mask(tail=tail))
            return carried

        zero = emitter.widen(emitter.value(scalar.constant(0, dtype)))
        return [emitter.bind(value, dtype) for value in self._loops(outer, tile, [zero] * len(points), group)]

    def _accumulate(self, axes: Sequence[int], tile: Tile, terms: list[tuple[Scalar, Point]]) -> list[Scalar]:
        """The total of each term over the innermost loops."""
        emitter, reduction, lanes = self.emitter, self.nest.reduction, self.schedule.lanes
        assert reduction
        dtype, across = reduction.term.dtype, lanes >= self.rank
        # Along a reduced loop, each vector of the tile has its own accumulators.
        copies = max(segment.tile for segment in self.segments[lanes]) // emitter.lanes if across else 1
        start = emitter.value(elementwise.identity(reduction.combiner, dtype))
        start = emitter.widen(start) if lanes >= 0 else start

        def accumulate(inner: Tile, carried: list[ir.Value]) -> list[ir.Value]:
            for number, step in enumerate(self._points(inner, self.steps)):
                first = number % (inner[lanes].size // emitter.lanes) * len(terms) if across else 0
                for slot, (term, point) in enumerate(terms, first):
                    so_far, tail = emitter.bind(carried[slot], dtype), step.tail if across else point.tail
                    combined = self._combine(so_far, scalar.substitute(term, point.at | step.at))
                    carried[slot] = emitter.value(scalar.select(step.tail, combined, so_far), Mask(tail=tail))
            return carried

        def stretch(inner: Tile, carried: list[ir.Value]) -> list[ir.Value]:
            axis = self.rolled
            dense = [stream for stream in self.streams if axis is not None and stream.is_dense]
            for stream in self.streams:
                if stream not in dense:
                    stream.prefetch(emitter, inner, inner[self.steps[-1]].size)
            if axis is None:
                return accumulate(inner, carried)
            is_small = self.is_matrix_product and emitter.lanes <= 8 and len(terms) in SMALL_TILES
            is_paced = any(stream.is_paced for stream in dense)
            count = math.gcd(STEPS_PER_TRIP if is_small else PACED_STEPS if is_paced else 1, inner[axis].size)

            def trip(number: Expr, values: list[ir.Value]) -> list[ir.Value]:
                steps = inner | {axis: Block(inner[axis].origin + number * count, count, None)}
                for stream in dense:
                    stream.prefetch(emitter, steps, count)
                return accumulate(steps, values)

            return emitter.loop(expr(inner[axis].size // count), trip, carried)

        return [
            emitter.bind(value, dtype) for value in self._loops(axes, tile, [start] * (copies * len(terms)), stretch)
        ]

    def _combine(self, total: Scalar, *terms: Scalar) -> Scalar:
        assert self.nest.reduction
        for term in terms:
            if self.nest.reduction.combiner == "add" and term.op == "arith.mulf":
                total = scalar.fma(term.args[0], term.args[1], total)
            elif term.op == "dot":
                total = Scalar("dot", term.dtype, (*term.args, total), term.data)
            else:
                total = elementwise.combine(self.nest.reduction.combiner, total, term)
        return total
