"""Where the elements of a product lie in a warp's registers, and the epilogue that takes them from there.

Of each 16 x 8 piece of a product, thread `4 * g + q` of the warp holds columns `2 * q` and `2 * q + 1` of rows `g`
and `g + 8`. Two elements make a poor store. So the right factor's rows are shuffled on their way into shared memory,
such that the pairs which a thread holds of neighbouring pieces form a run of up to eight columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aicomp.dialects.nest import loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.passes.gpu.contraction import Contraction
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.maps import with_total
from aicomp.passes.gpu.kernels.thread import WARP, inside, lane, pin, width_of
from aicomp.symbolic import Expr, Shape, Size, ceil_divide, expr, unflatten

PIECE_ROWS, PIECE_COLUMNS, QUAD = 16, 8, 4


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
        """From the order of the matrix instructions to that of `place`, which ends a run's columns before the next."""
        return [
            registers[band + start + 4 * piece + 2 * half + element]
            for start in range(0, self.columns // 2, 2 * self.run)
            for band in range(0, self.count, self.columns // 2)
            for half in range(2)
            for piece in range(self.run // 2)
            for element in range(2)
        ]

    def place(self, thread: Expr, number: Size) -> tuple[Expr, Expr]:
        """The row and column of an accumulator, in the warp's tile."""
        group, band, half, element = unflatten(
            expr(number), (self.columns // (QUAD * self.run), self.bands, 2, self.run)
        )
        row = band * self.band_pitch + half * (PIECE_ROWS // 2) + thread % WARP // QUAD
        return row, (group * QUAD + thread % QUAD) * self.run + element


class _Point(NamedTuple):
    index: Shape  # type: ignore[assignment]
    body: Scalar
    is_loaded: Scalar
    is_stored: Scalar
    registers: int  # For the loads that no point before it has.


class Epilogue:
    """Finishes the runs of `width` accumulators that begin at the given numbers.

    Its loads start as long before their stores as `spare` registers allow, the first of them when it is made.
    """

    def __init__(
        self,
        block: Block,
        part: Contraction,
        corner: tuple[Expr, Expr, Expr],
        fragments: Fragments,
        numbers: Sequence[Size],
        width: int,
        spare: int,
    ) -> None:
        self.block, self.step, self.width, self.spare = block, part.step, width, spare
        self.points: list[_Point] = []
        (batch, top, left), seen = corner, set[Scalar]()
        rows: dict[Expr, Expr] = {}
        height, length = part.size(part.rows), part.size(part.columns)
        for number in numbers:
            down, right = fragments.place(block.id, number)
            if down not in rows:
                rows[down] = block.clamp(top + down, height)
            # What lies past the last row is loaded from that row, so all rows can share what depends on the column.
            column, is_loaded = left + right + lane(width), inside((left + right + lane(width), length))
            index = part.index(batch, rows[down], column)[: part.step.nest.type.rank]
            body = part.step.at(part.step.nest.body, index)
            loads = set(loads_in(body)) - seen
            seen |= loads
            registers = sum(ceil_divide(width_of(load) * load.dtype.bytes, 4) for load in loads)
            self.points.append(_Point(index, body, is_loaded, is_loaded & inside((top + down, height)), registers))
        self.fetched = 0
        self._fetch_ahead(0)

    def _fetch_ahead(self, stored: int) -> None:
        """The accumulators that are stored make room for more."""
        for point in self.points[self.fetched :]:
            waiting = sum(each.registers for each in self.points[stored : self.fetched + 1])
            if waiting > self.spare + stored * self.width // 2:
                return
            self.block.fetch(point.body, point.is_loaded)
            self.fetched += 1

    def store(self, totals: Sequence[Scalar]) -> None:
        for number, (point, total) in enumerate(zip(self.points, totals, strict=True)):
            self._fetch_ahead(number)
            # Pinned, the arithmetic stays outside the store's branch, where that of several runs can overlap.
            result = pin(self.block.value(with_total(point.body, total), point.is_loaded))
            self.block.store(self.step.result, point.index, self.block.hold(result, point.body.dtype), point.is_stored)


def joined(block: Block, registers: Sequence[Scalar], width: int) -> list[Scalar]:
    return [block.join(registers[start : start + width]) for start in range(0, len(registers), width)]
