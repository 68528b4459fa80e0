"""One task of an op that walks along one axis in order.

The lines along that axis are independent. A task takes one of them or, where the last axis is another, a few vectors
of neighbouring ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.body import create
from aicomp.dialects.graph import Op, broadcast_index
from aicomp.dialects.nest import indirect
from aicomp.dialects.scalar import TRUE, Scalar, holds, select
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter, Mask, is_vector
from aicomp.passes.cpu.codegen.task_writer import Memory
from aicomp.passes.lower.plan_memory import ALIGNMENT
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Size, ceil_divide, product, round_up, unflatten

VECTORS = 4  # In a task's row: enough to hide an addition's latency, and to use whole cache lines with any vector.
RESULT = -1


class Line(NamedTuple):
    """The index of a line, or a vector of them, and which of those exist."""

    origin: Shape
    tail: Scalar


def is_vectorised(op: Op) -> bool:
    return op.name != "sort" and op["axis"] != op.type.rank - 1 and op.type.shape[-1] != 1


def grid_of(op: Op, lanes: int) -> Shape:
    grid = [ONE if axis == op["axis"] else size for axis, size in enumerate(op.type.shape)]
    return (*grid[:-1], ceil_divide(grid[-1], VECTORS * lanes) if is_vectorised(op) else grid[-1])


class LineTask:
    def __init__(
        self, emitter: Emitter, op: Op, memories: Mapping[ir.Value, Memory], scratch: ir.Value, number: ir.Value
    ) -> None:
        self.emitter, self.op, self.axis = emitter, op, op["axis"]
        self.scratch, self.scratch_bytes = scratch, ZERO
        self.memories = [memories[value] for value in (*op.operands, op.result)]
        emitter.memories = [memory.memref for memory in self.memories]
        grid, lanes = grid_of(op, emitter.lanes), emitter.lanes
        corner = [
            ZERO if count == 1 else emitter.define(emitter.position(position), count)
            for position, count in zip(unflatten(emitter.define(number, product(grid)), grid), grid, strict=True)
        ]
        self.lines = [Line(tuple(corner), TRUE)]
        if is_vectorised(op):
            width = op.type.shape[-1]
            count = min(VECTORS, ceil_divide(int(width), lanes)) if width.is_constant else VECTORS
            columns = [(corner[-1] * VECTORS + vector) * lanes + emitter.lane.expr for vector in range(count)]
            self.lines = [Line((*corner[:-1], column), holds(width - 1 - column)) for column in columns]

    def _offset(self, operand: int, line: Line, position: Expr) -> Expr:
        index = (*line.origin[: self.axis], position, *line.origin[self.axis + 1 :])
        return self.memories[operand].at(broadcast_index(self.memories[operand].buffer.tensor.shape, index))

    def read(self, operand: int, line: Line, position: Expr | Scalar) -> Scalar:
        """The value as it is now, whatever is stored later."""
        dtype, data = self.memories[operand].buffer.tensor.dtype, [position] if isinstance(position, Scalar) else []
        offset = self._offset(operand, line, indirect(0) if isinstance(position, Scalar) else position)
        with self.emitter.scope():  # The next read must not reuse this one.
            # A scalar load takes no notice of a tail, and a whole line may be missing.
            value = self.emitter.value(scalar.load(operand, dtype, [offset], *data), Mask(guard=line.tail))
        return self.emitter.bind(value, dtype)

    def hold(self, node: Scalar, mask: Mask = Mask()) -> Scalar:  # noqa: B008
        return self.emitter.bind(self.emitter.value(node, mask), node.dtype)

    def write(self, line: Line, position: Expr | Scalar, value: Scalar) -> None:
        offset = self._offset(RESULT, line, self.as_index(position))
        self.emitter.store(value, self.memories[RESULT].memref, offset, line.tail)

    def as_index(self, position: Expr | Scalar) -> Expr:
        if not isinstance(position, Scalar):
            return position
        emitter, number = self.emitter, self.emitter.value(position)
        type = emitter.vector(emitter.index) if is_vector(number) else emitter.index
        return emitter.define(create("arith.index_cast", type, number))

    def array(self, dtype: DType, length: Expr) -> "ScratchArray":
        memory = self.emitter.view(self.scratch, dtype, self.scratch_bytes, length)
        self.scratch_bytes += round_up(length * dtype.bytes, ALIGNMENT)
        return ScratchArray(self, memory, dtype)

    def repeat(self, count: Size, body: Callable[..., Sequence[Scalar] | None], carried: Sequence[Scalar] = ()) -> None:
        """`body(counter, *carried)` gives the values to carry on."""
        emitter = self.emitter

        def step(counter: Expr, *values: ir.Value) -> list[ir.Value]:
            scalars = [emitter.bind(new, old.dtype) for new, old in zip(values, carried, strict=True)]
            return [emitter.value(result) for result in body(counter, *scalars) or ()]

        emitter.repeat([0, count], step, [emitter.value(value) for value in carried])

    def repeat_if(self, condition: Scalar, count: Size, body: Callable[[Expr], None]) -> None:
        self.repeat(self.as_index(select(condition, scalar.index(ZERO + count), 0)), body)

    def combine(self, first: Scalar, second: Scalar) -> Scalar:
        return elementwise.combine(self.op["combiner"], first, second)


class ScratchArray:
    """Numbers that a task keeps for itself. Reading one gives its value as it is now."""

    def __init__(self, task: LineTask, memory: ir.Value, dtype: DType) -> None:
        self.task, self.memory, self.dtype = task, memory, dtype

    def __getitem__(self, position: Expr | Scalar) -> Scalar:
        emitter = self.task.emitter
        offset = emitter.position(self.task.as_index(position))
        return emitter.bind(create("memref.load", self.memory.type.element_type, self.memory, offset), self.dtype)

    def __setitem__(self, position: Expr | Scalar, value: Scalar) -> None:
        self.task.emitter.store(value, self.memory, self.task.as_index(position))
