"""The kernel of `graph.sparse_matmul`.

A task copies one tile of rows into its thread's scratch memory, and walks its share of the lists. Threads that share
a tile each make their own copy, which is quicker than reading lines that another core has just written.
"""

import itertools
from collections.abc import Sequence
from functools import partial

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.graph import Op
from aicomp.dialects.scalar import Scalar, holds
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter, Mask
from aicomp.passes.cpu.codegen.task_writer import TaskArguments
from aicomp.passes.cpu.costs.sparse_tiles import Tile, part_count
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.symbolic import Expr, Size, ceil_divide, expr, round_up
from aicomp.target import CpuTarget

INPUT, VALUES, COLUMNS, STARTS, BIAS, RESULT, SCRATCH = range(7)
FLOAT, LINE = DType.float32, 16  # The floats in a cache line.
Values = Sequence[ir.Value]


class SparseTask:
    shared, grows = None, False

    def __init__(self, op: Op, target: CpuTarget) -> None:
        self.op, self.tile, self.lanes = op, Tile(**op["tile"]), lane_count(target)
        self.lists = int(type_of(op.operands[STARTS]).size) - 1
        self.length = int(type_of(op.operands[COLUMNS]).size) // self.lists
        self.tiles = ceil_divide(op.type.shape[0], self.tile.rows)
        self.parts = part_count(self.tiles, target.threads)
        self.count = self.tiles * self.parts
        # An odd number of lines, so that the rows of the copy fall in different sets of the cache.
        self.depth = round_up(self.length * self.tile.inputs, LINE)
        self.pitch = self.depth | LINE
        self.band_start = self.tile.rows * self.pitch
        self.scratch_bytes = expr((self.band_start + self.tile.band * self.tile.rows) * FLOAT.bytes)

    def write(self, given: TaskArguments) -> Expr:
        tile, self.memories = self.tile, [given.memories[value] for value in (*self.op.operands, self.op.result)]
        emitter = self.emitter = Emitter(tile.width, given.sizes)
        self.scratch = emitter.view(given.scratch, FLOAT, 0, self.scratch_bytes // FLOAT.bytes)
        copier = emitter if tile.along == "rows" else Emitter(self.lanes, given.sizes)
        emitter.memories = copier.memories = [*(memory.memref for memory in self.memories), self.scratch]
        number = emitter.define(given.number, self.count)
        self.first_row = emitter.position(number // self.parts * tile.rows)
        is_spoiled = emitter.bind(self._copy_rows(copier), DType.int32).differs(0)
        self.walks = emitter.as_index(is_spoiled.to(DType.int64)) + 1
        bands = self.lists * tile.outputs // tile.band
        bounds = [(number % self.parts + side) * bands // self.parts for side in (0, 1)]
        emitter.repeat(bounds, self._write_band if tile.along == "rows" else self._write_list)
        return self.scratch_bytes

    def _load(self, operand: int, *index: Size) -> Scalar:
        return self.memories[operand].load(operand, index)

    def _steps(self, axis: str) -> list[Expr]:
        """The position in the tile of each vector, or of each element if the vectors run along another axis."""
        if axis != self.tile.along or self.tile.width == 1:
            return [*map(expr, range(self.tile.vectors(axis)))]
        return [self.emitter.lane.expr + number * self.tile.width for number in range(self.tile.vectors(axis))]

    def _row(self, emitter: Emitter, number: Expr) -> Expr:
        """Past the end of the input, the last row is computed again."""
        row, count = emitter.define(self.first_row) + number, self.op.type.shape[0]
        if not count % self.tile.rows:
            return row
        return emitter.define(emitter.integer("minui", emitter.position(row), emitter.position(count - 1)))

    def _in_copy(self, row: Expr, column: Expr) -> Expr:
        return column * self.tile.rows + row if self.tile.along == "rows" else row * self.pitch + column

    def _copy_rows(self, emitter: Emitter) -> ir.Value:
        """Gives an int32 that is 0 if they are all finite."""
        width, lane, inputs = emitter.lanes, emitter.lane.expr, type_of(self.op.input).shape[1]
        height = width if self.tile.along == "rows" else 1

        def copy(down: Expr, rows: list[Expr], across: Expr, flags: ir.Value) -> Values:
            column = across * width + lane
            vectors = [emitter.value(self._load(INPUT, row, column), Mask(holds(inputs - 1 - column))) for row in rows]
            spoiled = emitter.bind(flags, DType.int32)
            for vector in vectors:
                spoiled |= ((value := emitter.bind(vector, FLOAT)) - value).bitcast(DType.int32)
            for step, vector in enumerate(emitter.transpose(vectors) if height > 1 else vectors):
                at = (down * width + lane, across * width + step) if height > 1 else (down, column)
                emitter.store(emitter.bind(vector, FLOAT), self.scratch, self._in_copy(*at))
            return [emitter.value(spoiled)]

        def copy_along(down: Expr, flags: ir.Value) -> Values:
            rows = [self._row(emitter, down * height + step) for step in range(height)]
            return emitter.repeat([self.depth // width], partial(copy, down, rows), [flags])

        clear = emitter.widen(emitter.value(scalar.constant(0, DType.int32)))
        return emitter.across_lanes(emitter.repeat([self.tile.rows // height], copy_along, [clear])[0], "or")

    def _add_block(self, block: Expr, sums: Values) -> Values:
        emitter, tile, sums = self.emitter, self.tile, list(sums)
        first = emitter.as_index(self._load(COLUMNS, block)) * tile.inputs
        points = list(enumerate(itertools.product(self._steps("rows"), self._steps("outputs"))))
        if tile.vectors("rows") < tile.vectors("outputs"):  # The factor with fewer vectors stays in registers.
            points.sort(key=lambda point: point[0] % tile.vectors("outputs"))
        for input, (slot, (row, output)) in itertools.product(self._steps("inputs"), points):
            place = output * tile.inputs + input if tile.along == "inputs" else input * tile.outputs + output
            factor = scalar.load(SCRATCH, FLOAT, [self._in_copy(row, first + input)])
            total = scalar.fma(factor, self._load(VALUES, block, place), emitter.bind(sums[slot], FLOAT))
            sums[slot] = emitter.value(total)
        return sums

    def _sums(self, listed: Expr) -> dict[tuple[Expr, Expr], Scalar]:
        """Those of one list, by their row and output in the tile."""
        emitter, tile = self.emitter, self.tile
        start, end, kept = (emitter.as_index(self._load(STARTS, at)) for at in (listed, listed + 1, self.lists))

        def step(block: Expr, *sums: ir.Value) -> Values:
            parts = [sums[number * tile.sums : (number + 1) * tile.sums] for number in range(tile.blocks)]
            return [total for number, part in enumerate(parts) for total in self._add_block(block + number, part)]

        def walk(is_zeros: Expr, *sums: ir.Value) -> Values:
            bounds = (start, kept + listed * self.length - start), (end, kept + (listed + 1) * self.length - end)
            first, last = (usual + is_zeros * (other - usual) for usual, other in bounds)
            return emitter.repeat([first, last, tile.blocks], step, sums)

        zero = emitter.value(scalar.constant(0, FLOAT))
        zeros = [emitter.widen(zero) if tile.width > 1 else zero] * (tile.sums * tile.blocks)
        parts = [emitter.bind(total, FLOAT) for total in emitter.repeat([0, self.walks], walk, zeros)]
        points = itertools.product(self._steps("rows"), self._steps("outputs"))
        return {point: sum(parts[slot + tile.sums :: tile.sums], parts[slot]) for slot, point in enumerate(points)}

    def _store(self, value: Scalar, row: Expr, output: Expr) -> None:
        result, outputs = self.memories[RESULT], self.op.type.shape[1]
        tail = scalar.TRUE if self.lists * self.tile.outputs == outputs else holds(outputs - 1 - output)
        value += self._load(BIAS, output)
        self.emitter.store(value, result.memref, result.at((self._row(self.emitter, row), output)), tail)

    def _write_list(self, listed: Expr) -> None:
        emitter = self.emitter
        for (row, output), total in self._sums(listed).items():
            if self.tile.along == "inputs":
                total = emitter.bind(emitter.across_lanes(emitter.value(total), "add"), FLOAT)
            self._store(total, row, listed * self.tile.outputs + output)

    def _write_band(self, band: Expr) -> None:
        """Enough lists to fill a vector of outputs go to scratch memory, and are transposed from there."""
        emitter, tile, lane = self.emitter, self.tile, self.emitter.lane.expr
        lists, width = tile.band // tile.outputs, tile.width

        def keep(number: Expr) -> None:
            for (row, output), total in self._sums(band * lists + number).items():
                emitter.store(total, self.scratch, self.band_start + self._in_copy(row, number * tile.outputs + output))

        def move(square: Expr) -> None:
            row, output = (square % tile.vectors("rows") * width), square // tile.vectors("rows") * width
            places = [self.band_start + self._in_copy(row + lane, output + step) for step in range(width)]
            vectors = emitter.transpose([emitter.value(scalar.load(SCRATCH, FLOAT, [place])) for place in places])
            for step, vector in enumerate(vectors):
                self._store(emitter.bind(vector, FLOAT), row + step, band * tile.band + output + lane)

        emitter.repeat([lists], keep)
        emitter.repeat([tile.vectors("rows") * tile.band // width], move)
