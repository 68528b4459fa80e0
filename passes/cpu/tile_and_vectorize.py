"""
    func @kernel_0(%x: memref<4x8xf32, #layout>, ...) { linalg.generic {aicomp.tile = ...} }

becomes

    func @kernel_0_task0(%x: memref<?xf32>, ..., %ahead, %scratch, %status, %task, %is_last) { affine.for { ... } }
    func @kernel_0(%x: memref<?xf32>, ..., %ahead, %scratch, %status, %thread, %threads) { this thread's tasks }

It decides nothing: it obeys the attributes that the passes before it wrote. Each entry point gains those last four
arguments, and is then what one thread runs. `%ahead` is the weight that the thread will stream next, in this kernel or
a later one; a call's `aicomp.ahead` says how many bytes into it each thread starts after the one before.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, func, scf

from aicomp.dialects import graph
from aicomp.dialects.body import create
from aicomp.dialects.context import IRError
from aicomp.dialects.external import is_external_call
from aicomp.dialects.function import size_arguments, size_hints
from aicomp.dialects.linalg import Generic
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, element_type, set_attributes
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter, flat_memref
from aicomp.passes.cpu.codegen.external_kernels import drop_tensor_declarations, write_external_call
from aicomp.passes.cpu.codegen.grouped_kernel import GroupedTask
from aicomp.passes.cpu.codegen.line_kernels import LINE_KERNELS, LineTasks
from aicomp.passes.cpu.codegen.recurrent_kernel import RecurrentTask
from aicomp.passes.cpu.codegen.sparse_kernel import SparseTask
from aicomp.passes.cpu.codegen.task_writer import Memory, NestTasks, TaskArguments, TaskWriter, first_stream
from aicomp.passes.cpu.codegen.teamwork import Team
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.lower.calls import add_arguments, calls_in, entry_points, kernel_functions
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.symbolic import Expr, upper_bound
from aicomp.target import CpuTarget

_PRODUCT_TASKS: dict[str, Callable[[graph.Op, CpuTarget], TaskWriter]] = {
    "sparse_matmul": SparseTask,
    "grouped_matmul": GroupedTask,
}


def _flatten(type: ir.Type) -> ir.Type:
    return flat_memref(DType(str(type.element_type))) if isinstance(type, ir.MemRefType) else type


def _bytes() -> ir.Type:
    return flat_memref(DType.int8)


class Thread(NamedTuple):
    """The last arguments of a kernel. An entry point has all but the first."""

    ahead: ir.Value
    scratch: ir.Value
    status: ir.Value
    number: ir.Value
    threads: ir.Value

    @staticmethod
    def types() -> list[ir.Type]:
        return [_bytes(), _bytes(), flat_memref(DType.int32), ir.IndexType.get(), ir.IndexType.get()]


class Weight(NamedTuple):
    """What a kernel streams first."""

    argument: int
    step: int  # The bytes from where one thread starts to where the next does.


class TaskFunction(NamedTuple):
    function: func.FuncOp
    tasks: Expr
    scratch_bytes: Expr
    shared: Scalar | None = None  # The condition on which the threads work on one task together, if they ever do.
    grows: bool = False  # Whether later tasks take longer, so that the threads have to take them in turn.


def _function(name: str, types: Sequence[ir.Type], before: func.FuncOp) -> func.FuncOp:
    function = func.FuncOp(name, (types, []), visibility="private", ip=ir.InsertionPoint(before))
    func.ReturnOp([], ip=ir.InsertionPoint(function.add_entry_block()))
    return function


def _as_bytes(memory: ir.Value) -> ir.Value:
    return memory if memory.type == _bytes() else create("builtin.unrealized_conversion_cast", _bytes(), memory)


def _share_out(emitter: Emitter, task: TaskFunction, passed: list[ir.Value], thread: Thread) -> None:
    """The loop over this thread's tasks."""
    number, threads = emitter.define(thread.number), emitter.define(thread.threads)
    first, end = [
        emitter.integer("divui", emitter.position(task.tasks * (number + side) + threads - 1), thread.threads)
        for side in (0, 1)
    ]
    (zero, one), place = map(emitter.position, (0, 1)), []
    if task.grows:
        first, end = thread.number, emitter.position(task.tasks)
    if task.shared is not None:
        together = emitter.value(task.shared)
        choices = zip((zero, one, thread.number, thread.threads), (first, end, zero, one), strict=True)
        first, end, *place = [arith.select(together, *choice) for choice in choices]
    loop = scf.ForOp(first, end, thread.threads if task.grows else one)
    with emitter.inside(loop.body):
        current = loop.induction_variable
        is_last = arith.cmpi(arith.CmpIPredicate.uge, arith.addi(current, loop.step), end)
        func.CallOp(task.function, [*passed, thread.ahead, thread.scratch, thread.status, current, is_last, *place])
        scf.YieldOp([])


class Lowering:
    def __init__(self, module: ir.Operation) -> None:
        self.target, self.hints = cpu_target_of(module), size_hints(module)
        self.library: dict[str, ir.Type] = {}
        self.tasks: dict[Hashable, TaskFunction] = {}  # Equal parts share their code, as Q, K and V often can.
        self.weights: dict[str, Weight] = {}

    def lower(self, kernel: func.FuncOp) -> None:
        body, name = KernelBody(kernel), kernel.name.value
        lowered = _function(name, [*[_flatten(value.type) for value in kernel.arguments], *Thread.types()], kernel)
        arguments = list(lowered.arguments)
        sizes, thread = arguments[: len(size_arguments(kernel))], Thread(*arguments[len(kernel.arguments) :])
        memories = {tensor: arguments[memory.arg_number] for tensor, memory in body.arguments.items()}
        weights, scratch = [self._weight(body, result) for result in body.results], []
        if first := next(filter(None, weights), None):
            self.weights[name] = first
        for number, result in enumerate(body.results):
            with ir.InsertionPoint.at_block_terminator(lowered.entry_block):
                if is_external_call(call := result.owner.operation):
                    if result.result_number == 0:
                        team = thread.status, thread.number, thread.threads
                        self.library |= write_external_call(call, memories.__getitem__, sizes, team)
                    continue
                task, tensors = self._task(f"{name}_task{number}", body, result, lowered)
                emitter, ahead = Emitter(1, sizes), thread.ahead
                if weight := next(filter(None, weights[number + 1 :]), None):
                    start = emitter.position(emitter.define(thread.number) * weight.step)
                    ahead = create(
                        "memref.view", _bytes(), _as_bytes(arguments[weight.argument]), start, emitter.position(0)
                    )
                _share_out(emitter, task, [*sizes, *map(memories.get, tensors)], thread._replace(ahead=ahead))
            scratch.append(task.scratch_bytes)
        set_attributes(lowered.operation, scratch_bytes=upper_bound(scratch))
        kernel.erase()

    def _weight(self, body: KernelBody, result: ir.Value) -> Weight | None:
        stream = first_stream(body.stages(result), body.buffer, self.target, self.hints)
        return stream and Weight(body.arguments[stream[0]].arg_number, stream[1])

    def _task(
        self, name: str, body: KernelBody, result: ir.Value, kernel: func.FuncOp
    ) -> tuple[TaskFunction, list[ir.Value]]:
        """The function for a task of one result, and the tensors that it takes."""
        stages, op = body.stages(result), graph.producer(result, *LINE_KERNELS, *_PRODUCT_TASKS, "recurrence")
        if not stages and not op:
            raise IRError(result.owner.operation, "has no kernel for CPUs")
        read = op.operands if op else [value for stage in stages for value in stage.inputs]
        tensors = [value for value in dict.fromkeys([*read, result]) if value in body.arguments]
        values = [*tensors, *[stage.result for stage in stages]]
        wiring = [(stage.nest, repr(stage.attributes), *map(values.index, stage.inputs)) for stage in stages]
        if (key := op or (*wiring, *map(body.buffer, tensors))) not in self.tasks:
            buffers = {value: body.buffer(value) for value in tensors}
            self.tasks[key] = self._write(name, self._writer(op, stages), buffers, kernel)
        return self.tasks[key], tensors

    def _writer(self, op: graph.Op | None, stages: list[Generic]) -> TaskWriter:
        if op is None:
            return NestTasks(stages, self.target, self.hints)
        if op.name == "recurrence":
            return RecurrentTask(op, self.target, self.hints)
        return _PRODUCT_TASKS.get(op.name, LineTasks)(op, self.target)

    def _write(
        self, name: str, writer: TaskWriter, buffers: dict[ir.Value, Buffer], kernel: func.FuncOp
    ) -> TaskFunction:
        index, count = ir.IndexType.get(), len(size_arguments(kernel))
        types = [index] * count + [flat_memref(buffer.tensor.dtype) for buffer in buffers.values()]
        own = [*Thread.types()[:3], index, element_type(DType.bool), *[index] * 2 * (writer.shared is not None)]
        arguments = list((function := _function(name, types + own, kernel)).arguments)
        sizes, (ahead, scratch, status, number, is_last, *place) = arguments[:count], arguments[len(types) :]
        memories = {value: Memory(arguments[n], buffers[value]) for n, value in enumerate(buffers, count)}
        with ir.InsertionPoint.at_block_terminator(function.entry_block):
            emitter = Emitter(lane_count(self.target), sizes, status)
            emitter.ahead = ahead, is_last
            team = Team(emitter, *place) if place else None
            scratch_bytes = writer.write(TaskArguments(emitter, sizes, memories, scratch, number, team))
        self.library |= emitter.library
        return TaskFunction(function, writer.count, scratch_bytes, writer.shared, writer.grows)


def _lower_calls(function: func.FuncOp, streamed: dict[str, Weight]) -> None:
    types = Thread.types()[1:]
    extra = add_arguments(function, types, [ir.DictAttr.get({})] * len(types))
    calls, fixed = calls_in(function), set(function.arguments)
    weights = [
        (number, weight, streamed[call.callee].step)
        for number, call in enumerate(calls)
        if call.callee in streamed and (weight := call.operation.operands[streamed[call.callee].argument]) in fixed
    ]
    for number, call in enumerate(calls):
        old = call.operation
        # After the last weight comes the first, in the next call.
        following = bisect_right(weights, number, key=lambda found: found[0])
        _, ahead, step = weights[following % len(weights)] if weights else (0, call.outputs[0], 0)
        set_attributes(old, ahead=step)
        with ir.InsertionPoint(old), old.location:
            operands = [
                create("builtin.unrealized_conversion_cast", flat, value)
                if (flat := _flatten(value.type)) != value.type
                else value
                for value in old.operands
            ]
            operands.append(_as_bytes(ahead))
            ir.Operation.create(
                "func.call", [], [*operands, *extra], {name: old.attributes[name] for name in old.attributes}
            )
        old.erase()


@define_pass
def tile_and_vectorize(module: ir.Operation) -> None:
    """Turn each kernel into affine loops around vector register tiles."""
    lowering = Lowering(module)
    for kernel in kernel_functions(module).values():
        lowering.lower(kernel)
    for function in entry_points(module):
        _lower_calls(function, lowering.weights)
    drop_tensor_declarations(module)
    for name, signature in lowering.library.items():
        func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(module.regions[0].blocks[0]))
