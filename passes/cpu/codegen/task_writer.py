"""One task of a kernel: its stages, each on the part that is needed, then its tile of the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, Protocol

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.context import IRError
from aicomp.dialects.linalg import Generic
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, Tensor
from aicomp.passes.cpu.assign_layouts import Arrangement
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.passes.cpu.codegen.nest_writer import NestWriter
from aicomp.passes.cpu.codegen.segments import UNBOUNDED, NestSchedule, Range, static_range
from aicomp.passes.cpu.codegen.teamwork import Team, is_shared
from aicomp.passes.cpu.costs import spans
from aicomp.passes.cpu.costs.reach import last_iterations
from aicomp.passes.cpu.costs.register_tiles import Vectorised
from aicomp.passes.cpu.costs.spans import Span, Stage
from aicomp.passes.cpu.costs.vectors import NO_LANES
from aicomp.passes.lower.plan_memory import Lifetime, pack
from aicomp.symbolic import ONE, ZERO, Expr, Quotient, Shape, Size, Variable, ceil_divide, expr, product, unflatten
from aicomp.target import CpuTarget


class Memory:
    """A flat memref that holds a tensor, or the part of it from `origin` on."""

    def __init__(self, memref: ir.Value, buffer: Buffer, origin: Shape | None = None) -> None:
        self.memref, self.buffer, self.origin = memref, buffer, origin or (ZERO,) * buffer.tensor.rank

    def at(self, index: Shape) -> Expr:
        return self.buffer.at(position - start for position, start in zip(index, self.origin, strict=True))

    def load(self, operand: int, index: Sequence[Size]) -> Scalar:
        """An element, where the memref has that number among the emitter's."""
        return scalar.load(operand, self.buffer.tensor.dtype, [self.at(tuple(map(expr, index)))])


class TaskArguments(NamedTuple):
    """What the function for one task is given."""

    emitter: Emitter
    sizes: Sequence[ir.Value]
    memories: Mapping[ir.Value, Memory]
    scratch: ir.Value
    number: ir.Value
    team: Team | None


class TaskWriter(Protocol):
    """Cuts one result of a kernel into `count` tasks."""

    @property
    def count(self) -> Expr: ...

    @property
    def shared(self) -> Scalar | None:
        """When the threads work on one task together, if ever."""

    @property
    def grows(self) -> bool:
        """Whether later tasks take longer."""

    def write(self, given: TaskArguments) -> Expr:
        """Writes one task, and gives the bytes of scratch memory that it uses."""


class Tasks:
    """How the stages behind one result of a kernel are cut into tasks."""

    def __init__(self, generics: Sequence[Generic], target: CpuTarget) -> None:
        numbers, root = {generic.result: number for number, generic in enumerate(generics)}, generics[-1]
        self.shape, self.most = root.nest.type.shape, root.attributes.get("task", [-1])
        if len(self.most) != len(self.shape) or min(self.most, default=0) < 0:
            raise IRError(root.operation, "needs `aicomp.task`, with a size for each axis: run fuse-kernels first")
        self.stages = [
            Stage(Vectorised.of(generic, target), tuple(numbers.get(value, -1) for value in generic.inputs))
            for generic in generics
        ]
        self.sizes = spans.task_sizes(self.stages, self.most, lambda size: size)
        self.grid = [ceil_divide(n, size) if size else expr(1) for n, size in zip(self.shape, self.sizes, strict=True)]
        self.count = product(self.grid)

    def cuts(self, emitter: Emitter, task: ir.Value) -> tuple[list[Span], dict[tuple[Expr, int], Expr]]:
        """One task's part of the result; and, by start and size, the spans that are shorter in this call."""
        cuts, lengths = [], {}
        positions = unflatten(emitter.define(task, self.count), self.grid)
        for position, count, size, most, extent in zip(
            positions, self.grid, self.sizes, self.most, self.shape, strict=True
        ):
            if count == 1:
                cuts.append(spans.whole(extent))
            elif size == most:
                cuts.append(Span(emitter.define(emitter.position(position), count) * most, most, most))
            else:
                unit = spans.row_unit(self.stages)
                cuts.append(
                    Span(emitter.define(emitter.position(position * (size // unit)), UNBOUNDED) * unit, most, unit)
                )
                lengths[cuts[-1].start, most] = size
        return cuts, lengths


def first_stream(
    generics: Sequence[Generic], buffers: Callable[[ir.Value], Buffer], target: CpuTarget, hints: Sequence[int]
) -> tuple[ir.Value, int] | None:
    """The first tensor that the stages stream, and how many bytes after one thread the next starts to read it."""
    number = next((n for n, generic in enumerate(generics) if "prefetch" in generic.attributes), None)
    if number is None:
        return None
    tasks, nest, operand = Tasks(generics, target), generics[number].nest, generics[number].attributes["prefetch"]
    grid, sizes = ([expr(size).evaluate(hints) for size in part] for part in (tasks.grid, tasks.sizes))
    second = unflatten(expr(ceil_divide(math.prod(grid), target.threads) % math.prod(grid)), grid)
    cuts = [Span(at * size, size or math.inf, size) for at, size in zip(second, sizes, strict=True)]
    loops = spans.loop_spans(nest, spans.stage_spans(tasks.stages, cuts)[number])
    buffer = buffers(value := generics[number].inputs[operand])
    start = buffer.at(span.start for span in spans.operand_spans(nest, operand, loops))
    return value, max(start.evaluate(hints), 0) * buffer.tensor.dtype.bytes


class NestTasks:
    """The tasks of a result that is made of loop nests."""

    def __init__(self, stages: Sequence[Generic], target: CpuTarget, hints: Sequence[int]) -> None:
        self._stages, self._tasks, self._hints = stages, Tasks(stages, target), hints
        self.count, self.grows = self._tasks.count, any(stage.reach is not None for stage in stages)
        self.shared = is_shared(stages[-1]) if "shared_rows" in stages[-1].attributes else None

    def write(self, given: TaskArguments) -> Expr:
        return _write_task(given, self._stages, self._tasks, self._hints)


def _write_task(given: TaskArguments, stages: Sequence[Generic], tasks: Tasks, hints: Sequence[int]) -> Expr:
    emitter, _, memories, scratch, task, team = given
    cuts, lengths = tasks.cuts(emitter, task)
    needed = spans.stage_spans(tasks.stages, cuts)
    base = ZERO
    if team:
        lengths, base = {key: team.task_rows(stages[-1], size) for key, size in lengths.items()}, team.scratch_offset()

    buffers = [_local_buffer(stage, part, emitter.lanes) for stage, part in zip(stages[:-1], needed, strict=False)]
    last_reads = {source: number for number, stage in enumerate(tasks.stages) for source in stage.sources}
    offsets, total = pack({n: Lifetime(buffer.bytes, n, last_reads[n]) for n, buffer in enumerate(buffers)}, hints)
    memories = dict(memories)
    for number, buffer in enumerate(buffers):
        dtype = buffer.tensor.dtype
        view = emitter.view(scratch, dtype, base + offsets[number], buffer.bytes // dtype.bytes)
        memories[stages[number].result] = Memory(view, buffer, tuple(span.start for span in needed[number]))

    def length_of(span: Span, extent: Expr) -> Expr:
        return lengths.get((span.start, span.size), _size(span, extent))

    def last_row(number: int, axis: int) -> Expr | None:
        span = needed[number][axis]
        return span.start + length_of(span, stages[number].nest.extents[axis]) - 1 if span.start else None

    for stage, part, lasts in zip(stages, needed, last_iterations(tasks.stages, last_row), strict=True):
        with stage.operation.location, emitter.scope():
            extents = stage.nest.extents
            ranges = [range_of(emitter, span, length_of(span, n), n) for span, n in zip(part, extents, strict=False)]
            ranges += map(static_range, extents[len(part) :])
            for axis, ends in lasts.items():
                ranges[axis] = _stopped(emitter, ranges[axis], ends)
            if team and buffers:
                team.meet()
            _write_stage(emitter, stage, team.share(stage, ranges) if team else ranges, memories)
    if team and buffers:
        team.meet()
    return total


def _size(span: Span, extent: Expr) -> Expr:
    return extent if math.isinf(span.size) else expr(int(span.size))


def _local_buffer(stage: Generic, part: Sequence[Span], lanes: int) -> Buffer:
    tensor = stage.nest.type
    arrangement = Arrangement(**stage.attributes.get("arrangement", {"order": tuple(range(tensor.rank))}))
    if (minor := arrangement.minor) != NO_LANES and part[minor].step % lanes:  # The part starts inside a block.
        arrangement = Arrangement((*[axis for axis in arrangement.order if axis != minor], minor))
    return arrangement.buffer(Tensor(tuple(map(_size, part, tensor.shape)), tensor.dtype), lanes)


def range_of(emitter: Emitter, span: Span, size: Expr, extent: Expr) -> Range:
    """The iterations of the span that lie inside the tensor."""
    start = span.start
    inside = (extent - start - size).is_nonnegative()
    if start.is_nonnegative() and inside:
        return static_range(size)._replace(start=start)
    first, end = emitter.position(start), emitter.position(start + size)
    end = end if inside else emitter.integer("minsi", end, emitter.position(extent))
    if not start.is_nonnegative():
        first = emitter.integer("maxsi", first, emitter.position(0))
    length = emitter.integer("maxsi", emitter.integer("subi", end, first), emitter.position(0))
    lengths = None
    if extent.is_constant and (starts := _values(start)):
        lengths = frozenset(max(0, min(n + int(size), int(extent)) - max(n, 0)) for n in starts)
    if not start.is_nonnegative():
        step = int(span.step) or 1
        start = emitter.define(emitter.integer("divui", first, emitter.position(step)), UNBOUNDED) * step
    return Range(start, emitter.define(length, size + 1), lengths)


def _values(position: Expr) -> list[int]:
    """Those that it takes from task to task; none if they are not known."""
    counter, *others = position.variables or [Variable("l", 0, ONE)]
    count = int(counter.extent) if counter.extent and counter.extent.is_constant and not others else 0
    return [position.evaluate({counter.number: n}) for n in range(count if count != UNBOUNDED else 0)]


def _stopped(emitter: Emitter, span: Range, lasts: frozenset[Expr]) -> Range:
    """Without the iterations after the greatest of `lasts`."""
    counts = sorted((last + 1 - span.start for last in lasts), key=lambda count: count.key)
    most = reduce(partial(emitter.integer, "maxsi"), map(emitter.position, [*counts, ZERO]))
    length, lengths = emitter.integer("minsi", most, emitter.position(span.length)), None
    if span.lengths and all(values := [*map(_values, counts)]):
        lengths = frozenset(max(0, min(n, whole)) for some in values for n in some for whole in span.lengths)
    return Range(span.start, emitter.define(length, max(lengths) + ONE if lengths else UNBOUNDED), lengths)


def _within(position: Expr, loops: Sequence[Variable], ranges: Sequence[Range]) -> Expr:
    """Without the divisions that come to the same all over the ranges, as when a task has one sample of a batch."""

    def divisions(value: Expr) -> int:
        return sum(isinstance(atom, Quotient) and not atom.variables.isdisjoint(loops) for atom in value.atoms)

    for loop, span in zip(loops, ranges, strict=False):
        if span.lengths and loop in position.variables and divisions(position):
            step = Variable("r", 0, expr(max(*span.lengths, 1)))
            simpler = position.substitute({loop: span.start + step.expr}).substitute({step: loop.expr - span.start})
            position = min(position, simpler, key=divisions)
    return position


def _write_stage(
    emitter: Emitter, stage: Generic, ranges: Sequence[Range], memories: Mapping[ir.Value, Memory]
) -> None:
    nest, attributes = stage.nest, stage.attributes
    operands, result = [memories[value] for value in stage.inputs], memories[stage.result]

    def flatten(node: Scalar) -> Scalar | None:
        if node.op != "load":
            return None
        index = tuple(_within(position, nest.loops, ranges) for position in node.data.index)
        return scalar.load(node.data.operand, node.dtype, [operands[node.data.operand].at(index)], *node.args)

    lanes, tile, order = attributes.get("lanes", NO_LANES), attributes.get("tile", ()), attributes.get("loops", ())
    fits = (
        len(tile) == len(nest.extents) > lanes
        and sorted(order) == list(range(nest.type.rank))
        and min(tile, default=1) > 0
    )
    if not fits or (lanes != NO_LANES and tile[lanes] % emitter.lanes):
        raise IRError(
            stage.operation, "needs `aicomp.loops`, and an `aicomp.tile` of whole vectors: run fuse-kernels first"
        )
    emitter.memories = [operand.memref for operand in operands]
    schedule = NestSchedule(lanes, tile, order, attributes.get("prefetch"))
    NestWriter(emitter, nest.transform(flatten), schedule, ranges, result.memref, result.at(nest.type.index)).write()
