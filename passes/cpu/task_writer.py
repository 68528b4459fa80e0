"""One task of a kernel: its stages, each on the part that is needed, then its tile of the result."""

import math
from collections.abc import Mapping, Sequence

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.body import create
from aicomp.dialects.context import IRError
from aicomp.dialects.linalg import Generic
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, Tensor
from aicomp.passes.cpu import spans
from aicomp.passes.cpu.assign_layouts import Arrangement
from aicomp.passes.cpu.emitter import Emitter, flat_memref
from aicomp.passes.cpu.nest_writer import NestWriter
from aicomp.passes.cpu.register_tiles import Vectorised
from aicomp.passes.cpu.segments import NestSchedule, Range, static_range
from aicomp.passes.cpu.spans import Span, Stage
from aicomp.passes.cpu.vectors import NO_LANES
from aicomp.passes.lower.plan_memory import Lifetime, pack
from aicomp.symbolic import ZERO, Expr, Shape, Variable, ceil_divide, expr, product, unflatten
from aicomp.target import CpuTarget


class Memory:
    """A flat memref that holds a tensor, or the part of it from `origin` on."""

    def __init__(self, memref: ir.Value, buffer: Buffer, origin: Shape | None = None) -> None:
        self.memref, self.buffer, self.origin = memref, buffer, origin or (ZERO,) * buffer.tensor.rank

    def at(self, index: Shape) -> Expr:
        return self.buffer.at(position - start for position, start in zip(index, self.origin, strict=True))


def task_grid(root: Generic) -> Shape:
    """How many tasks there are along each axis of a kernel's result."""
    shape, task = root.nest.type.shape, root.attributes.get("task")
    if task is None or len(task) != len(shape):
        raise IRError(root.operation, "needs `aicomp.task`, with a size for each axis: run fuse-kernels first")
    return tuple(ceil_divide(extent, size) if size else expr(1) for extent, size in zip(shape, task, strict=True))


def write_task(
    emitter: Emitter,
    stages: Sequence[Generic],
    memories: Mapping[ir.Value, Memory],
    scratch: ir.Value,
    task: ir.Value,
    target: CpuTarget,
    hints: Sequence[int],
) -> Expr:
    """Gives the bytes of scratch memory that it uses."""
    root, grid = stages[-1], task_grid(stages[-1])
    cuts = []
    for position, count, size, extent in zip(
        unflatten(emitter.define(task, product(grid)), grid),
        grid,
        root.attributes["task"],
        root.nest.type.shape,
        strict=True,
    ):
        start = ZERO if count == 1 else emitter.define(emitter.position(position), count) * size
        cuts.append(spans.whole(extent) if count == 1 else Span(start, size, size))
    numbers = {stage.result: number for number, stage in enumerate(stages)}
    sources = [tuple(numbers.get(value, -1) for value in stage.inputs) for stage in stages]
    needed = spans.stage_spans([*map(Stage, [Vectorised.of(stage, target) for stage in stages], sources)], cuts)

    buffers = [_local_buffer(stage, part, emitter.lanes) for stage, part in zip(stages[:-1], needed, strict=False)]
    last_reads = {source: number for number, read in enumerate(sources) for source in read}
    offsets, total = pack({n: Lifetime(buffer.bytes, n, last_reads[n]) for n, buffer in enumerate(buffers)}, hints)
    memories = dict(memories)
    for number, buffer in enumerate(buffers):
        length = emitter.position(buffer.bytes // buffer.tensor.dtype.bytes)
        view = create(
            "memref.view", flat_memref(buffer.tensor.dtype), scratch, emitter.position(offsets[number]), length
        )
        memories[stages[number].result] = Memory(view, buffer, tuple(span.start for span in needed[number]))
    for stage, part in zip(stages, needed, strict=True):
        with stage.operation.location, emitter.scope():
            _write_stage(emitter, stage, part, memories)
    return total


def _size(span: Span, extent: Expr) -> Expr:
    return extent if math.isinf(span.size) else expr(int(span.size))


def _local_buffer(stage: Generic, part: Sequence[Span], lanes: int) -> Buffer:
    tensor = stage.nest.type
    arrangement = Arrangement(**stage.attributes.get("arrangement", {"order": tuple(range(tensor.rank))}))
    if (minor := arrangement.minor) != NO_LANES and part[minor].step % lanes:  # The part starts inside a block.
        arrangement = Arrangement((*[axis for axis in arrangement.order if axis != minor], minor))
    return arrangement.buffer(Tensor(tuple(map(_size, part, tensor.shape)), tensor.dtype), lanes)


def _range(emitter: Emitter, span: Span, extent: Expr) -> Range:
    """The iterations of the span that lie inside the tensor."""
    start, size = span.start, _size(span, extent)
    inside = (extent - start - size).is_nonnegative()
    if start.is_nonnegative() and inside:
        return static_range(size)._replace(start=start)
    first, end = emitter.position(start), emitter.position(start + size)
    end = end if inside else emitter.integer("minsi", end, emitter.position(extent))
    if not start.is_nonnegative():
        first = emitter.integer("maxsi", first, emitter.position(0))
    length = emitter.integer("maxsi", emitter.integer("subi", end, first), emitter.position(0))
    lengths = None
    if (
        extent.is_constant
        and len(start.variables) <= 1
        and all(v.extent and v.extent.is_constant for v in start.variables)
    ):
        counter: Variable | None = next(iter(start.variables), None)
        starts = (
            [start.evaluate({counter.number: n}) for n in range(int(counter.extent or 0))] if counter else [int(start)]
        )
        lengths = frozenset(max(0, min(n + int(size), int(extent)) - max(n, 0)) for n in starts)
    if not start.is_nonnegative():
        step = int(span.step) or 1
        start = (
            emitter.define(emitter.integer("divui", first, emitter.position(step)), (extent + size) // step + 1) * step
        )
    return Range(start, emitter.define(length, size + 1), lengths)


def _write_stage(emitter: Emitter, stage: Generic, part: Sequence[Span], memories: Mapping[ir.Value, Memory]) -> None:
    nest, attributes = stage.nest, stage.attributes
    operands, result = [memories[value] for value in stage.inputs], memories[stage.result]

    def flatten(node: Scalar) -> Scalar | None:
        return (
            scalar.load(node.data.operand, node.dtype, [operands[node.data.operand].at(node.data.index)], *node.args)
            if node.op == "load"
            else None
        )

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
    ranges = [_range(emitter, span, extent) for span, extent in zip(part, nest.type.shape, strict=True)]
    schedule = NestSchedule(lanes, tile, order, attributes.get("prefetch"))
    NestWriter(emitter, nest.transform(flatten), schedule, ranges, result.memref, result.at(nest.type.index)).write()
