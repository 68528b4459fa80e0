"""The kernel of `graph.grouped_matmul`. The weights are read in place, and those of a group with no rows not at all.

How the rows fall into groups is known only at run time. So each thread takes the same columns of every group.
"""

from collections.abc import Sequence

from aicomp.dialects import scalar
from aicomp.dialects.body import create
from aicomp.dialects.graph import Op
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import loop_index, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.nest_writer import NestWriter
from aicomp.passes.cpu.codegen.segments import UNBOUNDED, NestSchedule, Range
from aicomp.passes.cpu.codegen.task_writer import TaskArguments, range_of
from aicomp.passes.cpu.costs.spans import Span
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Size, ceil_divide, expr, round_up
from aicomp.target import CpuTarget

INPUT, WEIGHTS, ENDS, RESULT = range(4)
ROWS, COLUMNS, DEPTH = range(3)  # The loops.
MOST_ROWS = 3  # With more, the last tile of a group would compute some rows twice.


class GroupedTask:
    shared, grows = None, False

    def __init__(self, op: Op, target: CpuTarget) -> None:
        self.op, (self.height, self.width) = op, op.type.shape
        self.groups, self.depth = type_of(op.operands[ENDS]).size, type_of(op.input).shape[1]
        lanes, registers = lane_count(target), target.registers * 4 // op.type.dtype.bytes
        across = (registers - 1 - MOST_ROWS) // MOST_ROWS if registers > 16 else max(registers // (MOST_ROWS + 1), 1)
        if op["transposed"]:
            self.schedule = NestSchedule(DEPTH, (MOST_ROWS, across, lanes), (COLUMNS, ROWS), WEIGHTS)
        else:
            self.schedule = NestSchedule(COLUMNS, (MOST_ROWS, across * lanes, 1), (COLUMNS, ROWS), WEIGHTS)
        self.share = round_up(ceil_divide(self.width, target.threads), self.schedule.tile[COLUMNS])
        self.parts = ceil_divide(self.width, self.share)
        self.count = self.parts * self.groups

    def write(self, given: TaskArguments) -> Expr:
        emitter = self.emitter = given.emitter
        self.memories = [given.memories[value] for value in (*self.op.operands, self.op.result)]
        emitter.memories = [memory.memref for memory in self.memories]
        number = emitter.define(given.number, self.count)
        group = emitter.define(emitter.position(number % self.groups), self.groups)
        part = ZERO if self.parts == 1 else emitter.define(emitter.position(number // self.groups), self.parts)
        columns = range_of(emitter, Span(part * self.share, self.share, 1), self.share, self.width)
        own, unused = self._rows(group)

        (row, column, k), type = loop_index((*self.op.type.shape, self.depth)), self.op.type
        weight = self._load(WEIGHTS, group, *((column, k) if self.op["transposed"] else (k, column)))
        term = self._load(INPUT, row, k).to(type.dtype) * weight.to(type.dtype)
        product = Nest(type, (), scalar.total(type.dtype), Reduction((self.depth,), "add", term))
        self._write(product, self.schedule, [own, columns, Range(ZERO, self.depth, frozenset([int(self.depth)]))])
        zeros = Nest(type, (), scalar.constant(0, type.dtype))
        self._write(zeros, NestSchedule(COLUMNS, (1, emitter.lanes), (ROWS, COLUMNS), None), [unused, columns])
        return ZERO

    def _write(self, nest: Nest, schedule: NestSchedule, ranges: Sequence[Range]) -> None:
        result = self.memories[RESULT]
        with self.emitter.scope():
            NestWriter(self.emitter, nest, schedule, ranges, result.memref, result.at(nest.type.index)).write()

    def _load(self, operand: int, *index: Size) -> Scalar:
        memory = self.memories[operand]
        return scalar.load(operand, memory.buffer.tensor.dtype, [memory.at(tuple(map(expr, index)))])

    def _rows(self, group: Expr) -> tuple[Range, Range]:
        """Those of the group; and for the last group, those that come after it. Neither has any if they are invalid."""
        height, end = scalar.index(self.height), self._load(ENDS, group).to(DType.int64)
        start = scalar.guard(scalar.holds(group - 1), self._load(ENDS, group - 1).to(DType.int64), 0)
        is_valid = (start >= 0) & (start <= end) & (end <= height)
        length = scalar.check(is_valid, scalar.select(is_valid, end - start, 0), Status.INDEX_OUT_OF_RANGE)
        rest = scalar.select(is_valid & scalar.holds(group + 1 - self.groups), height - end, 0)
        return self._range(start, length), self._range(end, rest)

    def _range(self, *numbers: Scalar) -> Range:
        emitter = self.emitter
        start, length = (create("arith.index_cast", emitter.index, emitter.value(number)) for number in numbers)
        return Range(emitter.define(start, UNBOUNDED), emitter.define(length, UNBOUNDED), None)
