"""
    func @kernel_0(%x: memref<4x8xf32, #layout>, ...) { linalg.generic {aicomp.tile = ...} }

becomes

    func @kernel_0_task0(%x: memref<?xf32>, ..., %scratch, %status, %task) { affine.for { vector.load ... } }
    func @kernel_0(%x: memref<?xf32>, ..., %scratch, %status, %thread, %threads) { a loop over this thread's tasks }

It decides nothing: it obeys the attributes that the passes before it wrote. Each entry point gains those last four
arguments, and is then what one thread runs.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func, scf

from aicomp.dialects import graph
from aicomp.dialects.body import create
from aicomp.dialects.context import IRError
from aicomp.dialects.function import size_arguments, size_hints
from aicomp.dialects.types import set_attributes
from aicomp.dtypes import DType
from aicomp.passes.cpu.emitter import Emitter, flat_memref
from aicomp.passes.cpu.line_kernels import LINE_KERNELS, line_task_count, write_line_task
from aicomp.passes.cpu.task_writer import Memory, Tasks, write_task
from aicomp.passes.cpu.vectors import lane_count
from aicomp.passes.lower.calls import add_arguments, calls_in, entry_points, kernel_functions
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.symbolic import Expr, upper_bound
from aicomp.target import CpuTarget


def _flatten(type: ir.Type) -> ir.Type:
    return flat_memref(DType(str(type.element_type))) if isinstance(type, ir.MemRefType) else type


def _thread_types() -> list[ir.Type]:
    """Scratch memory, the status, this thread's number and the number of threads."""
    return [flat_memref(DType.int8), flat_memref(DType.int32), ir.IndexType.get(), ir.IndexType.get()]


def _function(name: str, types: Sequence[ir.Type], before: func.FuncOp) -> func.FuncOp:
    function = func.FuncOp(name, (types, []), visibility="private", ip=ir.InsertionPoint(before))
    func.ReturnOp([], ip=ir.InsertionPoint(function.add_entry_block()))
    return function


def _share_out(emitter: Emitter, task: func.FuncOp, count: Expr, arguments: list[ir.Value]) -> None:
    *passed, thread, threads = arguments
    number, team = emitter.define(thread), emitter.define(threads)
    first, end = [
        emitter.integer("divui", emitter.position(count * (number + side) + team - 1), threads) for side in (0, 1)
    ]
    loop = scf.ForOp(first, end, emitter.position(1))
    with emitter.inside(loop.body):
        func.CallOp(task, [*passed, loop.induction_variable])
        scf.YieldOp([])


def _lower_kernel(kernel: func.FuncOp, target: CpuTarget, hints: Sequence[int], library: dict[str, ir.Type]) -> None:
    body, name, sizes = KernelBody(kernel), kernel.name.value, len(size_arguments(kernel))
    types = [_flatten(argument.type) for argument in kernel.arguments] + _thread_types()
    lowered = _function(name, types, kernel)
    scratch, lanes = [], lane_count(target)
    for number, result in enumerate(body.results):
        stages, op = body.stages(result), graph.producer(result, *LINE_KERNELS)
        if not stages and not op:
            raise IRError(result.owner.operation, "has no kernel for CPUs")
        task = _function(f"{name}_task{number}", types[:-1], lowered)
        arguments = list(task.arguments)
        memories = {value: Memory(arguments[m.arg_number], body.buffer(value)) for value, m in body.arguments.items()}
        with ir.InsertionPoint.at_block_terminator(task.entry_block):
            emitter = Emitter(lanes, arguments[:sizes], arguments[-2])
            if op:
                write_line_task(emitter, op, memories, arguments[-1])
            else:
                scratch.append(write_task(emitter, stages, memories, arguments[-3], arguments[-1], target, hints))
            library |= emitter.library
        with ir.InsertionPoint.at_block_terminator(lowered.entry_block):
            arguments = list(lowered.arguments)
            count = line_task_count(op, lanes) if op else Tasks(stages, target).count
            _share_out(Emitter(lanes, arguments[:sizes]), task, count, arguments)
    set_attributes(lowered.operation, scratch_bytes=upper_bound(scratch))
    kernel.erase()


def _lower_calls(function: func.FuncOp) -> None:
    types = _thread_types()
    extra = add_arguments(function, types, [ir.DictAttr.get({})] * len(types))
    for call in calls_in(function):
        old = call.operation
        with ir.InsertionPoint(old), old.location:
            operands = [
                create("builtin.unrealized_conversion_cast", flat, value)
                if (flat := _flatten(value.type)) != value.type
                else value
                for value in old.operands
            ]
            ir.Operation.create(
                "func.call", [], [*operands, *extra], {name: old.attributes[name] for name in old.attributes}
            )
        old.erase()


@define_pass
def tile_and_vectorize(module: ir.Operation) -> None:
    """Turn each kernel into affine loops around vector register tiles."""
    target, hints = cpu_target_of(module), size_hints(module)
    library: dict[str, ir.Type] = {}
    for kernel in kernel_functions(module).values():
        _lower_kernel(kernel, target, hints, library)
    for function in entry_points(module):
        _lower_calls(function)
    for name, signature in library.items():
        func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(module.regions[0].blocks[0]))
