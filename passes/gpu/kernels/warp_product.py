"""Contractions on any GPU: all threads fill a ring of tiles, and each warp multiplies its part of them.

The factors may be any expressions, so this also takes what the copy engine cannot describe.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product as combinations

from aicomp.dialects import scalar
from aicomp.dialects.scalar import Scalar
from aicomp.dtypes import DType
from aicomp.passes.gpu.contraction import Contraction, as_contractions
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels import tiles
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.fragments import PIECE_COLUMNS, PIECE_ROWS, QUAD, Epilogue, Fragments, joined
from aicomp.passes.gpu.kernels.thread import WARP
from aicomp.passes.gpu.kernels.tile_walk import Corner, TileWalk
from aicomp.passes.gpu.kernels.tiles import INSTRUCTION_BYTES, Tile
from aicomp.symbolic import Expr, ceil_divide, expr

EPILOGUE_REGISTERS = 16  # For its early loads. More would leave room for fewer blocks, which hide latency better.


@dataclass(frozen=True)
class WarpSchedule:
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    tensor_cores: bool  # Otherwise it is fused multiply-adds, in full precision.

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    def tiles(self, dtype: DType) -> tuple[Tile, Tile]:
        return Tile(self.rows, self.depth, dtype), Tile(self.columns, self.depth, dtype)

    def emit(self, block: Block, kernel: Kernel) -> None:
        walk = TileWalk(kernel, as_contractions(kernel), self.rows, self.columns)
        block.start(walk.count, self.threads)
        writer = _ProductWriter(block, self, walk.parts[0].dtype)
        block.await_inputs()
        walk.visit(block, block.number, writer.write)


class _ProductWriter:
    def __init__(self, block: Block, schedule: WarpSchedule, dtype: DType) -> None:
        self.block, self.schedule, self.dtype = block, schedule, dtype
        self.left, self.right = schedule.tiles(dtype)
        self.ring = block.allocate(schedule.stages * (self.left.bytes + self.right.bytes))
        across = schedule.columns // schedule.warp_columns
        self.top = block.name(block.id // WARP // across, schedule.rows // schedule.warp_rows) * schedule.warp_rows
        self.first_column = block.name(block.id // WARP % across, across) * schedule.warp_columns
        run = min(schedule.warp_columns // QUAD, self.left.width)
        self.fragments = Fragments(schedule.warp_rows // PIECE_ROWS, PIECE_ROWS, schedule.warp_columns, run)

    def _stage(self, step: Expr) -> tuple[Tile, Tile]:
        start = self.ring + step % self.schedule.stages * (self.left.bytes + self.right.bytes)
        return self.left.placed(start), self.right.placed(start + self.left.bytes)

    def _fill(self, part: Contraction, corner: Corner, step: Expr) -> Sequence[Callable[[], None]]:
        (batch, top, first_column), depth = corner, part.size(part.depth)
        (left, right), start = self._stage(step), step * self.schedule.depth

        def left_at(row: Expr, position: Expr) -> Scalar:
            return part.step.at(part.left, part.index(batch, row=row, depth=position))

        def right_at(column: Expr, position: Expr) -> Scalar:
            return part.step.at(part.right, part.index(batch, column=column, depth=position))

        block, run = self.block, self.fragments.run
        return [
            tiles.fill(block, left, left_at, (top, start), (part.size(part.rows), depth)),
            tiles.fill(block, right, right_at, (first_column, start), (part.size(part.columns), depth), run),
        ]

    def write(self, part: Contraction, corner: Corner) -> None:
        block, stages, fragments = self.block, self.schedule.stages, self.fragments
        steps = ceil_divide(part.size(part.depth), self.schedule.depth)
        fits = (stages - steps).is_nonnegative() and steps.is_constant
        for step in range(int(steps) if fits else stages - 1):
            for finish in self._fill(part, corner, expr(step)):
                finish()
            tiles.commit_copies()
        own = (corner[0], corner[1] + self.top, corner[2] + self.first_column)
        epilogue = Epilogue(
            block, part, own, fragments, range(0, fragments.count, fragments.run), fragments.run, EPILOGUE_REGISTERS
        )
        if fits:
            tiles.await_copies(block, 0)
        multiply = self._on_tensor_cores if self.schedule.tensor_cores else self._by_multiply_adds

        def trip(step: Expr, *totals: Scalar) -> list[Scalar]:
            if fits:
                return multiply(*self._stage(step), list(totals))
            tiles.await_copies(block, stages - 2)
            pending = self._fill(part, corner, step + stages - 1)
            tiles.commit_copies()
            results = multiply(*self._stage(step), list(totals))
            for finish in pending:
                finish()
            return results

        totals = block.loop(steps, trip, [scalar.constant(0, self.dtype.widened)] * fragments.count)
        epilogue.store(joined(block, fragments.in_runs(totals), fragments.run))

    def _on_tensor_cores(self, left: Tile, right: Tile, totals: list[Scalar]) -> list[Scalar]:
        block, columns = self.block, self.fragments.columns
        for depth in range(0, self.schedule.depth, INSTRUCTION_BYTES // self.dtype.bytes):
            rows = range(0, self.schedule.warp_rows, PIECE_ROWS)
            lefts = [tiles.left_fragment(block, left, self.top + row, depth) for row in rows]
            pairs = range(0, columns, 2 * PIECE_COLUMNS)
            rights = [
                half for at in pairs for half in tiles.right_fragments(block, right, self.first_column + at, depth)
            ]
            for number, (first, second) in enumerate(combinations(lefts, rights)):
                piece = slice(4 * number, 4 * number + 4)
                totals[piece] = tiles.multiply_add(block, self.dtype, first, second, totals[piece])
        return totals

    def _by_multiply_adds(self, left: Tile, right: Tile, totals: list[Scalar]) -> list[Scalar]:
        """The threads hold the same elements as with tensor cores, so all else is shared."""
        block, width = self.block, left.width
        top, first_column = self.top + block.id % WARP // QUAD, self.first_column + block.id % QUAD * 2
        bands, pieces = range(0, self.schedule.warp_rows, PIECE_ROWS), range(0, self.fragments.columns, PIECE_COLUMNS)
        places = [
            (band + half, piece + pair) for band, piece, half, pair in combinations(bands, pieces, (0, 8), (0, 1))
        ]

        def trip(chunk: Expr, *carried: Scalar) -> list[Scalar]:
            def read(tile: Tile, row: Expr) -> list[Scalar]:
                return block.split(block.read(block.shared(tile.at(row, chunk * width)), self.dtype, width), width)

            lefts = {row: read(left, top + row) for row in dict.fromkeys(row for row, _ in places)}
            rights = {column: read(right, first_column + column) for column in dict.fromkeys(c for _, c in places)}
            results = list(carried)
            for depth, (number, (row, column)) in combinations(range(width), enumerate(places)):
                results[number] = scalar.fma(lefts[row][depth], rights[column][depth], results[number])
            return results

        return block.loop(self.schedule.depth // width, trip, totals)
