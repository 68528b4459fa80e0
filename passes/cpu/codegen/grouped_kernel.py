"""The kernel of `graph.grouped_matmul`. The weights stay in place, and those of a group with no rows are not read.

How the rows fall into groups is known only at run time, so each thread takes the same columns of every group. A group
of few rows streams its weights once. One of many rows copies them into scratch memory, a panel of columns at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

from aicomp.dialects import scalar
from aicomp.dialects.graph import Op
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, loop_index, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.nest_writer import NestWriter
from aicomp.passes.cpu.codegen.segments import MAX_REMAINDERS, UNBOUNDED, NestSchedule, Range, static_range
from aicomp.passes.cpu.codegen.task_writer import TaskArguments, range_of
from aicomp.passes.cpu.costs.spans import Span
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Size, Variable, ceil_divide, expr, round_up
from aicomp.target import CpuTarget

INPUT, WEIGHTS, ENDS, RESULT, PANEL = range(5)
ROWS, COLUMNS, DEPTH = range(3)  # The loops.
STREAMED_ROWS = MAX_REMAINDERS + 1  # In a tile. With more, a group's last tile would add to some rows twice.
STRIP = 8  # Rows of weights: as many as the hardware prefetches at once, and as one set of the L1 cache holds.
REPAY_COPY, REPAY_TRANSPOSE = 24, 96  # The rows from which a panel is worth making.


class GroupedTask:
    shared, grows = None, False

    def __init__(self, op: Op, target: CpuTarget) -> None:
        self.op, (self.height, self.width) = op, op.type.shape
        self.groups, self.depth = type_of(op.operands[ENDS]).size, type_of(op.input).shape[1]
        self.lanes, self.registers = lane_count(target), target.registers * 4 // op.type.dtype.bytes
        self.vectors = min(3, self.registers // 4)  # In a row of a panel.
        self.across = max(min((self.registers - 1) // (STREAMED_ROWS + 1), 4), 1)  # Vectors in a streamed row.
        self.pitch, self.stored = self.vectors * self.lanes, type_of(op.operands[WEIGHTS]).dtype
        self.share = round_up(ceil_divide(self.width, target.threads), self.pitch)
        self.parts = ceil_divide(self.width, self.share)
        self.count = self.parts * self.groups

    def write(self, given: TaskArguments) -> Expr:
        emitter = self.emitter = given.emitter
        self.memories = [given.memories[value] for value in (*self.op.operands, self.op.result)]
        panel = emitter.view(given.scratch, self.stored, 0, self.depth * self.pitch)
        emitter.memories = [*(memory.memref for memory in self.memories), panel]
        number = emitter.define(given.number, self.count)
        self.group = emitter.define(emitter.position(number % self.groups), self.groups)
        part = ZERO if self.parts == 1 else emitter.define(emitter.position(number // self.groups), self.parts)
        columns = range_of(emitter, Span(part * self.share, self.share, 1), self.share, self.width)
        start, count, rest = self._rows()
        rows = Range(self._position(start), self._position(count), None)

        k = Variable("d", DEPTH, self.depth)
        self.runs_along_depth = self._weight(k.expr, ZERO).data.index[0].stride(k) == 1
        is_many = count >= (REPAY_TRANSPOSE if self.runs_along_depth else REPAY_COPY)
        (self._by_dots if self.runs_along_depth else self._by_strips)(
            rows, columns, self._position((count > 0) & ~is_many)
        )
        self._by_panels(rows, columns, self._position(is_many))
        zeros = Nest(self.op.type, (), scalar.constant(0, self.op.type.dtype))
        after = Range(rows.start + rows.length, self._position(rest), None)
        self._writer(zeros, NestSchedule(COLUMNS, (1, self.lanes), (ROWS, COLUMNS), None), [after, columns]).write()
        return self.depth * self.pitch * self.stored.bytes

    def _rows(self) -> tuple[Scalar, Scalar, Scalar]:
        """The group's first, their count, and how many follow if it is the last group. Invalid ends give none."""
        group, height = self.group, scalar.index(self.height)
        start = scalar.guard(scalar.holds(group - 1), self._load(ENDS, group - 1).to(DType.int64), 0)
        end = self._load(ENDS, group).to(DType.int64)
        is_valid = (start >= 0) & (start <= end) & (end <= height)
        count = scalar.check(is_valid, scalar.select(is_valid, end - start, 0), Status.INDEX_OUT_OF_RANGE)
        return start, count, scalar.select(is_valid & scalar.holds(group + 1 - self.groups), height - end, 0)

    def _by_dots(self, rows: Range, columns: Range, times: Expr) -> None:
        _, column, k = loop_index((*self.op.type.shape, self.depth))
        schedule = NestSchedule(DEPTH, (STREAMED_ROWS, self.across, self.lanes), (COLUMNS, ROWS), WEIGHTS)
        writer = self._writer(self._product(self._weight(k, column)), schedule, [rows, columns])
        self.emitter.repeat([0, times], lambda _: writer.write())

    def _by_strips(self, rows: Range, columns: Range, times: Expr) -> None:
        """Adds the products of a few rows of the weights at a time to the result, so that memory is read in order."""
        emitter, first = self.emitter, Variable("t", 1, self.depth)
        row, column, k = loop_index((*self.op.type.shape, self.depth))
        product = self._product(self._weight(k, column))
        schedule = NestSchedule(COLUMNS, (STREAMED_ROWS, self.across * self.lanes, 1), (COLUMNS, ROWS), None)
        head = (int(self.depth) - 1) % STRIP + 1
        start = self._writer(product, schedule, [rows, columns, static_range(expr(head))])
        adding = replace(product, body=product.body + self._load(RESULT, row, column))
        more = self._writer(adding, schedule, [rows, columns, static_range(expr(STRIP))._replace(start=first.expr)])

        def take_strip(position: Expr) -> None:
            emitter.known[first] = emitter.position(position)
            more.write()

        emitter.repeat([0, times], lambda _: start.write())
        emitter.repeat([head, times * self.depth, STRIP], take_strip)

    def _by_panels(self, rows: Range, columns: Range, times: Expr) -> None:
        """The last panel starts early enough to be full. A writer builds its trip counts, so it is made outside."""
        emitter, first, length = self.emitter, Variable("t", 0, self.width), min(self.pitch, int(self.width))
        own = static_range(expr(length))._replace(start=first.expr)
        k, column = (source := Tensor((self.depth, self.width), self.stored)).index
        square = NestSchedule(1, (self.lanes if self.runs_along_depth else 1, self.lanes), (0, 1), WEIGHTS)
        place = k * self.pitch + column - first.expr
        copy = Nest(source, (), self._weight(k, column))
        writers = [NestWriter(emitter, copy, square, [static_range(self.depth), own], emitter.memories[PANEL], place)]
        _, column, k = loop_index((*self.op.type.shape, self.depth))
        product = self._product(scalar.load(PANEL, self.stored, [k * self.pitch + column - first.expr]))
        tile = (min((self.registers - 1) // self.vectors - 1, 8), self.pitch, 1)
        writers.append(self._writer(product, NestSchedule(COLUMNS, tile, (COLUMNS, ROWS), None), [rows, own]))

        def take_panel(start: Expr) -> None:
            emitter.known[first] = emitter.integer("minsi", *map(emitter.position, (start, self.width - length)))
            for writer in writers:
                with emitter.scope():
                    writer.write()

        emitter.repeat([columns.start, columns.start + times * columns.length, self.pitch], take_panel)

    def _product(self, weight: Scalar) -> Nest:
        (row, _, k), type = loop_index((*self.op.type.shape, self.depth)), self.op.type
        term = self._load(INPUT, row, k) * weight.to(type.dtype)
        return Nest(type, (), scalar.total(type.dtype), Reduction((self.depth,), "add", term))

    def _writer(self, nest: Nest, schedule: NestSchedule, ranges: Sequence[Range]) -> NestWriter:
        result, ranges = self.memories[RESULT], [*ranges, *map(static_range, nest.extents[len(ranges) :])]
        return NestWriter(self.emitter, nest, schedule, ranges, result.memref, result.at(nest.type.index))

    def _weight(self, k: Expr, column: Expr) -> Scalar:
        return self._load(WEIGHTS, self.group, *((column, k) if self.op["transposed"] else (k, column)))

    def _load(self, operand: int, *index: Size) -> Scalar:
        return self.memories[operand].load(operand, index)

    def _position(self, number: Scalar) -> Expr:
        return self.emitter.as_index(number.to(DType.int64), UNBOUNDED)
