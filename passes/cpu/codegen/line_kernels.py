"""Scan, scatter and sort: the graph ops that walk along one axis in order, and so are no loop nest."""

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.graph import Op
from aicomp.dialects.scalar import TRUE, Scalar, holds, select
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Mask
from aicomp.passes.cpu.codegen.lines import RESULT, Line, LineTask, grid_of, is_vectorised
from aicomp.passes.cpu.codegen.sort_kernel import write_sort
from aicomp.passes.cpu.codegen.task_writer import TaskArguments
from aicomp.passes.cpu.codegen.update_kernel import write_update
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.runtime.program import Status
from aicomp.symbolic import ONE, ZERO, Expr, product
from aicomp.target import CpuTarget


def _scan(task: LineTask) -> None:
    """Like eager PyTorch, it carries a float32 sum or product as a float64, so that a long line does not drift."""
    dtype, combiner, emitter = task.op.type.dtype, task.op["combiner"], task.emitter
    wide = DType.float64 if dtype.is_float and combiner in ("add", "mul") else dtype
    start = emitter.value(elementwise.identity(combiner, wide))
    start = emitter.widen(start) if is_vectorised(task.op) else start

    def step(position: Expr, *totals: Scalar) -> list[Scalar]:
        pairs = zip(task.lines, totals, strict=True)
        results = [task.hold(task.combine(total, task.read(0, line, position).to(wide))) for line, total in pairs]
        for line, result in zip(task.lines, results, strict=True):
            task.write(line, position, result.to(dtype))
        return results

    task.repeat(task.op.type.shape[task.axis], step, [emitter.bind(start, wide)] * len(task.lines))


def _scatter(task: LineTask) -> None:
    size, shape = task.op.type.shape[task.axis], type_of(task.op.operands[2]).shape
    # The updates may cover only a corner of the result.
    margins = [[extent - 1 - i for extent, i in zip(shape, line.origin, strict=True)] for line in task.lines]
    by_lane = is_vectorised(task.op)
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


_ALONG_LINES = {"scan": _scan, "scatter": _scatter, "sort": write_sort}
LINE_KERNELS = (*_ALONG_LINES, "update")


class LineTasks:
    shared, grows = None, False

    def __init__(self, op: Op, target: CpuTarget) -> None:
        self.op, self.count = op, ONE if op.name == "update" else product(grid_of(op, lane_count(target)))

    def write(self, given: TaskArguments) -> Expr:
        with self.op.operation.location:
            if self.op.name == "update":
                write_update(given.emitter, self.op, given.memories)
                return ZERO
            task = LineTask(given.emitter, self.op, given.memories, given.scratch, given.number)
            _ALONG_LINES[self.op.name](task)
            return task.scratch_bytes
