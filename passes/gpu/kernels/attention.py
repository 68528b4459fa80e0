"""Attention in one pass over the keys, with a running softmax, on tensor cores. Each warp has 16 queries."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm

from aicomp.dialects import elementwise, graph, scalar
from aicomp.dialects.scalar import Scalar, holds, select
from aicomp.dialects.types import Tensor, element_type, type_of
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels import tiles
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.fragments import PIECE_COLUMNS, PIECE_ROWS, QUAD
from aicomp.passes.gpu.kernels.maps import with_total
from aicomp.passes.gpu.kernels.thread import WARP, inside, lane
from aicomp.passes.gpu.kernels.tiles import Tile
from aicomp.passes.gpu.quick_math import power_of_two
from aicomp.symbolic import ZERO, Expr, Shape, ceil_divide, round_up, unflatten

DEPTH = 16  # Of one matrix instruction.
MAX_FEATURES = 256  # A thread holds half this many accumulators.
_ZERO, _HIDDEN = scalar.constant(0, DType.float32), scalar.constant(-math.inf, DType.float32)


def has_kernel(op: graph.Op) -> bool:
    query, _, value, _ = map(type_of, op.operands)
    is_narrow = all(size.is_constant and size.constant <= MAX_FEATURES for size in (query.shape[3], value.shape[3]))
    return query.dtype.bits == 16 and is_narrow


@dataclass(frozen=True)
class AttentionSchedule:
    warps: int
    keys: int  # In each step.
    stages: int  # 1 if one step takes all the keys, and otherwise 2.

    def emit(self, block: Block, kernel: Kernel) -> None:
        _AttentionWriter(block, kernel, self).write()


class _AttentionWriter:
    def __init__(self, block: Block, kernel: Kernel, schedule: AttentionSchedule) -> None:
        assert kernel.special
        self.block, self.kernel, self.schedule, self.special = block, kernel, schedule, kernel.special
        self.op = kernel.special.op
        self.types: list[Tensor] = [type_of(operand) for operand in self.op.operands]
        query, key, value, _ = self.types
        (batches, heads, self.queries, _), self.keys, self.dtype = query.shape, key.shape[2], query.dtype
        self.height = schedule.warps * PIECE_ROWS
        grid = (batches, heads, ceil_divide(self.queries, self.height))
        block.start(grid[0] * grid[1] * grid[2], schedule.warps * WARP)
        self.batch, self.head, band = map(block.name, unflatten(block.number, grid), grid)
        self.top = (grid[2] - 1 - band) * self.height  # Under a causal mask the last queries have most to do.
        self.shared_head = block.name(self.head // (heads // key.shape[1]), key.shape[1])
        self.warp_top = block.name(block.id // WARP, schedule.warps) * PIECE_ROWS
        down = block.name(block.id % WARP // QUAD, PIECE_ROWS // 2)
        self.rows = [self.top + self.warp_top + down + half for half in (0, PIECE_ROWS // 2)]
        self.pair = block.name(block.id % QUAD, QUAD) * 2

        lengths = (self.height, schedule.keys, schedule.keys)
        self.tiles = []
        for length, type, count in zip(
            lengths, (query, key, value), (1, schedule.stages, schedule.stages), strict=True
        ):
            tile = Tile(length, round_up(int(type.shape[3]), DEPTH), self.dtype)
            self.tiles.append(tile.placed(block.allocate(tile.bytes * count)))

    def _element(self, operand: int, index: Shape) -> Scalar:
        return self.kernel.element(self.special.operands[operand], self.types[operand], index)

    def _tile(self, operand: int, step: Expr) -> Tile:
        tile = self.tiles[operand]
        return tile.placed(tile.start + step % self.schedule.stages * tile.bytes)

    def _fill(self, step: Expr, *operands: int) -> None:
        pending = []
        for operand in operands:
            head, first = (self.shared_head, step * self.schedule.keys) if operand else (self.head, self.top)

            def source(row: Expr, column: Expr, operand: int = operand, head: Expr = head) -> Scalar:
                return self._element(operand, (self.batch, head, row, column))

            limits = self.types[operand].shape[2], self.types[operand].shape[3]
            pending.append(tiles.fill(self.block, self._tile(operand, step), source, (first, ZERO), limits))
        for finish in pending:
            finish()
        tiles.commit_copies()

    def write(self) -> None:
        block, schedule = self.block, self.schedule
        block.await_inputs()
        self._fill(ZERO, 0, 1, 2)
        steps = most = ceil_divide(self.keys, schedule.keys)
        if self.op["causal"] and most != 1:
            steps = block.clamp((self.top + self.height - 1) // schedule.keys, most) + 1

        def trip(step: Expr, *state: Scalar) -> list[Scalar]:
            masks = self._masks(step)
            tiles.await_copies(block, 0)
            if schedule.stages > 1:
                with block.when(inside((step + 1, steps))):
                    self._fill(step + 1, 1, 2)
            return self._attend(step, self._scores(step, masks), state[:2], state[2:4], list(state[4:]))

        start = [_HIDDEN, _HIDDEN, _ZERO, _ZERO, *[_ZERO] * (self.tiles[2].columns // 2)]
        state = block.loop(steps, trip, start, most)
        self._store([block.combine("add", total, QUAD) for total in state[2:4]], state[4:])

    def _pairs(self, columns: int) -> list[tuple[Expr, Expr]]:
        """The row and the first column of each pair of accumulators."""
        return [(row, self.pair + piece) for piece in range(0, columns, PIECE_COLUMNS) for row in self.rows]

    def _masks(self, step: Expr) -> list[Scalar]:
        masks = []
        for row, column in self._pairs(self.schedule.keys):
            key = step * self.schedule.keys + column + lane(2)
            index = graph.broadcast_index(self.types[3].shape, (self.batch, self.head, row, key))
            mask = self._element(3, index)
            exists = inside((row, self.queries), (key, self.keys))
            masks += [mask] * 2 if mask.op == "constant" else self.block.split(mask, 2, exists)
        return masks

    def _scores(self, step: Expr, masks: list[Scalar]) -> list[Scalar]:
        block, keys = self.block, self._tile(1, step)
        products = [_ZERO] * (keys.rows // 2)
        for depth in range(0, keys.columns, DEPTH):
            query = tiles.left_fragment(block, self.tiles[0], self.warp_top, depth)
            pieces = [
                half for key in range(0, keys.rows, DEPTH) for half in tiles.right_fragments(block, keys, key, depth)
            ]
            self._multiply_add(query, pieces, products)
        scores = []
        places = [(row, step * keys.rows + column + one) for row, column in self._pairs(keys.rows) for one in (0, 1)]
        for (row, key), product, mask in zip(places, products, masks, strict=True):
            is_seen = inside((key, self.keys)) & (holds(row - key) if self.op["causal"] else scalar.TRUE)
            scores.append(select(is_seen, scalar.fma(product, self.op["scale"], mask), _HIDDEN))
        return scores

    def _multiply_add(self, left: list[ir.Value], pieces: list[list[ir.Value]], totals: list[Scalar]) -> None:
        for number, right in enumerate(pieces):
            piece = slice(4 * number, 4 * number + 4)
            totals[piece] = tiles.multiply_add(self.block, self.dtype, left, right, totals[piece])

    def _attend(
        self,
        step: Expr,
        scores: list[Scalar],
        peaks: tuple[Scalar, ...],
        sums: tuple[Scalar, ...],
        results: list[Scalar],
    ) -> list[Scalar]:
        """Accumulator `n` belongs to row `n // 2 % 2`. Each thread sums its own weights until the end."""
        block, weights, new_peaks, new_sums = self.block, list(scores), [], []
        for half in range(2):
            own = [number for number in range(len(scores)) if number // 2 % 2 == half]
            peak = block.combine("max", elementwise.combine("max", peaks[half], *[scores[n] for n in own]), QUAD)
            shift = select(peak.equals(_HIDDEN), _ZERO, peak)
            decay = power_of_two((peaks[half] - shift) * math.log2(math.e))
            for number in own:
                weights[number] = power_of_two((scores[number] - shift) * math.log2(math.e))
            total = elementwise.combine("add", *[weights[number] for number in own])
            new_peaks.append(peak)
            new_sums.append(scalar.fma(sums[half], decay, total) if self.schedule.stages > 1 else total)
            for number in range(len(results) if self.schedule.stages > 1 else 0):
                if number // 2 % 2 == half:
                    results[number] *= decay
        values = self._tile(2, step)
        for key in range(0, values.rows, DEPTH):
            pairs = [
                block.join(weights[start : start + 2]).to(self.dtype) for start in range(key // 2, key // 2 + 8, 2)
            ]
            left = [llvm.bitcast(element_type(DType.int32), block.value(pair)) for pair in pairs]
            features = range(0, values.columns, DEPTH)
            pieces = [half for feature in features for half in tiles.transposed_fragments(block, values, key, feature)]
            self._multiply_add(left, pieces, results)
        return [*new_peaks, *new_sums, *results]

    def _store(self, sums: list[Scalar], results: list[Scalar]) -> None:
        block, result = self.block, self.special.result
        scales = [select(total.equals(0), _ZERO, 1 / total) for total in sums]
        epilogue = None if result in self.kernel.buffers else self.kernel.steps[-1]
        for number, (row, column) in enumerate(self._pairs(self.tiles[2].columns)):
            index = (self.batch, self.head, row, column + lane(2))
            element = total = block.join(results[2 * number : 2 * number + 2]) * scales[number % 2]
            if epilogue:
                own = {scalar.load(result, DType.float32, epilogue.nest.type.index): scalar.total(DType.float32)}
                element = with_total(epilogue.at(scalar.transform(epilogue.nest.body, own.get), index), total)
            mask = inside((row, self.queries), (index[3], self.op.type.shape[3]))
            block.store(epilogue.result if epilogue else result, index, element, mask)
