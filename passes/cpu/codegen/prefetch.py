"""Hides the memory's latency behind a contraction's arithmetic.

The outer loops walk the larger factor once, a slab at a time: some rows of a weight, or a packed panel. While the
inner loops use one slab, they fetch the next in the order of its addresses, at an even pace. During its last
slab, a thread fetches the first of the next weight that it will read, so the memory keeps working between kernels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from aicomp.dialects.body import create
from aicomp.dialects.nest import Nest, loads_in
from aicomp.dialects.scalar import Scalar, holds
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.passes.cpu.codegen.segments import UNBOUNDED, Block, NestSchedule, Range
from aicomp.symbolic import ZERO, Expr, ceil_divide, expr, product, round_up

LINE_BYTES = 64
ROWS_AHEAD = 32  # Each is on another page, so the processor has to look many up at once.
DISTANT_BYTES = 2048  # The hardware follows shorter strides by itself.
NEAR_BYTES = 12 << 10  # Two such slabs and the other factor fit an L1 cache.
MOST_LINES, WIDE_LINES = 4, 2  # To fetch at once, at a pace that is known only at run time.
SLACK = 1.2  # How much padding a slab may hold and still count as contiguous.


@dataclass(frozen=True)
class Stream:
    nest: Nest
    load: Scalar
    slab: int  # Elements from one slab to the next.
    inner: tuple[tuple[int, Range, int], ...]  # The loops that run over one slab, with their ranges and steps.
    steps: Expr  # Their iterations in all.
    outer: tuple[int, Range, int]  # The loop from slab to slab.
    own: tuple[tuple[int, Range], ...]  # That loop, and those around it.
    jump: int  # What to add after its last slab, to reach the first of the next time round.
    is_dot: bool  # The lanes run along the sum, so each step has its own prefetches.
    is_wide: bool  # A vector is a whole line, so a step is long enough to hide prefetches that turn out to be needless.

    @property
    def line(self) -> int:
        return LINE_BYTES // self.load.dtype.bytes

    @property
    def is_paced(self) -> bool:
        """Whether its steps prefetch at a pace that is known only at run time."""
        return self.is_wide and not (self.is_dot or self.steps.is_constant)

    @property
    def is_dense(self) -> bool:
        """Whether it takes a prefetch in each step of the innermost loop, as a burst of them would stall."""
        return self.slab / self.steps.constant > self.line / 3 if self.steps.is_constant else self.is_paced

    @property
    def is_near(self) -> bool:
        """Whether a slab is small, and only one tile reads it."""
        is_reused = any(axis < self.nest.type.rank and _trips(span, step) != 1 for axis, span, step in self.inner)
        return not is_reused and self.slab * self.load.dtype.bytes <= NEAR_BYTES

    def prefetch(self, emitter: Emitter, tile: Mapping[int, Block], count: int) -> None:
        """The part of the next slab that falls to `count` steps from the tile's origin."""
        progress, corner = ZERO, {loop: tile[n].origin if n in tile else ZERO for n, loop in enumerate(self.nest.loops)}
        for axis, span, step in self.inner:
            progress = progress * _trips(span, step) + ceil_divide(tile[axis].origin - span.start, step)
            corner[self.nest.loops[axis]] = span.start
        axis, span, step = self.outer
        is_last = (tile[axis].origin - span.start + step) // round_up(max(span.lengths or [1]), step)
        steps = self.steps
        if not steps.is_constant:  # An empty range has none.
            steps = emitter.define(emitter.integer("maxsi", emitter.position(steps), emitter.position(1)), UNBOUNDED)
        pace = ceil_divide(expr(self.slab * count), steps)
        pace = pace if pace.is_constant else emitter.define(emitter.position(pace), UNBOUNDED)
        memory, start = self._next_slab(
            emitter, tile, self.load.data.index[0].substitute(corner) + self.slab + is_last * self.jump
        )
        first = start + progress * pace // count
        if not (pace.is_constant or self.is_dot or self.is_wide):
            emitter.repeat([0, pace, self.line], lambda offset: emitter.prefetch(memory, first + offset, self.is_near))
            return
        read = max(step * count // self.line, 1)  # By a step, which is the quickest pace.
        lines = min(read, MOST_LINES if self.is_dot else WIDE_LINES)
        spread = [pace * part // lines for part in range(lines)]
        for offset in map(expr, range(0, pace.constant, self.line)) if pace.is_constant else spread:
            emitter.prefetch(memory, first + offset, self.is_near)

    def _next_slab(self, emitter: Emitter, tile: Mapping[int, Block], offset: Expr) -> tuple[ir.Value, Expr]:
        """After a thread's last slab comes the first of its next weight."""
        assert emitter.ahead
        memory, (ahead, is_last_task) = emitter.memories[self.load.data.operand], emitter.ahead
        ends = [tile[axis].origin + tile[axis].size - span.start - span.length for axis, span in self.own]
        leaves = arith.andi(is_last_task, emitter.value(holds(*ends)))
        if ahead.type != memory.type:
            ahead = create("builtin.unrealized_conversion_cast", memory.type, ahead)
        start = arith.select(leaves, emitter.position(0), emitter.position(offset))
        return arith.select(leaves, ahead, memory), emitter.define(start)


@dataclass(frozen=True)
class RowStream:
    """A matrix of whose rows a tile takes only a short piece."""

    nest: Nest
    load: Scalar
    lanes: int
    rows: int  # The loop that crosses them.
    is_dense, is_paced = True, False

    def prefetch(self, emitter: Emitter, tile: Mapping[int, Block], count: int) -> None:
        """The same piece of a later row."""
        at = {loop: tile[n].origin if n in tile else ZERO for n, loop in enumerate(self.nest.loops)}
        at[self.nest.loops[self.rows]] += ROWS_AHEAD
        first, line = self.load.data.index[0].substitute(at), LINE_BYTES // self.load.dtype.bytes
        for offset in range(0, tile[self.lanes].size + bool(self.nest.factors), line):
            emitter.prefetch(emitter.memories[self.load.data.operand], first + offset)


def _trips(span: Range, step: int) -> Expr:
    return expr(ceil_divide(max(span.lengths), step)) if span.lengths else (span.length + step - 1) // step


def find_streams(nest: Nest, schedule: NestSchedule, ranges: Sequence[Range], lanes: int) -> list[Stream | RowStream]:
    """One for each tensor in the factor: a quantised weight has scales too."""
    parts = nest.factors or (nest.body,) * nest.is_view
    factor = [part for part in parts if nest.operand_of(part) == schedule.prefetch][:1]
    loads = {load.data.operand: load for load in reversed(loads_in(*factor)) if not load.args}
    return [stream for load in loads.values() if (stream := _find_stream(nest, load, schedule, ranges, lanes))]


def _find_stream(
    nest: Nest, load: Scalar, schedule: NestSchedule, ranges: Sequence[Range], lanes: int
) -> Stream | RowStream | None:
    """None leaves it to the hardware's prefetcher."""
    if not (own := [axis for axis in schedule.order if axis in nest.axes_of(load)]):
        return None
    (offset,), rank, rows = load.data.index, nest.type.rank, schedule.tile[own[-1]]
    if 0 <= schedule.lanes < rank and offset.stride(nest.loops[schedule.lanes]) == 1:
        crossing = len(nest.loops) - 1 if nest.factors else own[-2]
        step = offset.stride(nest.loops[crossing])
        if step is not None and step.is_constant and step.constant * load.dtype.bytes >= DISTANT_BYTES:
            return RowStream(nest, load, schedule.lanes, crossing)
    if not nest.factors:
        return None
    origin = dict.fromkeys(nest.loops, ZERO)

    def distance(axis: int, iterations: int) -> Expr:
        return offset.substitute(origin | {nest.loops[axis]: expr(iterations)}) - offset.substitute(origin)

    depth = product(nest.extents[axis] for axis in nest.axes_of(load) if axis >= rank)
    slab, span, jump = distance(own[-1], rows), ranges[own[-1]], 0
    if not (slab.is_constant and depth.is_constant and 1 <= slab.constant / (rows * depth.constant) <= SLACK):
        return None
    inner = [(axis, ranges[axis], schedule.tile[axis]) for axis in schedule.order if axis not in own]
    inner = inner + [(n, ranges[n], 1) for n in range(rank, len(ranges)) if nest.extents[n] != 1]
    steps = product(_trips(span, step) for _, span, step in inner)
    if len(own) > 1 and span.lengths and (onwards := distance(own[-2], 1)).is_constant:
        jump = onwards.constant - slab.constant * ceil_divide(max(span.lengths), rows)
    around = tuple((axis, ranges[axis]) for axis in own)
    outer, is_dot = (own[-1], span, rows), schedule.lanes >= rank
    return Stream(
        nest, load, rows * depth.constant, tuple(inner), steps, outer, around, jump, is_dot, 4 * lanes >= LINE_BYTES
    )
