"""Gives each entry point the calling convention that runtime/cpu.py describes.

@main(call)                       checks the workspace, and starts the threads on:
@main_thread(team, thread, n)     the kernels in order, on addresses, with a barrier between waves
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mlir import ir
from mlir.dialects import arith, func, llvm, scf

from aicomp.dialects.body import constant_value, create
from aicomp.dialects.function import operations, size_arguments
from aicomp.dialects.types import from_attribute, get_attribute, set_attributes, to_size
from aicomp.passes.cpu.emitter import Emitter
from aicomp.passes.lower.calls import arguments, entry_points, kernel_functions
from aicomp.passes.lower.plan_memory import ALIGNMENT
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.runtime.cpu import Word
from aicomp.symbolic import Expr, Size, round_up, upper_bound
from aicomp.target import CpuTarget

SPINS = 2000  # About 50 us. A thread that has waited longer gives its core away, in case another thread needs it.
# What the threads of a call share, in bytes. The barrier's count has cache lines of its own.
CALL, STATUS, ARRIVALS, TEAM_BYTES = 0, 8, 128, 256
PAGE = 4096  # Prefetchers stay within one, so threads that are a page apart leave each other alone.


def _pointer() -> ir.Type:
    return llvm.PointerType.get()


def _i64() -> ir.Type:
    return ir.IntegerType.get_signless(64)


def _advance(pointer: ir.Value, bytes: ir.Value | int) -> ir.Value:
    dynamic, static = ([], [bytes]) if isinstance(bytes, int) else ([arith.index_cast(_i64(), bytes)], [-(2**31)])
    return llvm.getelementptr(_pointer(), pointer, dynamic, static, ir.IntegerType.get_signless(8), None)


def _word(call: ir.Value, number: int, type: ir.Type) -> ir.Value:
    address = _advance(call, 8 * number)
    return (
        arith.index_cast(type, llvm.load(_i64(), address))
        if isinstance(type, ir.IndexType)
        else llvm.load(type, address)
    )


def _as_memref(pointer: ir.Value, type: ir.Type) -> ir.Value:
    """Kernels use nothing of a flat memref's descriptor but its pointer."""
    descriptor = llvm.mlir_zero(ir.Type.parse("!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"))
    return create("builtin.unrealized_conversion_cast", type, llvm.insertvalue(descriptor, pointer, [1]))


@contextmanager
def _function(name: str, types: list[ir.Type], results: list[ir.Type], **options: str) -> Iterator[list[ir.Value]]:
    function = func.FuncOp(name, (types, results), **options)
    with ir.InsertionPoint(function.add_entry_block()):
        yield list(function.arguments)


@contextmanager
def _branch(block: ir.Block) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


def _is_ok(team: ir.Value) -> ir.Value:
    status = llvm.load(ir.IntegerType.get_signless(32), _advance(team, STATUS))
    return arith.cmpi(arith.CmpIPredicate.eq, status, constant_value(0, status.type))


def _build_barrier(target: CpuTarget) -> None:
    """The count of arrivals only grows: barrier `n` opens at `n` times the number of threads."""
    i32, index = ir.IntegerType.get_signless(32), ir.IndexType.get()
    func.FuncOp("sched_yield", ([], [i32]), visibility="private")
    with _function("barrier", [_pointer(), index], [], visibility="private") as (arrivals, goal):
        llvm.atomicrmw(llvm.AtomicBinOp.add, arrivals, constant_value(1, _i64()), llvm.AtomicOrdering.acq_rel)
        loop = scf.WhileOp([index], [constant_value(0, index)])
        with ir.InsertionPoint(block := loop.before.blocks.append(index)):
            arrived = llvm.load(_i64(), arrivals, alignment=8, ordering=llvm.AtomicOrdering.acquire)
            scf.ConditionOp(
                arith.cmpi(arith.CmpIPredicate.ult, arith.index_cast(index, arrived), goal), [block.arguments[0]]
            )
        with ir.InsertionPoint(block := loop.after.blocks.append(index)):
            patient = scf.IfOp(
                arith.cmpi(arith.CmpIPredicate.ult, block.arguments[0], constant_value(SPINS, index)), has_else=True
            )
            with _branch(patient.then_block):
                if target.is_arm:  # Hint 1 is `yield`.
                    llvm.call_intrinsic(None, "llvm.aarch64.hint", [constant_value(1, i32)], [], [])
                else:
                    llvm.call_intrinsic(None, "llvm.x86.sse2.pause", [], [], [])
            with _branch(patient.else_block):
                func.CallOp([i32], "sched_yield", [])
            scf.YieldOp([arith.addi(block.arguments[0], constant_value(1, index))])
        func.ReturnOp([])


def _build_clock() -> None:
    """Thread 0 notes the time as it reaches each kernel, which costs a few nanoseconds."""
    with _function("read_clock", [_pointer(), ir.IndexType.get()], [], visibility="private") as (slot, thread):
        with _branch(scf.IfOp(arith.cmpi(arith.CmpIPredicate.eq, thread, constant_value(0, thread.type))).then_block):
            llvm.store(llvm.call_intrinsic(_i64(), "llvm.readcyclecounter", [], [], []), slot)
        func.ReturnOp([])


def _calls(entry: func.FuncOp) -> list[ir.Operation]:
    return [op for op in operations(entry.entry_block) if op.name == "func.call"]


def _clock_bytes(entry: func.FuncOp) -> int:
    return int(round_up(8 * (len(_calls(entry)) + 1), ALIGNMENT))


def _read_sizes(entry: func.FuncOp, call: ir.Value) -> tuple[Emitter, list[ir.Value]]:
    sizes = [_word(call, len(Word) + number, size.type) for number, size in enumerate(size_arguments(entry))]
    return Emitter(1, sizes), sizes


def _build_thread(entry: func.FuncOp, name: str, shared_bytes: Expr, thread_bytes: Expr) -> None:
    index = ir.IndexType.get()
    with _function(name, [_pointer(), _i64(), _i64()], [], visibility="private") as (team, *numbers):
        thread, threads = [arith.index_cast(index, number) for number in numbers]
        call = llvm.load(_pointer(), _advance(team, CALL))
        emitter, sizes = _read_sizes(entry, call)
        clock, prepared = [_word(call, word, _pointer()) for word in (Word.WORKSPACE, Word.PREPARED)]
        workspace = _advance(clock, _clock_bytes(entry))
        scratch = _advance(clock, emitter.position(shared_bytes + emitter.define(thread) * thread_bytes))
        marks = from_attribute(entry.arg_attrs)
        *_, scratch_argument, status_argument, _, _ = entry.arguments
        fixed = [_as_memref(scratch, scratch_argument.type), _as_memref(_advance(team, STATUS), status_argument.type)]
        passed = set(arguments(entry, "input", "weight", "output"))

        def address(buffer: ir.Value) -> ir.Value:
            if isinstance(buffer, ir.OpResult) and buffer.owner.name == "builtin.unrealized_conversion_cast":
                return address(buffer.owner.operands[0])
            if isinstance(buffer, ir.OpResult):
                return _advance(workspace, emitter.position(to_size(get_attribute(buffer.owner.operation, "offset"))))
            if buffer in passed:
                return _word(call, len(Word) + buffer.arg_number, _pointer())
            return _advance(prepared, emitter.position(marks[buffer.arg_number]["aicomp.prepared"]))

        wave = barriers = 0
        for number, op in enumerate(calls := _calls(entry)):
            if wave != (wave := get_attribute(op, "wave", number)) and get_attribute(entry.operation, "parallel", True):
                barriers += 1
                func.CallOp([], "barrier", [_advance(team, ARRIVALS), arith.muli(threads, emitter.position(barriers))])
            func.CallOp([], "read_clock", [_advance(clock, 8 * number), thread])
            buffers = [_as_memref(address(flat), flat.type) for flat in list(op.operands)[len(sizes) : -4]]
            rank = thread  # A kernel's only task goes to the thread of rank 0.
            if owner := get_attribute(op, "thread", 0):
                rank = arith.xori(thread, arith.remui(emitter.position(owner), threads))
                rank = arith.minui(rank, emitter.position(1))
            # A call that fails leaves its inputs as they were.
            with _branch(scf.IfOp(_is_ok(team)).then_block) if get_attribute(op, "overwrites") else nullcontext():
                func.CallOp(
                    [], op.attributes["callee"].value, [*sizes, *buffers, *fixed, rank, threads], loc=op.location
                )
        func.CallOp([], "read_clock", [_advance(clock, 8 * len(calls)), thread])
        func.ReturnOp([])


def _build_launch(entry: func.FuncOp, name: str, worker: str, shared_bytes: Size, thread_bytes: Size) -> None:
    index, signature = ir.IndexType.get(), ir.FunctionType.get([_pointer(), _i64(), _i64()], [])
    with _function(name, [_pointer()], [_i64()]) as (call,):
        emitter, _ = _read_sizes(entry, call)
        zero, one = constant_value(0, _i64()), constant_value(1, _i64())
        team = llvm.alloca(_pointer(), constant_value(TEAM_BYTES // 8, _i64()), _i64())
        for offset, value in ((CALL, call), (STATUS, zero), (ARRIVALS, zero)):
            llvm.store(value, _advance(team, offset))
        threads = _word(call, Word.THREADS, _i64()) if get_attribute(entry.operation, "parallel", True) else one
        needed = emitter.position(emitter.define(arith.index_cast(index, threads)) * thread_bytes + shared_bytes)
        enough = arith.cmpi(arith.CmpIPredicate.sle, needed, _word(call, Word.WORKSPACE_BYTES, index))
        with _branch(scf.IfOp(enough).then_block):
            alone = scf.IfOp(arith.cmpi(arith.CmpIPredicate.sle, threads, one), has_else=True)
            with _branch(alone.then_block):
                func.CallOp([], worker, [team, zero, one])
            with _branch(alone.else_block):
                parallel = ir.FunctionType.get([signature, _pointer(), _i64()], [])
                start = create("builtin.unrealized_conversion_cast", parallel, _word(call, Word.PARALLEL, _pointer()))
                func.CallIndirectOp([], start, [func.constant(signature, worker), team, threads])
        status = arith.extui(_i64(), llvm.load(ir.IntegerType.get_signless(32), _advance(team, STATUS)))
        func.ReturnOp([arith.select(enough, status, arith.subi(zero, arith.index_cast(_i64(), needed)))])


@define_pass
def build_entry(module: ir.Operation) -> None:
    """Make @main and @prepare callable from C: one call, one parallel region, and a status."""
    scratch = {
        name: to_size(get_attribute(k.operation, "scratch_bytes", 0)) for name, k in kernel_functions(module).items()
    }
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        for entry in entry_points(module):
            name, callees = entry.name.value, [op.attributes["callee"].value for op in _calls(entry)]
            shared = round_up(to_size(get_attribute(entry.operation, "workspace_bytes", 0)) + _clock_bytes(entry), PAGE)
            own = round_up(upper_bound(scratch[callee] for callee in callees), PAGE)
            _build_thread(entry, f"{name}_thread", shared, own)
            _build_launch(entry, name, f"{name}_thread", shared, own)
            set_attributes(module, **{f"{name}_bytes": (shared, own)})
            entry.erase()
        _build_clock()
        _build_barrier(cpu_target_of(module))
