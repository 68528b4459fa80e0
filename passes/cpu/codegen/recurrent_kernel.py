"""The kernel of `graph.recurrence`: a loop over the steps, around a product and the cell's maps.

Where the weights stay in one core's cache, a task takes some rows of the batch through all the steps alone. Otherwise
the threads divide the hidden units, each keeps its share of the weights, and they meet at every step.
"""

from collections.abc import Sequence

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.cells import CELLS
from aicomp.dialects.graph import Op
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import TRUE, Scalar
from aicomp.dialects.types import Tensor, loop_index, type_of
from aicomp.passes.cpu.codegen.nest_writer import NestWriter
from aicomp.passes.cpu.codegen.segments import NestSchedule, Range, static_range
from aicomp.passes.cpu.codegen.task_writer import TaskArguments, range_of
from aicomp.passes.cpu.costs.kernel_cost import USABLE_L2
from aicomp.passes.cpu.costs.spans import Span
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.symbolic import ONE, ZERO, Expr, Variable, ceil_divide, dense_strides, dot, expr
from aicomp.target import CpuTarget

PROJECTED, WEIGHTS, BIAS, FIRST, HISTORY, SUMS = range(6)
MOST_ROWS = 24  # In a task: more would push its sums out of the L1 cache.
WORTH_MEETING = 128 << 10  # Bytes of weights: reading half of fewer saves less than a meeting costs.
CHAINS = 8  # The accumulators that keep the multiply-add units busy.


class RecurrentTask:
    def __init__(self, op: Op, target: CpuTarget, hints: Sequence[int]) -> None:
        self.op, self.cell, self.target, weights = op, CELLS[op["cell"]], target, type_of(op.operands[WEIGHTS])
        self.steps, self.batch, _ = type_of(op.input).shape
        self.blocks, self.size, _, self.width = map(int, weights.shape)
        self.usual_rows, held = self.batch.evaluate(hints), int(weights.size) * weights.dtype.bytes
        is_few = self.usual_rows < target.threads and held > WORTH_MEETING
        is_shared = target.threads > 1 and (is_few or held > USABLE_L2 * target.l2_bytes)
        if not is_shared:
            tasks = ceil_divide(self.usual_rows, MOST_ROWS * target.threads) * target.threads
            self.usual_rows = ceil_divide(self.usual_rows, tasks)
        self.rows = self.batch if is_shared else expr(self.usual_rows)
        self.count = ONE if is_shared else ceil_divide(self.batch, self.rows)
        self.sums = Tensor((self.rows, expr(self.cell.gates), expr(self.blocks * self.width)), weights.dtype)
        self.shared, self.grows = TRUE if is_shared else None, False
        self.step = Variable("t", 0, self.steps)

    def write(self, given: TaskArguments) -> Expr:
        emitter, _, memories, scratch, task, team = given
        self.emitter, self.memories = emitter, [memories[value] for value in (*self.op.operands, self.op.result)]
        sums = emitter.view(scratch, self.sums.dtype, 0, self.sums.size)
        emitter.memories = [*(memory.memref for memory in self.memories), sums]
        start = ZERO if self.count == 1 else emitter.define(task, self.count) * self.rows
        self.own_rows = range_of(emitter, Span(start, self.rows, 1), self.rows, self.batch)
        blocks, units = static_range(expr(self.blocks)), static_range(expr(self.size))
        if team:
            blocks, units = team.part(blocks, 1), team.part(units, self.width)

        # A writer builds its trip counts, which affine loops need to be outside the loop over the steps.
        row, unit = loop_index((self.batch, expr(self.size)))
        places = [ZERO, self.steps + 1][: self.cell.states]
        copies = [self._map(self._load(FIRST, n, row, unit), place, units) for n, place in enumerate(places)]
        writers = [self._product(blocks), *self._updates(units)]
        self._write_all(copies)

        def step(counter: Expr) -> None:
            emitter.known[self.step] = emitter.position(counter)
            if team:
                team.meet()
            self._write_all(writers)

        emitter.repeat([0, self.steps], step)
        return self.sums.size * self.sums.dtype.bytes

    def _write_all(self, writers: Sequence[NestWriter]) -> None:
        for writer in writers:
            with self.emitter.scope():
                writer.write()

    def _load(self, operand: int, *index: Expr | int) -> Scalar:
        return self.memories[operand].load(operand, index)

    def _sum_at(self, row: Expr, gate: Expr | int, unit: Expr) -> Expr:
        return dot((row - self.own_rows.start, gate, unit), dense_strides(self.sums.shape))

    def _map(self, body: Scalar, place: Expr, units: Range) -> NestWriter:
        """Fills a row of the history."""
        nest, result = Nest(Tensor((self.batch, expr(self.size)), body.dtype), (), body), self.memories[HISTORY]
        schedule, offset = NestSchedule(1, (1, self.emitter.lanes), (0, 1), None), result.at((place, *nest.index))
        return NestWriter(self.emitter, nest, schedule, [self.own_rows, units], result.memref, offset)

    def _product(self, blocks: Range) -> NestWriter:
        shape, depth = (self.batch, *map(expr, (self.blocks, self.cell.gates, self.width))), expr(self.size)
        row, block, gate, lane, k = loop_index((*shape, depth))
        term = self._load(HISTORY, self.step.expr, row, k) * self._load(WEIGHTS, block, k, gate, lane)
        nest = Nest(Tensor(shape, term.dtype), (), scalar.total(term.dtype), Reduction((depth,), "add", term))
        ranges = [self.own_rows, blocks, *map(static_range, nest.extents[2:])]
        schedule = NestSchedule(3, self._tile(), (1, 3, 2, 0), None)
        offset = self._sum_at(row, gate, block * self.width + lane)
        return NestWriter(self.emitter, nest, schedule, ranges, self.emitter.memories[SUMS], offset)

    def _tile(self) -> tuple[int, ...]:
        """All the gates of some units, for as many rows as the registers hold."""
        lanes, registers = lane_count(self.target), self.target.registers * 4 // self.sums.dtype.bytes
        units = self.width if self.usual_rows == 1 and self.cell.gates * self.width // lanes < registers else lanes
        vectors = self.cell.gates * units // lanes
        blocks = min(max(max(CHAINS // self.usual_rows, 3) // vectors, 1), self.blocks)
        most = max((registers - 1) // (blocks * vectors) - 1, 1)
        return ceil_divide(self.usual_rows, ceil_divide(self.usual_rows, most)), blocks, self.cell.gates, units, 1

    def _updates(self, units: Range) -> list[NestWriter]:
        (row, unit), step, gates = loop_index((self.batch, expr(self.size))), self.step.expr, range(self.cell.gates)
        given = [self._load(PROJECTED, step, row, gate * self.size + unit) for gate in gates]
        sums = [scalar.load(SUMS, self.sums.dtype, [self._sum_at(row, gate, unit)]) for gate in gates]
        recalled = [total + self._load(BIAS, gate * self.size + unit) for gate, total in enumerate(sums)]
        state = [self._load(HISTORY, place, row, unit) for place in (step, self.steps + 1)]
        hidden, *memories = self.cell.step(lambda x, name: elementwise.UNARY[name].compute(x), given, recalled, state)
        # An LSTM's memory is overwritten first, and then read back.
        hidden = scalar.transform(hidden, dict.fromkeys(memories, state[1]).get)
        return [*[self._map(memory, self.steps + 1, units) for memory in memories], self._map(hidden, step + 1, units)]
