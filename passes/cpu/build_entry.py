"""Gives each entry point the calling convention that runtime/cpu.py describes.

@main(call)                       checks the workspace, and starts the threads on:
@main_thread(team, thread, n)     the kernels in order, on addresses, with a barrier between waves, until one fails
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import arith, func, llvm, memref, scf

from aicomp.dialects.body import constant_value, create
from aicomp.dialects.control import CONTROL
from aicomp.dialects.function import operations, size_arguments
from aicomp.dialects.types import from_attribute, get_attribute, set_attributes, to_size
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.passes.cpu.codegen.teamwork import MEET, PAGE, SCRATCH_PAGES
from aicomp.passes.lower.calls import arguments, entry_points, in_order, kernel_functions, steps_in
from aicomp.passes.lower.plan_memory import ALIGNMENT
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.runtime.cpu import Word
from aicomp.symbolic import Expr, Size, round_up, upper_bound
from aicomp.target import CpuTarget

SPINS = 2000  # About 50 us. A thread that has waited longer gives its core away, in case another thread needs it.
# What the threads of a call share, in bytes. The barrier's count has cache lines of its own.
CALL, STATUS, FAILED_BEFORE, ARRIVALS, TEAM_BYTES = 0, 8, 16, 128, 256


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
    """The count of arrivals only grows: a barrier opens at the next multiple of the number of threads."""
    i32, index = ir.IntegerType.get_signless(32), ir.IndexType.get()
    func.FuncOp("sched_yield", ([], [i32]), visibility="private")
    with _function("barrier", [_pointer(), index], [], visibility="private") as (arrivals, threads):
        before = llvm.atomicrmw(llvm.AtomicBinOp.add, arrivals, constant_value(1, _i64()), llvm.AtomicOrdering.acq_rel)
        before = arith.index_cast(index, before)
        goal = arith.addi(arith.subi(before, arith.remui(before, threads)), threads)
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


def _build_start_wave() -> None:
    """A barrier that tells whether all earlier waves went well.

    Threads that share a task must hear the same, though a quick one may fail in this wave before a slow one has asked.
    """
    types, i1 = [_pointer(), ir.IndexType.get(), _i64()], ir.IntegerType.get_signless(1)
    with _function("start_wave", types, [i1], visibility="private") as (team, threads, wave):
        first, ordering = _advance(team, FAILED_BEFORE), llvm.AtomicOrdering.monotonic
        with _branch(scf.IfOp(arith.xori(_is_ok(team), constant_value(1, i1))).then_block):
            llvm.atomicrmw(llvm.AtomicBinOp.umin, first, wave, ordering)
        func.CallOp([], "barrier", [_advance(team, ARRIVALS), threads])
        failed_before = llvm.load(_i64(), first, alignment=8, ordering=ordering)
        func.ReturnOp([arith.cmpi(arith.CmpIPredicate.ult, wave, failed_before)])


def _define_meeting(declared: func.FuncOp) -> None:
    """The barrier, for the kernels whose threads share a task."""
    types = declared.type.inputs
    declared.erase()
    with _function(MEET, types, [], visibility="private") as (status, members):
        address = arith.index_cast(_i64(), memref.extract_aligned_pointer_as_index(status))
        func.CallOp([], "barrier", [_advance(llvm.inttoptr(_pointer(), address), ARRIVALS - STATUS), members])
        func.ReturnOp([])


def _build_clock() -> None:
    """Thread 0 notes the time as it reaches each kernel, which costs a few nanoseconds."""
    with _function("read_clock", [_pointer(), ir.IndexType.get()], [], visibility="private") as (slot, thread):
        with _branch(scf.IfOp(arith.cmpi(arith.CmpIPredicate.eq, thread, constant_value(0, thread.type))).then_block):
            llvm.store(llvm.call_intrinsic(_i64(), "llvm.readcyclecounter", [], [], []), slot)
        func.ReturnOp([])


def _calls(block: ir.Block) -> list[ir.Operation]:
    return [op for op in in_order(block) if op.name == "func.call"]


def _clock_bytes(entry: func.FuncOp) -> int:
    return int(round_up(8 * (len(_calls(entry.entry_block)) + 1), ALIGNMENT))


def _read_sizes(entry: func.FuncOp, call: ir.Value) -> tuple[Emitter, list[ir.Value]]:
    sizes = [_word(call, len(Word) + number, size.type) for number, size in enumerate(size_arguments(entry))]
    return Emitter(1, sizes), sizes


class _Thread:
    """Writes what each thread runs."""

    def __init__(self, entry: func.FuncOp, parameters: list[ir.Value], shared_bytes: Expr, thread_bytes: Expr) -> None:
        self.team, *numbers = parameters
        self.thread, self.threads = [arith.index_cast(ir.IndexType.get(), number) for number in numbers]
        self.call = llvm.load(_pointer(), _advance(self.team, CALL))
        self.emitter, self.sizes = _read_sizes(entry, self.call)
        self.clock, self.prepared = [_word(self.call, word, _pointer()) for word in (Word.WORKSPACE, Word.PREPARED)]
        self.workspace = _advance(self.clock, _clock_bytes(entry))
        own = self.emitter.position(shared_bytes + self.emitter.define(self.thread) * thread_bytes)
        *_, scratch, status, _, _ = entry.arguments
        self.fixed = [
            _as_memref(_advance(self.clock, own), scratch.type),
            _as_memref(_advance(self.team, STATUS), status.type),
        ]
        self.marks, self.passed = from_attribute(entry.arg_attrs), set(arguments(entry, "input", "weight", "output"))
        self.is_parallel = get_attribute(entry.operation, "parallel", True)
        self.waves = {op: get_attribute(op, "wave", n) for n, op in enumerate(steps_in(entry.entry_block))}
        self.wave, self.readings = next(iter(self.waves.values()), 0), 0
        self.goes_on = constant_value(1, ir.IntegerType.get_signless(1))
        self.conditions: dict[ir.Value, ir.Value] = {}

    def read_clock(self) -> None:
        func.CallOp([], "read_clock", [_advance(self.clock, 8 * self.readings), self.thread])
        self.readings += 1

    def write(self, block: ir.Block, is_outermost: bool = False) -> None:
        for op in operations(block):
            if op in self.waves and self.wave != self.waves[op]:
                self.wave = self.waves[op]
                self._start_wave(is_outermost)
            # A branch or a loop is timed as a whole, as if it were its first kernel.
            if is_outermost and op.name in ("func.call", *CONTROL):
                self.read_clock()
            if op.name == "func.call":
                self._kernel(op)
            elif op.name == "memref.load":
                flag = llvm.load(ir.IntegerType.get_signless(8), self._address(op.operands[0]))
                self.conditions[op.result] = arith.cmpi(arith.CmpIPredicate.ne, flag, constant_value(0, flag.type))
            elif op.name in CONTROL:
                self._control(op)
                for _ in range(sum(len(_calls(region.blocks[0])) for region in op.regions) - 1 if is_outermost else 0):
                    self.read_clock()

    def _start_wave(self, is_outermost: bool) -> None:
        if is_outermost and self.is_parallel:
            operands = [self.team, self.threads, constant_value(self.wave, _i64())]
            self.goes_on = func.CallOp([self.goes_on.type], "start_wave", operands).result
        elif is_outermost:
            self.goes_on = _is_ok(self.team)
        elif self.is_parallel:  # In a loop, the waves' numbers do not only grow.
            func.CallOp([], "barrier", [_advance(self.team, ARRIVALS), self.threads])

    def _control(self, op: ir.Operation) -> None:
        written = ir.Operation.create(op.name, [], [self.conditions[value] for value in op.operands], regions=2)
        for old, new in zip(op.regions, written.regions, strict=True):
            with self.emitter.inside(new.blocks.append()):
                self.write(old.blocks[0])
                if (terminator := operations(old.blocks[0])[-1]).name == "scf.yield":
                    scf.YieldOp([])
                else:  # After a failure, the values mean nothing, and the loop might never end.
                    scf.ConditionOp(arith.andi(self.conditions[terminator.operands[0]], _is_ok(self.team)), [])

    def _kernel(self, op: ir.Operation) -> None:
        flats = list(op.operands)[len(self.sizes) : -4]
        addresses = list(map(self._address, flats))
        if step := get_attribute(op, "ahead"):  # The last is the weight to prefetch, where this thread will start.
            addresses[-1] = _advance(addresses[-1], arith.muli(self.thread, self.emitter.position(step)))
        buffers = [_as_memref(address, flat.type) for address, flat in zip(addresses, flats, strict=True)]
        rank = self.thread  # A kernel's only task goes to the thread of rank 0.
        if owner := get_attribute(op, "thread", 0):
            rank = arith.xori(rank, arith.remui(self.emitter.position(owner), self.threads))
            rank = arith.minui(rank, self.emitter.position(1))
        operands = [*self.sizes, *buffers, *self.fixed, rank, self.threads]
        # A call that fails leaves its inputs as they were.
        with _branch(scf.IfOp(_is_ok(self.team) if get_attribute(op, "overwrites") else self.goes_on).then_block):
            func.CallOp([], op.attributes["callee"].value, operands, loc=op.location)

    def _address(self, buffer: ir.Value) -> ir.Value:
        if isinstance(buffer, ir.OpResult) and buffer.owner.name == "builtin.unrealized_conversion_cast":
            return self._address(buffer.owner.operands[0])
        if isinstance(buffer, ir.OpResult):
            offset = to_size(get_attribute(buffer.owner.operation, "offset"))
            return _advance(self.workspace, self.emitter.position(offset))
        if buffer in self.passed:
            return _word(self.call, len(Word) + buffer.arg_number, _pointer())
        return _advance(self.prepared, self.emitter.position(self.marks[buffer.arg_number]["aicomp.prepared"]))


def _build_thread(entry: func.FuncOp, name: str, shared_bytes: Expr, thread_bytes: Expr) -> None:
    with _function(name, [_pointer(), _i64(), _i64()], [], visibility="private") as parameters:
        thread = _Thread(entry, parameters, shared_bytes, thread_bytes)
        thread.write(entry.entry_block, is_outermost=True)
        thread.read_clock()
        func.ReturnOp([])


def _build_launch(entry: func.FuncOp, name: str, worker: str, shared_bytes: Size, thread_bytes: Size) -> None:
    index, signature = ir.IndexType.get(), ir.FunctionType.get([_pointer(), _i64(), _i64()], [])
    with _function(name, [_pointer()], [_i64()]) as (call,):
        emitter, _ = _read_sizes(entry, call)
        zero, one, never = (constant_value(number, _i64()) for number in (0, 1, -1))
        team = llvm.alloca(_pointer(), constant_value(TEAM_BYTES // 8, _i64()), _i64())
        for offset, value in ((CALL, call), (STATUS, zero), (FAILED_BEFORE, never), (ARRIVALS, zero)):
            llvm.store(value, _advance(team, offset))
        pages = arith.index_cast(ir.IntegerType.get_signless(32), emitter.position(thread_bytes // PAGE))
        llvm.store(pages, _advance(team, STATUS + 4 * SCRATCH_PAGES))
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
            name, callees = entry.name.value, [op.attributes["callee"].value for op in _calls(entry.entry_block)]
            shared = round_up(to_size(get_attribute(entry.operation, "workspace_bytes", 0)) + _clock_bytes(entry), PAGE)
            own = round_up(upper_bound(scratch[callee] for callee in callees), PAGE)
            _build_thread(entry, f"{name}_thread", shared, own)
            _build_launch(entry, name, f"{name}_thread", shared, own)
            set_attributes(module, **{f"{name}_bytes": (shared, own)})
            entry.erase()
        if MEET in (symbols := ir.SymbolTable(module)):
            _define_meeting(symbols[MEET].opview)
        _build_clock()
        _build_start_wave()
        _build_barrier(cpu_target_of(module))
