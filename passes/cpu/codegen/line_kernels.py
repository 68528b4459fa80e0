"""Scan, scatter and sort: the graph ops that walk along one axis in order, and so are no loop nest.

The lines along that axis are independent. A task takes one of them or, where the last axis is another, a few vectors
of neighbouring ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import scf

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.body import create
from aicomp.dialects.graph import Op, broadcast_index
from aicomp.dialects.nest import indirect
from aicomp.dialects.scalar import TRUE, Scalar, holds, select
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter, Mask
from aicomp.passes.cpu.codegen.task_writer import Memory
from aicomp.passes.cpu.codegen.update_kernel import write_update
from aicomp.runtime.program import Status
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Size, ceil_divide, product, unflatten

VECTORS = 4  # In a task's row: enough to hide an addition's latency, and to use whole cache lines with any vector.
RESULT = -1


class Line(NamedTuple):
    """The index of a line, or a vector of them, and which of those exist."""

    origin: Shape
    tail: Scalar


def _is_vectorised(op: Op) -> bool:
    return op.name != "sort" and op["axis"] != op.type.rank - 1 and op.type.shape[-1] != 1


def _grid(op: Op, lanes: int) -> Shape:
    grid = [ONE if axis == op["axis"] else size for axis, size in enumerate(op.type.shape)]
    return (*grid[:-1], ceil_divide(grid[-1], VECTORS * lanes) if _is_vectorised(op) else grid[-1])


def line_task_count(op: Op, lanes: int) -> Expr:
    return ONE if op.name == "update" else product(_grid(op, lanes))


class _Task:
    def __init__(self, emitter: Emitter, op: Op, memories: Mapping[ir.Value, Memory], number: ir.Value) -> None:
        self.emitter, self.op, self.axis = emitter, op, op["axis"]
        self.memories = [memories[value] for value in (*op.operands, op.result)]
        emitter.memories = [memory.memref for memory in self.memories]
        grid, lanes = _grid(op, emitter.lanes), emitter.lanes
        corner = [
            ZERO if count == 1 else emitter.define(emitter.position(position), count)
            for position, count in zip(unflatten(emitter.define(number, product(grid)), grid), grid, strict=True)
        ]
        self.lines = [Line(tuple(corner), TRUE)]
        if _is_vectorised(op):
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
        # A scalar load takes no notice of a tail, and a whole line may be missing.
        return self.hold(scalar.load(operand, dtype, [offset], *data), Mask(guard=line.tail))

    def hold(self, node: Scalar, mask: Mask = Mask()) -> Scalar:  # noqa: B008
        return self.emitter.bind(self.emitter.value(node, mask), node.dtype)

    def write(self, line: Line, position: Expr | Scalar, value: Scalar) -> None:
        emitter = self.emitter
        if isinstance(position, Scalar):
            number = emitter.value(position)
            type = emitter.vector(emitter.index) if isinstance(number.type, ir.VectorType) else emitter.index
            position = emitter.define(create("arith.index_cast", type, number))
        emitter.store(value, self.memories[RESULT].memref, self._offset(RESULT, line, position), line.tail)

    def repeat(self, count: Size, body: Callable[..., Sequence[Scalar] | None], carried: Sequence[Scalar] = ()) -> None:
        """`body(counter, *carried)` gives the values to carry on."""
        emitter = self.emitter
        bounds = [emitter.position(bound) for bound in (0, count, 1)]
        loop = scf.ForOp(*bounds, [emitter.value(value) for value in carried])
        with emitter.inside(loop.body):
            values = [emitter.bind(new, old.dtype) for new, old in zip(loop.inner_iter_args, carried, strict=True)]
            results = body(emitter.define(loop.induction_variable), *values) or ()
            scf.YieldOp([emitter.value(result) for result in results])

    def repeat_if(self, condition: Scalar, count: Size, body: Callable[[Expr], None]) -> None:
        trips = self.emitter.value(select(condition, scalar.index(ZERO + count), 0))
        self.repeat(self.emitter.define(create("arith.index_cast", self.emitter.index, trips)), body)

    def combine(self, first: Scalar, second: Scalar) -> Scalar:
        result = elementwise.combine(self.op["combiner"], first, second)
        return result


def _scan(task: _Task) -> None:
    """Like eager PyTorch, it carries a float32 sum or product as a float64, so that a long line does not drift."""
    dtype, combiner, emitter = task.op.type.dtype, task.op["combiner"], task.emitter
    wide = DType.float64 if dtype.is_float and combiner in ("add", "mul") else dtype
    start = emitter.value(elementwise.identity(combiner, wide))
    start = emitter.widen(start) if _is_vectorised(task.op) else start

    def step(position: Expr, *totals: Scalar) -> list[Scalar]:
        pairs = zip(task.lines, totals, strict=True)
        results = [task.hold(task.combine(total, task.read(0, line, position).to(wide))) for line, total in pairs]
        for line, result in zip(task.lines, results, strict=True):
            task.write(line, position, result.to(dtype))
        return results

    task.repeat(task.op.type.shape[task.axis], step, [emitter.bind(start, wide)] * len(task.lines))


def _scatter(task: _Task) -> None:
    size, shape = task.op.type.shape[task.axis], type_of(task.op.operands[2]).shape
    # The updates may cover only a corner of the result.
    margins = [[extent - 1 - i for extent, i in zip(shape, line.origin, strict=True)] for line in task.lines]
    by_lane = _is_vectorised(task.op)
    updated = [
        Line(line.origin, holds(m[-1]) if by_lane else TRUE) for line, m in zip(task.lines, margins, strict=True)
    ]

    def copy(position: Expr) -> None:
        for line in task.lines:
            task.write(line, position, task.read(0, line, position))

    def update(step: Expr) -> None:
        for line in updated:
            position, value = task.read(1, line, step), task.read(2, line, step)
            valid = (position >= 0) & (position < scalar.index(size))
            safe = scalar.check(valid, select(valid, position, 0), Status.INDEX_OUT_OF_RANGE)
            position = task.hold(safe, Mask(guard=line.tail))
            if task.op["combiner"] != "replace":
                value = task.combine(task.read(RESULT, line, position), value)
            task.write(line, position, value)

    task.repeat(size, copy)
    task.repeat_if(holds(*margins[0][: -1 if by_lane else None]), shape[task.axis], update)


def _sort(task: _Task) -> None:
    """The result is a heap of the positions that come first, with the last of them on top; then it is sorted."""
    emitter, (line,) = task.emitter, task.lines
    size, count = type_of(task.op.input).shape[task.axis], task.op.type.shape[task.axis]

    def follows(first: Scalar, second: Scalar) -> Scalar:
        keys = [task.read(0, line, position) for position in (first, second)]
        high, low = keys[::-1] if task.op["descending"] else keys
        is_above, is_below = ((a > b) | (scalar.is_nan(a) & ~scalar.is_nan(b)) for a, b in ((high, low), (low, high)))
        return is_above | (~is_below & (first > second))

    def sink(element: Scalar, start: Expr, end: Expr) -> None:
        """Puts the element in the hole at `start`, or as far below as it belongs."""
        hole, last = emitter.value(scalar.index(start)), task.hold(scalar.index(end - 1))
        loop = scf.WhileOp([hole.type] * 3, [hole])
        with emitter.inside(before := loop.before.blocks.append(hole.type)):
            parent = emitter.bind(before.arguments[0], DType.int64)
            left, right = (elementwise.minimum(parent * 2 + side, last) for side in (1, 2))
            first, second = task.read(RESULT, line, left), task.read(RESULT, line, right)
            is_right = task.hold(follows(second, first))
            child, risen = select(is_right, right, left), select(is_right, second, first)
            goes_on = (parent * 2 < last) & follows(risen, element)
            scf.ConditionOp(emitter.value(goes_on), [emitter.value(value) for value in (parent, child, risen)])
        with emitter.inside(after := loop.after.blocks.append(*[hole.type] * 3)):
            parent, child, risen = (emitter.bind(value, DType.int64) for value in after.arguments)
            task.write(line, parent, risen)
            scf.YieldOp([emitter.value(child)])
        task.write(line, emitter.bind(loop.results[0], DType.int64), element)

    def offer(step: Expr) -> None:
        candidate = scalar.index(count + step)
        task.repeat_if(follows(task.read(RESULT, line, ZERO), candidate), 1, lambda _: sink(candidate, ZERO, count))

    def pop(step: Expr) -> None:
        end = count - 1 - step
        element = task.read(RESULT, line, end)
        task.write(line, end, task.read(RESULT, line, ZERO))
        sink(element, ZERO, end)

    task.repeat(count, lambda position: task.write(line, position, scalar.index(position)))
    task.repeat(count // 2, lambda step: sink(scalar.index(count // 2 - 1 - step), count // 2 - 1 - step, count))
    task.repeat(size - count, offer)
    task.repeat(count - 1, pop)


_ALONG_LINES = {"scan": _scan, "scatter": _scatter, "sort": _sort}
LINE_KERNELS = (*_ALONG_LINES, "update")


def write_line_task(emitter: Emitter, op: Op, memories: Mapping[ir.Value, Memory], number: ir.Value) -> None:
    with op.operation.location:
        if op.name == "update":
            write_update(emitter, op, memories)
        else:
            _ALONG_LINES[op.name](_Task(emitter, op, memories, number))
