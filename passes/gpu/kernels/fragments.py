"""Where the elements of a product lie in a warp's registers, and the epilogue that takes them from there.

Of each 16 x 8 piece of a product, thread `4 * g + q` of the warp holds columns `2 * q` and `2 * q + 1` of rows `g`
and `g + 8`. Two elements make a poor store. So the right factor's rows are shuffled on their way into shared memory,
such that the pairs which a thread holds of neighbouring pieces form a run of up to eight columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from aicomp.dialects.scalar import Scalar
from aicomp.passes.gpu.contraction import Contraction
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.maps import with_total
from aicomp.passes.gpu.kernels.thread import WARP, inside, lane
from aicomp.symbolic import Expr, Size, expr

PIECE_ROWS, PIECE_COLUMNS, QUAD = 16, 8, 4
RUNS_AHEAD = 4  # The epilogue's loads are started this many runs before their stores, to hide their latency.


def shuffled(column: Expr, run: int) -> Expr:
    """The row of the right factor's tile that a column must be in."""
    return column - column % (QUAD * run) + column % run // 2 * PIECE_COLUMNS + column // run % QUAD * 2 + column % 2


@dataclass(frozen=True)
class Fragments:
    """The accumulators of a thread, for `bands` bands of 16 rows that lie `band_pitch` rows apart."""

    bands: int
    band_pitch: int
    columns: int
    run: int

    @property
    def count(self) -> int:
        return self.bands * self.columns // 2

    def in_runs(self, registers: Sequence[Scalar]) -> list[Scalar]:
        """From the order of the matrix instructions to that of `place`."""
        return [
            registers[start + 4 * piece + 2 * half + element]
            for start in range(0, self.count, 2 * self.run)
            for half in range(2)
            for piece in range(self.run // 2)
            for element in range(2)
        ]

    def place(self, thread: Expr, number: Size) -> tuple[Expr, Expr]:
        """The row and column of an accumulator, in the warp's tile."""
        band, rest = expr(number) // (self.columns // 2), expr(number) % (self.columns // 2)
        row = band * self.band_pitch + rest // self.run % 2 * (PIECE_ROWS // 2) + thread % WARP // QUAD
        return row, (rest // (2 * self.run) * QUAD + thread % QUAD) * self.run + rest % self.run


class Epilogue:
    """Finishes the runs of `width` accumulators that begin at the given numbers. Making one starts its first loads."""

    def __init__(
        self,
        block: Block,
        part: Contraction,
        corner: tuple[Expr, Expr, Expr],
        fragments: Fragments,
        numbers: Sequence[Size],
        width: int,
    ) -> None:
        self.block, self.step, self.points = block, part.step, []
        batch, top, left = corner
        height, length = part.size(part.rows), part.size(part.columns)
        for number in numbers:
            down, right = fragments.place(block.id, number)
            row, column = top + down, left + right + lane(width)
            index = part.index(batch, row, column)[: part.step.nest.type.rank]
            self.points.append(
                (index, part.step.at(part.step.nest.body, index), inside((row, height), (column, length)))
            )
        for _, body, mask in self.points[:RUNS_AHEAD]:
            block.fetch(body, mask)

    def store(self, totals: Sequence[Scalar]) -> None:
        for number, ((index, body, mask), total) in enumerate(zip(self.points, totals, strict=True)):
            for _, later, its_mask in self.points[number + RUNS_AHEAD :][:1]:
                self.block.fetch(later, its_mask)
            self.block.store(self.step.result, index, with_total(body, total), mask)


def joined(block: Block, registers: Sequence[Scalar], width: int) -> list[Scalar]:
    return [block.join(registers[start : start + width]) for start in range(0, len(registers), width)]
