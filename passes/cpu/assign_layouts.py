"""Lays each tensor out around the minor axis that `choose-lanes` gave it, to suit those who read it.

    tensor<1x64x56x56xf32>, lanes along axis 1      gets      n, c floordiv 16, h, w, c mod 16

`aicomp.layout` is the map to the offset in a buffer of the whole tensor. `aicomp.arrangement` is the recipe,
which applies just as well to the part of the tensor that one task keeps. A nest whose vectors read such blocks gets
`aicomp.reads_blocks`, so that a task computes it from the start of one.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache

from mlir import ir

from aicomp.dialects.function import functions
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, IndexMap, Tensor, get_attribute, set_attributes
from aicomp.passes.cpu.costs.vectors import NO_LANES, follows_axis, inner_axes, lane_count, lane_stride
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.symbolic import CACHE_SIZE, ZERO, Quotient, Shape, ceil_divide, expr, round_up

CONFLICT_BYTES = 1024  # Rows that are a multiple of this apart crowd into a few sets of the caches.


@dataclass(frozen=True)
class Arrangement:
    order: tuple[int, ...]  # The axes, outermost first.
    minor: int = NO_LANES  # An axis that is cut into blocks of one vector, which lie innermost.
    padded: tuple[int, ...] = ()  # The axes whose strides may be rounded up.

    def buffer(self, tensor: Tensor, lanes: int) -> Buffer:
        index, shape, offset, stride = list(tensor.index), list(tensor.shape), ZERO, expr(1)
        if self.minor != NO_LANES:
            offset, stride = index[self.minor] % lanes, expr(lanes)
            index[self.minor], shape[self.minor] = index[self.minor] // lanes, ceil_divide(shape[self.minor], lanes)
        for axis in reversed(self.order):
            if axis in self.padded and shape[axis] != 1 and not (lanes - 1 - stride).is_nonnegative():
                stride = round_up(stride, lanes)
                if not stride.is_constant and not (self.minor != NO_LANES and axis == self.order[-1]):
                    stride = stride // (2 * lanes) * (2 * lanes) + lanes  # An odd number of vectors.
                elif stride * tensor.dtype.bytes % CONFLICT_BYTES == 0:
                    stride += lanes
            offset, stride = offset + index[axis] * stride, stride * shape[axis]
        return Buffer(tensor, offset)


@dataclass(frozen=True)
class Reader:
    nest: Nest
    lanes: int
    at: Shape
    in_term: bool
    wanted: tuple[int, ...]  # The axes that its vectors want innermost.

    @classmethod
    def of(cls, nest: Nest, lanes: int, load: Scalar, width: int) -> "Reader":
        shape = nest.operands[load.data.operand].shape
        wanted = () if lanes == NO_LANES else inner_axes(load.data.index, shape, nest.loops[lanes], width)
        return cls(nest, lanes, load.data.index, load in nest.term_loads, wanted)

    @property
    def wanted_axis(self) -> int | None:
        return self.wanted[-1] if self.wanted else None

    @property
    def reduced_axes(self) -> list[int]:
        """The tensor's axes that the reduction's loops walk, in the order of those loops."""
        deepest = {axis: max(self.nest.axes_of(position), default=-1) for axis, position in enumerate(self.at)}
        return sorted((axis for axis in deepest if deepest[axis] >= self.nest.type.rank), key=deepest.__getitem__)

    def suits(self, buffer: Buffer, minor: int, lanes: int) -> bool:
        offset = buffer.at(self.at)
        steps = [loop for loop in self.nest.loops[self.nest.type.rank :] if loop.extent != 1]
        if self.in_term and self.nest.factors and steps and lane_stride(offset, steps[-1], lanes) is None:
            return False
        return self.wanted_axis != minor or follows_axis(offset, self.at[minor], self.nest.loops[self.lanes], lanes)


def _candidates(
    tensor: Tensor, minor: int, readers: tuple[Reader, ...], lanes: int, blocks: bool
) -> Iterator[Arrangement]:
    axes = tuple(range(tensor.rank))
    panels = [r.reduced_axes for r in readers if r.in_term and r.wanted_axis == minor and r.lanes < r.nest.type.rank]
    inner = [axis for axis in (panels[0] if panels else []) if axis != minor]
    inner = [axis for axis in axes[minor + 1 :] if axis not in inner] + inner
    outer = [axis for axis in axes[:minor] if axis not in inner]
    if any(tensor.shape[axis] != 1 for axis in inner):
        if blocks and not (lanes - 1 - tensor.shape[minor]).is_nonnegative():
            yield Arrangement((*outer, minor, *inner), minor, (*outer, minor))
        yield Arrangement((*outer, *inner, minor), padded=(*outer, inner[-1]))
        yield Arrangement((*inner, *outer, minor), padded=(inner[-1],))
    yield Arrangement((*outer, *inner, minor), padded=axes)
    yield Arrangement((*outer, *inner, minor))
    yield Arrangement((*axes[:minor], *axes[minor + 1 :], minor))
    for reader in readers:  # The axes that it takes for one, side by side.
        reduced = [axis for axis in axes if axis in reader.reduced_axes and axis != minor]
        yield Arrangement((*[axis for axis in axes if axis not in (*reduced, minor)], *reduced, minor))
        if len(wanted := reader.wanted) > 1 and reader.wanted_axis == minor:
            others = [axis for axis in axes if axis not in wanted]
            yield Arrangement((*others, *wanted), padded=tuple(others))


@lru_cache(CACHE_SIZE)
def _arrange(tensor: Tensor, minor: int, readers: tuple[Reader, ...], lanes: int, blocks: bool) -> Arrangement:
    if not 0 <= minor < tensor.rank:  # The writer does not mind.
        minor = next((axis for reader in readers if (axis := reader.wanted_axis) is not None), tensor.rank - 1)
    if not tensor.rank:
        return Arrangement(())

    def satisfied(arrangement: Arrangement) -> tuple[int, int]:
        buffer = arrangement.buffer(tensor, lanes)
        atoms = [atom for reader in readers for atom in buffer.at(reader.at).atoms if not atom.expr.is_size]
        divisions = sum(isinstance(atom, Quotient) and not atom.divisor.is_constant for atom in atoms)
        return sum(reader.suits(buffer, minor, lanes) for reader in readers), -divisions

    return max(_candidates(tensor, minor, readers, lanes, blocks), key=satisfied)


@define_pass
def assign_layouts(module: ir.Operation) -> None:
    """Give each intermediate tensor the order, blocking and padding that its readers run fastest on."""
    lanes, blocks = lane_count(cpu_target_of(module)), is_enabled(module, "blocked-layouts")
    for function in functions(module):
        flow = Dataflow(function)
        loops = {generic: get_attribute(generic.operation, "lanes", NO_LANES) for generic in flow.generics}
        for generic in flow.generics:
            tensor, buffer = generic.nest.type, flow.fixed.get(generic.result)
            if buffer is None:
                readers = [
                    (reader, Reader.of(reader.nest, loops[reader], load, lanes))
                    for reader in sorted(flow.consumers[generic.result], key=lambda reader: not reader.nest.factors)
                    for load in reader.nest.loads
                    if reader.inputs[load.data.operand] == generic.result
                ]
                arrangement = _arrange(tensor, loops[generic], tuple(reader for _, reader in readers), lanes, blocks)
                set_attributes(generic.operation, arrangement=asdict(arrangement))
                buffer = arrangement.buffer(tensor, lanes)
                for consumer, reader in readers:
                    if reader.wanted_axis == arrangement.minor and reader.lanes < reader.nest.type.rank:
                        set_attributes(consumer.operation, reads_blocks=True)
            set_attributes(generic.operation, layout=IndexMap((buffer.offset,), tensor.rank))
