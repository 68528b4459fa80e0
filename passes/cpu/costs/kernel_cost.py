"""The cost model of a whole kernel, and the search for its tiles.

Fusion asks what a group of nests would cost together, and the answer is the best schedule that the tiler could
then follow: the size of a task, and each stage's register tile at that size. Recomputed halos, idle threads,
part-filled vectors and intermediates that outgrow the cache all show up in it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from aicomp.passes.cpu.costs import spans
from aicomp.passes.cpu.costs.reach import last_iterations
from aicomp.passes.cpu.costs.register_tiles import Tile, best_tiles
from aicomp.passes.cpu.costs.spans import Span, Stage
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.symbolic import CACHE_SIZE, ZERO, Expr, Variable, ceil_divide, round_up

ACTIVATION, WEIGHT = -1, -2  # The sources of an operand that is not a stage.
WHOLE = 0  # In a task's tile, an axis that is not cut.

# Bytes per cycle and core.
L2_RATE, L3_RATE, MEMORY_RATE = 96.0, 14.0, 8.0
SHARING_RATE = 4.0  # Between cores, which may be on different dies.
L3_BYTES = 6 << 20  # A tensor beyond this is taken to come from memory.
HUGE_BYTES = 32 << 20  # An intermediate beyond this costs room as well as time.
USABLE_L2 = 0.6  # The share of the cache that can be held while the rest streams through.
# Cycles.
LAUNCH, BARRIER, TASK, STAGE = 100.0, 2500.0, 40.0, 20.0
GROWTH = 8  # Of symbolic sizes: enough to show work that each task repeats, such as projecting all the keys.
MAX_CANDIDATES = 1500
CUTS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16, 24, 28, 32, 48, 64, 96, 128, 256, 512, 2048)


@dataclass(frozen=True)
class Schedule:
    cycles: float
    task: Tile
    tiles: tuple[tuple[Tile, ...], ...]  # For each stage, the best first.
    footprints: tuple[tuple[float, ...], ...]  # The bytes of each stage's operands that one task reads.


@lru_cache(CACHE_SIZE)
def best_schedules(stages: tuple[Stage, ...], hints: tuple[int, ...], count: int) -> tuple[Schedule, ...]:
    tasks = _task_candidates(stages, hints)
    estimate = _Estimate(stages, tasks, hints)
    cycles = estimate.cycles
    if not all(extent.is_constant for stage in stages for extent in stage.vectorised.nest.extents):
        # Symbolic code must stay good when the sizes grow.
        larger = _Estimate(stages, tasks, tuple(max(GROWTH * hint, 64) for hint in hints))
        cycles = cycles + 0.5 * larger.cycles * estimate.arithmetic / larger.arithmetic

    def schedule(row: int) -> Schedule:
        def pick(candidates: Any) -> Any:
            return candidates[row if len(candidates) > 1 else 0] if np.ndim(candidates) == 2 else candidates

        ranked = [tiles[np.argsort(pick(costs), kind="stable")].tolist() for tiles, costs in estimate.tiles]
        return Schedule(
            float(cycles[row, 0]),
            tuple(tasks[row].tolist()),
            tuple(tuple(map(tuple, tiles)) for tiles in ranked),
            tuple(tuple(np.asarray(pick(size)).item() for size in sizes) for sizes in estimate.footprints),
        )

    return tuple(map(schedule, np.argsort(cycles[:, 0], kind="stable")[:count]))


def _task_candidates(stages: tuple[Stage, ...], hints: tuple[int, ...]) -> np.ndarray:
    root = stages[-1].vectorised
    lanes, threads = lane_count(root.target), root.target.threads
    touched = sum(
        t.size.evaluate(hints) * t.dtype.bytes
        for s in stages
        for t in (s.vectorised.nest.type, *s.vectorised.nest.operands)
    )
    most = max(4 * threads, touched // (48 << 10))
    tasks, counts = np.zeros((1, 0), dtype=np.int64), np.ones(1)
    for axis, extent in enumerate(root.nest.type.shape):
        size = extent.evaluate(hints)
        unit = lanes if axis == root.lanes else root.unroll[axis] if root.unroll else 1
        if extent.is_constant:
            units = {unit, math.lcm(unit, lanes), math.lcm(unit, 2 * lanes)}
            options = {round_up(ceil_divide(size, n), u) for n in (*CUTS, threads, 2 * threads, size) for u in units}
            options = {option for option in options if option < size}
        else:
            options = {unit << shift for shift in range(13) if unit << shift <= max(4 * size, 256)}
        # A symbolic axis is left whole only if that is better, since it may grow without limit.
        sizes = np.array([WHOLE, *sorted(options, reverse=True)] if extent.is_constant else [*sorted(options), WHOLE])
        counts = np.outer(counts, np.ceil(size / np.where(sizes == WHOLE, size, sizes))).ravel()
        tasks = np.column_stack([np.repeat(tasks, len(sizes), axis=0), np.tile(sizes, len(tasks))])
        # Those that cut the fewest axes are the likeliest to win.
        kept = np.flatnonzero(counts <= most)
        kept = np.sort(kept[np.argsort((tasks[kept] > 1).sum(axis=1), kind="stable")[:MAX_CANDIDATES]])
        tasks, counts = tasks[kept], counts[kept]
    return tasks


class _Estimate:
    """Cycles until the last thread is done, as a column with a row for each candidate."""

    def __init__(self, stages: tuple[Stage, ...], candidates: np.ndarray, hints: tuple[int, ...]) -> None:
        self.hints, self.target = hints, stages[-1].vectorised.target
        self.tiles: list[tuple[np.ndarray, np.ndarray]] = []
        self.footprints: list[list[Any]] = []
        self.arithmetic = 0.0
        shapes = [stage.vectorised.nest.type.shape for stage in stages]
        sizes = spans.task_sizes(stages, list(candidates.T[:, :, None]), lambda size: size.evaluate(hints))
        cuts = [
            spans.clip(Span(Variable("t", axis).expr, np.where(size == WHOLE, math.inf, size), size), extent)
            for axis, (size, extent) in enumerate(zip(sizes, shapes[-1], strict=True))
        ]
        needed = spans.stage_spans(stages, cuts)
        needed = [
            [spans.clip(*axis, self.measure) for axis in zip(*stage, strict=True)]
            for stage in zip(needed, shapes, strict=True)
        ]
        tasks = math.prod(np.ceil(self.measure(n) / span.size) for span, n in zip(needed[-1], shapes[-1], strict=True))
        self.tasks, self.rounds = tasks, np.ceil(tasks / self.target.threads)
        written = [
            math.prod(span.size for span in part) * stage.vectorised.nest.type.dtype.bytes
            for stage, part in zip(stages, needed, strict=True)
        ]
        per_task = TASK + sum(
            share * self._stage(stage, part, written, size if number < len(stages) - 1 else None)
            for number, (stage, part, size, share) in enumerate(
                zip(stages, needed, written, self._shares(stages, needed), strict=True)
            )
        )
        result = stages[-1].vectorised
        per_task += self._moving(written[-1], result.nest.type.size * result.nest.type.dtype.bytes, needed[-1])
        first_touch = sum(written[:-1]) / (2 * L3_RATE)  # Other kernels have pushed the scratch memory out.
        crowding = np.maximum(sum(written[:-1]) / HUGE_BYTES, np.ones((len(candidates), 1)))
        self.cycles = crowding * (LAUNCH + first_touch + self.rounds * per_task + BARRIER * (tasks > 1))

    def measure(self, size: Expr) -> float:
        return float(size.evaluate(self.hints))

    def _shares(self, stages: tuple[Stage, ...], needed: list[list[Span]]) -> list[Any]:
        """The part of each stage that the average task runs, where loops stop at the diagonal."""
        rows = [0.0]

        def last_row(number: int, axis: int) -> Expr:
            rows.append(needed[number][axis].size / self.measure(stages[number].vectorised.nest.extents[axis]))
            return ZERO

        return [(1 + rows[-1]) / 2 if lasts else 1 for lasts in last_iterations(stages, last_row)]

    def _moving(self, size: Any, tensor_bytes: Expr, part: list[Span]) -> Any:
        """Cycles to bring part of a tensor from beyond the L2 cache. Short runs waste lines and prefetches."""
        rate = MEMORY_RATE if self.measure(tensor_bytes) > L3_BYTES else L3_RATE
        return size / rate * (1 + np.where(part[-1].step, 16 / part[-1].size, 0) if part else 1)

    def _stage(self, stage: Stage, part: list[Span], written: list[Any], scratch: Any) -> Any:
        nest, cache = stage.vectorised.nest, USABLE_L2 * self.target.l2_bytes
        loops = spans.loop_spans(nest, part, self.measure)
        tiles, least = best_tiles(stage.vectorised, tuple(extent.evaluate(self.hints) for extent in nest.extents))
        by_tile = np.atleast_2d(stage.vectorised.cycles([span.size for span in loops], tiles))
        self.tiles.append((tiles, by_tile))
        self.arithmetic += least
        arithmetic = by_tile.min(axis=1)[:, None]

        if nest.is_view:  # A transposing copy brings in whole cache lines, however few of their elements it wants.
            for axis, unit in enumerate(stage.vectorised.unroll):
                least = min(unit, self.measure(nest.extents[axis]))
                loops[axis] = loops[axis]._replace(size=np.maximum(loops[axis].size, least))
        footprints, local = [], 0 if scratch is None else scratch
        traffic = streamed = shared = 0
        for operand, (tensor, source) in enumerate(zip(nest.operands, stage.sources, strict=True)):
            if source >= 0:
                footprints.append(written[source])
                local = local + written[source]
                continue
            read = spans.operand_spans(nest, operand, loops, self.measure)
            size = math.prod(span.size for span in read) * tensor.dtype.bytes
            footprints.append(size := np.minimum(size, math.prod(span.size for span in loops) * tensor.dtype.bytes))
            if (total := self.measure(tensor.size) * tensor.dtype.bytes) < cache / 3:
                size = np.minimum(size, total / self.rounds)  # It stays in the cache from task to task.
            if source == WEIGHT:
                # Only a thread's first reading of a weight is from memory.
                first = np.minimum(size, total / self.rounds)
                streamed = streamed + first + (size - first) * MEMORY_RATE / L3_RATE
            else:
                traffic = traffic + self._moving(size, tensor.size * tensor.dtype.bytes, read)
                # Past its own share, a thread reads what other cores have just written.
                shared = shared + np.maximum(np.minimum(size, total / self.rounds) - total / self.tasks, 0)
        self.footprints.append(footprints)
        traffic = traffic + local / L2_RATE + local * np.clip(local / cache - 1, 0, 3) / L3_RATE
        if nest.factors:
            # The smaller factor is read again for each tile of the larger.
            resident = np.minimum(*[footprints[nest.operand_of(factor)] for factor in nest.factors])
            traffic = traffic / 2  # Much of it hides behind the arithmetic.
            arithmetic = arithmetic * (1 + 0.2 * np.clip(resident / cache - 1, 0, 1))
        traffic = traffic + shared / SHARING_RATE
        return STAGE + np.maximum(arithmetic, streamed / MEMORY_RATE) + streamed / (2.5 * L3_RATE) + traffic
