"""The cost of a nest's arithmetic under each register tile.

A tile says how many iterations of each loop one pass through the innermost body covers. Sizes and tiles are
arrays of candidates, so that a whole search is a few NumPy operations.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from aicomp.dialects import scalar
from aicomp.dialects.context import IRError
from aicomp.dialects.linalg import Generic
from aicomp.dialects.nest import Nest, loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import get_attribute
from aicomp.passes.cpu.costs.vectors import NO_LANES, is_broadcast, lane_count, lane_pattern, minor_axis
from aicomp.passes.lower.work import SIMPLE, work
from aicomp.symbolic import CACHE_SIZE, Expr, Variable
from aicomp.target import CpuTarget, DotProduct

LOAD = 0.5  # Cycles: two loads start in each.
GATHER = 2.0  # Cycles for each lane of a load that is not contiguous.
SHUFFLE = 1.1  # Cycles for each register that is loaded, out of line with the cache, to pick lanes from.
LATENCY = 4.0  # Cycles until an accumulator can be added to again.
LANE_SUM = 6.0  # Cycles to combine the lanes of a vector.
TILE_OVERHEAD = 10.0  # Cycles to set a reduction's loops up and drain them.
LOAD_PRESSURE = 0.15  # Loads never hide entirely behind the arithmetic.
PANEL_RATE = 28.0  # Bytes per cycle that the L2 cache keeps up beside the arithmetic.
PANEL_SPILL = 0.08  # The loss for each third of the L2 cache by which a panel is too large.
DEEP = 32  # With more channels, the lines under a window outgrow the L1 cache if each has its own.
SLIDING = 0.3  # What vectors along the pixels then lose.
UNPACKING = 0.6  # Some of the shifts and conversions that make a factor run beside the multiplications.
DOT_FORM = 1.4  # With lanes along the reduction, both factors stream from the L2 cache.
MAX_ROWS = 14  # Each row of an operand is a stream, and may take an address register.
ALIASED_ROWS = 8  # Rows a multiple of 4 KiB apart fall into one set of the L1 cache, which has at least 8 ways.
SCATTERED_ROWS = 8  # Rows at uneven distances take an address register each.
STENCIL_ROWS, STENCIL_WORK = 4, 30  # With more cycles of arithmetic than that, the loads hardly matter.
LIGHT_ACCUMULATORS = 8  # Enough to hide the latency, where there is no reuse to be had from more.

Tile = tuple[int, ...]


def _is_scattered(load: Scalar, rows: Variable) -> bool:
    """Whether a window slides over rows that were several axes."""
    divided = [position for position in load.data.index if position.stride(rows) is None]
    return any(len(position.variables) > 1 or position.terms.get((rows,), 1) > 1 for position in divided)


def slides(nest: Nest, position: Expr) -> bool:
    """Whether it is that of a tap in a window, which moves with both the result and the reduction."""
    return len({axis < nest.type.rank for axis in nest.axes_of(position)}) == 2


def shuffle_cycles(pattern: Sequence[int], registers: float) -> float:
    """For a load whose lanes lie in that pattern. `registers` is how many one vector of its elements fills."""
    return SHUFFLE * math.ceil(registers * (max(pattern) - min(pattern) + 1) / len(pattern))


@dataclass(frozen=True)
class Vectorised:
    """A nest, and the loop that the lanes run along."""

    nest: Nest
    lanes: int
    target: CpuTarget
    unroll: Tile = ()  # What its tile must be, in the loops without lanes.
    reads_blocks: bool = False  # Whether a vector that starts elsewhere than at a multiple of the lanes is a gather.
    reach: Expr | None = None  # See reach.py.

    @classmethod
    def of(cls, generic: Generic, target: CpuTarget) -> "Vectorised":
        lanes, unroll = (
            get_attribute(generic.operation, "lanes", NO_LANES),
            get_attribute(generic.operation, "unroll", ()),
        )
        if not NO_LANES <= lanes < len(generic.nest.extents) or len(unroll) not in (0, generic.nest.type.rank):
            raise IRError(generic.operation, "has an `aicomp.lanes` or `aicomp.unroll` that does not fit its loops")
        reads_blocks = get_attribute(generic.operation, "reads_blocks", False)
        return cls(generic.nest, lanes, target, unroll, reads_blocks, generic.reach)

    @property
    def reduces_lanes(self) -> bool:
        return self.lanes >= self.nest.type.rank

    @property
    def alignment(self) -> Tile:
        """What its tiles must start at a multiple of."""
        sizes = self.unroll if self.picks_points else (1,) * self.nest.type.rank
        along_lanes = lane_count(self.target) if self.reads_blocks else 1
        return tuple(along_lanes if axis == self.lanes else size for axis, size in enumerate(sizes))

    @property
    def picks_points(self) -> bool:
        """Whether the body holds the arithmetic of each point of the tile, and picks one."""
        return not self.nest.is_view and max(self.unroll, default=1) > 1

    @cached_property
    def width(self) -> int:
        """Registers per vector."""
        return max(1, max(root.dtype.bytes for root in self.nest.roots) // 4)

    def cycles(self, sizes: Sequence[Any], tiles: np.ndarray) -> np.ndarray:
        """`sizes` has a number or a column of candidates for each loop, and `tiles` a row for each tile."""
        nest, lanes, rank = self.nest, lane_count(self.target), self.nest.type.rank
        counts, shares = [], {}
        for axis, size in enumerate(sizes):
            units, tile = (
                (np.ceil(size / lanes), tiles[:, axis] // lanes) if axis == self.lanes else (size, tiles[:, axis])
            )
            counts.append(np.ceil(units / tile) if tile.max() > 1 else units)
            if tile.max() > 1:
                # A short last tile is a little worse than the average says, and is more code.
                shares[axis] = units / counts[-1] * np.where((units % tile > 0) & (units > tile), 1.004, 1)

        def points(axes: Iterable[int]) -> Any:
            return math.prod(shares[axis] for axis in axes if axis in shares)

        def loading(load: Scalar) -> Any:
            return self._load_cycles(load) * points(nest.axes_of(load))

        finish = work(nest.body) * self.width + 2 * LOAD + LANE_SUM * self.reduces_lanes
        per_tile = np.zeros(len(tiles)) + finish * points(range(rank)) + sum(map(loading, loads_in(nest.body)))
        if self.picks_points:
            moving = LOAD * points(range(rank)) + sum(map(self._load_cycles, nest.loads))
            per_tile = np.zeros(len(tiles)) + 0.7 * finish + 2 * moving
        if nest.reduction:
            loads = sum(loading(load) / self._steps_sharing(load) for load in nest.term_loads)
            arithmetic = self.width * sum(cycles * points(axes) for axes, cycles in self._term_cycles.items())
            step = np.maximum(np.maximum(arithmetic, loads), LATENCY) + LOAD_PRESSURE * loads + 0.25
            if nest.factors and 0 <= self.lanes < rank:
                # A panel of vectors streams from the L2 cache, which must hold it and the next one.
                vectors = points([self.lanes]) * self._streamed_registers
                panel = vectors * self.target.vector_bytes * math.prod(counts[rank:])
                step = np.maximum(step, vectors * self.target.vector_bytes / PANEL_RATE)
                step = step * (1 + SLIDING * self._slides * np.clip(sizes[-1] / DEEP - 1, 0, 1))
                is_reused = math.prod(counts[:rank]) > counts[self.lanes]
                step = step * (1 + is_reused * PANEL_SPILL * np.clip(3 * panel / self.target.l2_bytes - 1, 0, 3))
            elif nest.factors:
                step = step * DOT_FORM
            per_tile = per_tile + TILE_OVERHEAD + step * math.prod(counts[rank:])
        return np.asarray(per_tile * math.prod(counts[:rank]))

    @cached_property
    def _term_cycles(self) -> dict[frozenset[int], float]:
        """The arithmetic of one step, by the loops that it depends on: a tile unpacks each factor only once."""
        nest, every = self.nest, frozenset(range(len(self.nest.extents)))
        assert nest.reduction
        cycles: dict[frozenset[int], float] = defaultdict(float)
        cycles[every] = SIMPLE + work(nest.reduction.term) * (not nest.factors)
        for factor in nest.factors:
            for node in filter(loads_in, scalar.walk(factor)):
                own = SIMPLE if node.op == "arith.extf" else work(node) - work(*node.args)
                cycles[nest.axes_of(node)] += UNPACKING * own / self._steps_sharing(node)
        return cycles

    @property
    def _multiplies_in_place(self) -> bool:
        """Or else each product needs a register before it is added."""
        term = self.nest.roots[0]
        return not self.nest.factors or (term.op != "arith.muli" and term.data != DotProduct.INT16.value)

    @cached_property
    def _streamed_registers(self) -> float:
        """What one vector of a contraction's step reads."""
        loads = [load for load in self.nest.term_loads if not self.broadcasts(load)]
        return min(self.width, sum(load.dtype.bytes / 4 / self._steps_sharing(load) for load in loads))

    @cached_property
    def _slides(self) -> bool:
        """Whether a contraction's vectors run along the pixels under a window."""
        nest, loop = self.nest, self.nest.loops[self.lanes]
        return any(slides(nest, at) for load in nest.term_loads for at in load.data.index if loop in at.variables)

    def _steps_sharing(self, node: Scalar) -> int:
        """How many steps in a row use one value of a node in a contraction."""
        inner = self.nest.extents[max(self.nest.type.rank - 1, *self.nest.axes_of(node), -1) + 1 :]
        is_shared = self.nest.factors and not self.reduces_lanes
        return math.prod(extent.constant for extent in inner if extent.is_constant and is_shared)

    def broadcasts(self, load: Scalar) -> bool:
        """Whether all the lanes of a vector read one element."""
        if self.lanes not in self.nest.axes_of(load):
            return True
        return not load.args and is_broadcast(load.data.index, self.nest.loops[self.lanes], lane_count(self.target))

    def _load_cycles(self, load: Scalar) -> float:
        if self.broadcasts(load):
            return LOAD
        nest, loop, lanes = self.nest, self.nest.loops[self.lanes], lane_count(self.target)
        axis = minor_axis(load.data.index, nest.operands[load.data.operand].shape, loop, lanes)
        if axis is None or any(self.lanes in nest.axes_of(arg) for arg in load.args):
            return GATHER * lanes
        if load.data.index[axis].terms.get((loop,)) != 1:
            # The rows of a tile share what an unrolled window loads.
            last = nest.loops[-1] if load in nest.term_loads else None
            is_window = any(last in at.variables and len(nest.axes_of(at)) > 1 for at in load.data.index[axis + 1 :])
            pattern = lane_pattern(load.data.index[axis], loop, lanes) or ()
            return shuffle_cycles(pattern, load.dtype.bytes / 4) / (1 + is_window)
        # A sliding window is out of line with the cache, so each load touches two lines.
        slides = sum(load.data.index[axis].terms.get((loop,)) == 1 for loop in self.nest.loops) > 1
        return LOAD * self.width * (1 + slides)

    def candidates(self, sizes: Tile) -> Iterator[dict[int, int]]:
        """Tiles that fit the registers, as {loop: rows or vectors}."""
        nest, rank = self.nest, self.nest.type.rank
        if self.lanes == NO_LANES or not nest.reduction or self.unroll:
            yield (dict(enumerate(self.unroll)) or self._stencil_rows()) | {self.lanes: 1}
            return
        parallel = [axis for axis in range(rank) if nest.extents[axis] != 1 and axis != self.lanes]
        # Rows reuse what is loaded for one of the factors.
        reusing = [[axis for axis in parallel if axis not in nest.axes_of(factor)] for factor in nest.factors]
        if self.reduces_lanes:
            rows = sorted({axes[-1] for axes in reusing if axes})
        else:
            vectors = [
                axes
                for axes, factor in zip(reusing, nest.factors, strict=True)
                if not all(map(self.broadcasts, loads_in(factor)))
            ]
            reusing = vectors if len(vectors) == 1 else []
            rows = (reusing[0] if any(reusing) else parallel)[-2:]
            rows = (
                rows if rows and sizes[rows[-1]] <= MAX_ROWS // 2 and nest.extents[rows[-1]].is_constant else rows[-1:]
            )
        registers = self.target.registers // self.width
        limit = registers if any(reusing) else LIGHT_ACCUMULATORS
        most = math.ceil(sizes[self.lanes] / lane_count(self.target))
        if not nest.extents[self.lanes].is_constant:
            most = 2  # Each possible number of vectors in the last tile is a copy of the code.
        for count, *heights in itertools.product(
            [count for count in (1, 2, 3, 4, 6, 8) if count <= most], *[self._heights(axis) for axis in rows]
        ):
            held = (heights[-1] if len(rows) == 2 else 1) if self.reduces_lanes else count * (math.prod(heights) > 1)
            held += (count + 1) * any(self._steps_sharing(load) > 1 for load in nest.term_loads)  # Words, and a mask.
            held += not self._multiplies_in_place
            accumulators = count * math.prod(heights)
            if (
                accumulators <= limit
                and accumulators + held + 1 <= registers
                and (self.reduces_lanes or math.prod(heights) <= MAX_ROWS)
            ):
                yield {self.lanes: count, **dict(zip(rows, heights, strict=True))}

    def _stencil_rows(self) -> dict[int, int]:
        """Where a map reads a tensor at several rows, neighbouring rows of its result share most of those loads."""
        shifts: dict[int, set[Expr]] = defaultdict(set)
        for load in self.nest.loads:
            for position in load.data.index:
                if (
                    len(axes := list(self.nest.axes_of(position))) == 1
                    and position.stride(self.nest.loops[axes[0]]) == 1
                ):
                    shifts[axes[0]].add(position)
        rows = [axis for axis, found in shifts.items() if len(found) > 2 and axis != self.lanes]
        return {max(rows): STENCIL_ROWS} if rows and work(self.nest.body) < STENCIL_WORK else {}

    def _heights(self, axis: int) -> range:
        nest = self.nest
        is_matvec = self.reduces_lanes and nest.factors and sum(size != 1 for size in nest.type.shape) == 1
        # Memory is quickest read in order. A second row pays only where a load is less than a cache line.
        load_bytes = lane_count(self.target) * min((load.dtype.bytes for load in nest.term_loads), default=0)
        most = MAX_ROWS if not is_matvec else 1 if load_bytes >= 64 else 2
        for load in nest.term_loads:
            source = nest.operands[load.data.operand]
            if axis in nest.axes_of(load) and source.rank == 2 and source.shape[1] * source.dtype.bytes % 4096 == 0:
                most = min(most, ALIASED_ROWS)
            if nest.factors and _is_scattered(load, nest.loops[axis]):
                most = min(most, SCATTERED_ROWS)
        return range(1, 1 + min(most, int(nest.extents[axis]) if nest.extents[axis].is_constant else ALIASED_ROWS))


@lru_cache(CACHE_SIZE)
def best_tiles(vectorised: Vectorised, sizes: Tile) -> tuple[np.ndarray, float]:
    """The few tiles that are worth trying on any part of the nest, and the least cycles for the whole of it."""
    lanes, axes = vectorised.lanes, range(len(sizes))
    rows = [[tile.get(axis, 1) for axis in axes] for tile in vectorised.candidates(sizes)]
    tiles = np.array(rows, dtype=np.int64).reshape(len(rows), len(sizes))
    if lanes == NO_LANES:
        return tiles, float(vectorised.cycles(sizes, tiles).min())
    tiles[:, lanes] *= lane_count(vectorised.target)
    cycles = vectorised.cycles(sizes, tiles)
    ranked = np.argsort(cycles, kind="stable")
    kept = [n for width in np.unique(tiles[:, lanes]) for n in ranked[tiles[ranked, lanes] == width][:3]]
    return tiles[kept], float(cycles.min())
