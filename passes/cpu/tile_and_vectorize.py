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
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, func, scf

from aicomp.dialects import graph
from aicomp.dialects.body import create
from aicomp.dialects.context import IRError
from aicomp.dialects.external import is_external_call
from aicomp.dialects.function import size_arguments, size_hints
from aicomp.dialects.linalg import Generic
from aicomp.dialects.types import element_type, set_attributes
from aicomp.dtypes import DType
from aicomp.passes.cpu.emitter import Emitter, flat_memref
from aicomp.passes.cpu.external_kernels import drop_tensor_declarations, write_external_call
from aicomp.passes.cpu.line_kernels import LINE_KERNELS, line_task_count, write_line_task
from aicomp.passes.cpu.sparse_kernel import SparseTask
from aicomp.passes.cpu.task_writer import Memory, Tasks, first_stream, write_task
from aicomp.passes.cpu.teamwork import Team, is_shared
from aicomp.passes.cpu.vectors import lane_count
from aicomp.passes.lower.calls import add_arguments, calls_in, entry_points, kernel_functions
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.symbolic import ZERO, Expr, upper_bound


def _flatten(type: ir.Type) -> ir.Type:
    return flat_memref(DType(str(type.element_type))) if isinstance(type, ir.MemRefType) else type


def _bytes() -> ir.Type:
    return flat_memref(DType.int8)


def _thread_types() -> list[ir.Type]:
    """Scratch memory, the status, this thread's number and the number of threads."""
    return [_bytes(), flat_memref(DType.int32), ir.IndexType.get(), ir.IndexType.get()]


def _function(name: str, types: Sequence[ir.Type], before: func.FuncOp) -> func.FuncOp:
    function = func.FuncOp(name, (types, []), visibility="private", ip=ir.InsertionPoint(before))
    func.ReturnOp([], ip=ir.InsertionPoint(function.add_entry_block()))
    return function


def _share_out(
    emitter: Emitter, task: func.FuncOp, count: Expr, arguments: list[ir.Value], shared: Generic | None
) -> None:
    *passed, thread, threads = arguments
    number, team = emitter.define(thread), emitter.define(threads)
    first, end = [
        emitter.integer("divui", emitter.position(count * (number + side) + team - 1), threads) for side in (0, 1)
    ]
    place = []
    if shared:
        together, (zero, one) = is_shared(emitter, shared), map(emitter.position, (0, 1))
        choices = zip((zero, one, thread, threads), (first, end, zero, one), strict=True)
        first, end, *place = [arith.select(together, *choice) for choice in choices]
    loop = scf.ForOp(first, end, emitter.position(1))
    with emitter.inside(loop.body):
        is_last = arith.cmpi(arith.CmpIPredicate.eq, arith.addi(loop.induction_variable, loop.step), end)
        func.CallOp(task, [*passed, loop.induction_variable, is_last, *place])
        scf.YieldOp([])


def _advanced(emitter: Emitter, memory: ir.Value, bytes: Expr) -> ir.Value:
    start = create("builtin.unrealized_conversion_cast", _bytes(), memory) if memory.type != _bytes() else memory
    return create("memref.view", _bytes(), start, emitter.position(bytes), emitter.position(0))


class TaskFunction(NamedTuple):
    function: func.FuncOp
    tasks: Expr
    scratch_bytes: Expr


class Lowering:
    def __init__(self, module: ir.Operation) -> None:
        self.target, self.hints = cpu_target_of(module), size_hints(module)
        self.library: dict[str, ir.Type] = {}
        self.tasks: dict[Hashable, TaskFunction] = {}  # Equal parts share their code, as Q, K and V often can.
        self.streams: dict[str, tuple[int, int]] = {}  # For a kernel, the argument that it streams first, and its step.

    def lower(self, kernel: func.FuncOp) -> None:
        body, sizes = KernelBody(kernel), len(size_arguments(kernel))
        types = [*[_flatten(argument.type) for argument in kernel.arguments], _bytes(), *_thread_types()]
        found = [first_stream(body.stages(result), body.buffer, self.target, self.hints) for result in body.results]
        streams = [stream and (body.arguments[stream[0]].arg_number, stream[1]) for stream in found]
        if first := next(filter(None, streams), None):
            self.streams[kernel.name.value] = first
        lowered = _function(kernel.name.value, types, kernel)
        arguments, scratch = list(lowered.arguments), []
        memory_of = {tensor: arguments[memory.arg_number] for tensor, memory in body.arguments.items()}.__getitem__
        for number, result in enumerate(body.results):
            if is_external_call(call := result.owner.operation):
                if result.result_number == 0:
                    with ir.InsertionPoint.at_block_terminator(lowered.entry_block):
                        self.library |= write_external_call(call, memory_of, arguments[:sizes], arguments[-3:])
                continue
            stages, op = body.stages(result), graph.producer(result, *LINE_KERNELS, "sparse_matmul")
            if not stages and not op:
                raise IRError(result.owner.operation, "has no kernel for CPUs")
            read = op.operands if op else [value for stage in stages for value in stage.inputs]
            tensors = [value for value in dict.fromkeys([*read, result]) if value in body.arguments]
            passed = [*arguments[:sizes], *map(memory_of, tensors), *arguments[-5:]]
            values = [*tensors, *[stage.result for stage in stages]]
            wiring = [(stage.nest, repr(stage.attributes), *map(values.index, stage.inputs)) for stage in stages]
            shared = stages[-1] if stages and "shared_rows" in stages[-1].attributes else None
            if (key := op or (*wiring, *map(body.buffer, tensors))) not in self.tasks:
                types = [*[value.type for value in passed[:-1]], element_type(DType.bool)]
                types += [ir.IndexType.get()] * 2 * bool(shared)
                task = _function(f"{kernel.name.value}_task{number}", types, lowered)
                memories = {v: Memory(task.arguments[n], body.buffer(v)) for n, v in enumerate(tensors, sizes)}
                self.tasks[key] = self._write(task, sizes, op or stages, memories)
            task, count, scratch_bytes = self.tasks[key]
            scratch.append(scratch_bytes)
            with ir.InsertionPoint.at_block_terminator(lowered.entry_block):
                emitter = Emitter(1, arguments[:sizes])
                if following := next(filter(None, streams[number + 1 :]), None):
                    passed[-5] = _advanced(emitter, arguments[following[0]], emitter.define(passed[-2]) * following[1])
                _share_out(emitter, task, count, passed, shared)
        set_attributes(lowered.operation, scratch_bytes=upper_bound(scratch))
        kernel.erase()

    def _write(
        self, task: func.FuncOp, sizes: int, part: graph.Op | list[Generic], memories: dict[ir.Value, Memory]
    ) -> TaskFunction:
        arguments = list(task.arguments)
        ahead, scratch, status, number, is_last, *place = arguments[sizes + len(memories) :]
        with ir.InsertionPoint.at_block_terminator(task.entry_block):
            emitter = Emitter(lane_count(self.target), arguments[:sizes], status)
            emitter.ahead = ahead, is_last
            if isinstance(part, graph.Op) and part.name == "sparse_matmul":
                sparse = SparseTask(part, self.target)
                sparse.write(memories, arguments[:sizes], scratch, number)
                count, scratch_bytes = sparse.count, sparse.scratch_bytes
            elif isinstance(part, graph.Op):
                write_line_task(emitter, part, memories, number)
                count, scratch_bytes = line_task_count(part, emitter.lanes), ZERO
            else:
                team = Team(emitter, *place) if place else None
                scratch_bytes = write_task(emitter, part, memories, scratch, number, self.target, self.hints, team)
                count = Tasks(part, self.target).count
        self.library |= emitter.library
        return TaskFunction(task, count, scratch_bytes)


def _lower_calls(function: func.FuncOp, streams: dict[str, tuple[int, int]]) -> None:
    types = _thread_types()
    extra = add_arguments(function, types, [ir.DictAttr.get({})] * len(types))
    calls, fixed = calls_in(function), set(function.arguments)
    weights = [
        (number, weight, streams[call.callee][1])
        for number, call in enumerate(calls)
        if call.callee in streams and (weight := call.operation.operands[streams[call.callee][0]]) in fixed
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
            operands.append(create("builtin.unrealized_conversion_cast", _bytes(), ahead))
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
        _lower_calls(function, lowering.streams)
    drop_tensor_declarations(module)
    for name, signature in lowering.library.items():
        func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(module.regions[0].blocks[0]))
