"""Chooses, over the whole graph, the loop that each nest's vectors run along: `aicomp.lanes`.

That is the layout decision too, since a nest writes its result contiguously along its lanes: NHWC is a
convolution with lanes along its filters. Each choice costs what the nest's best register tile costs, plus a
conversion wherever a producer and a consumer disagree. The conversions that remain become copy nests, which
are packed weights if their source is constant.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions
from aicomp.dialects.linalg import Generic, read_nest, write_nest
from aicomp.dialects.nest import Nest, copy_nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, set_attributes, type_of
from aicomp.passes.cpu.costs.register_tiles import DEEP, GATHER, Vectorised, best_tiles, shuffle_cycles, slides
from aicomp.passes.cpu.costs.vectors import NO_LANES, follows_axis, lane_count, lane_pattern, lane_stride, minor_axis
from aicomp.passes.decisions import Decisions, name_of
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.symbolic import CACHE_SIZE, product
from aicomp.target import PACKING_LIMIT, CpuTarget

TRANSPOSE = 6.0  # Cycles for each vector of a copy that changes the contiguous axis.
PACKING = 0.03  # A second copy of a weight has to gain this share of its contraction's time.
STRIDED = 0.3  # What a contraction loses when each step of its innermost loop is to a distant line.
PART_FILLED = 0.15  # What vectors along a symbolic size lose in calls where it is small.
WEIGHT_RATE = 6.0  # Bytes per cycle that one core draws from memory.
REUSE = 24  # Rows that must share a panel of an input for packing it on each call to pay.
BRIEF = 1 << 22  # Steps of a reduction, which take a few milliseconds at most.
RIVAL = 1.3  # A choice that costs more than this times the best is not worth measuring.
ANY_AXIS = -1  # The minor axis of a tensor that is written one element at a time.


class Reading(NamedTuple):
    cycles: float
    copy_along: int | None = None  # The minor axis of the copy to read instead.
    is_stage: bool = False  # Whether each task makes its own part of that copy.


@dataclass(frozen=True)
class Choice:
    """One nest under one choice of lanes."""

    vectorised: Vectorised
    hints: tuple[int, ...]
    may_pack: bool

    @property
    def arithmetic(self) -> float:
        nest, lanes = self.vectorised.nest, self.vectorised.lanes
        cycles = best_tiles(self.vectorised, tuple(extent.evaluate(self.hints) for extent in nest.extents))[1]
        return cycles * (1 + PART_FILLED * bool(nest.factors and lanes >= 0 and not nest.extents[lanes].is_constant))

    @property
    def minor(self) -> int:
        return ANY_AXIS if self.vectorised.reduces_lanes else self.vectorised.lanes


def _convert(choice: Choice, elements: int, accesses: int, axis: int | None) -> Reading:
    """The cheaper of a transposing copy, and touching the elements one by one."""
    copying = TRANSPOSE * elements / lane_count(choice.vectorised.target) + 50
    if choice.vectorised.nest.is_view:
        return Reading(min(copying, GATHER * accesses))
    return Reading(copying, axis) if axis is not None and copying < GATHER * accesses else Reading(GATHER * accesses)


def _read_windows(choice: Choice, load: Scalar, source: Buffer | int) -> Reading | None:
    """Unless a convolution's many channels lie side by side, each step takes a new line from the L2 cache."""
    nest, index, channel = choice.vectorised.nest, load.data.index, choice.vectorised.nest.index[-1]
    depth, axis = nest.extents[-1].evaluate(choice.hints), index.index(channel) if channel in index else None
    if axis is None or depth <= DEEP or not any(slides(nest, position) for position in index):
        return None
    if (source.at(index).stride(nest.loops[-1]) == 1) if isinstance(source, Buffer) else source in (axis, ANY_AXIS):
        return Reading(0)
    elements = nest.operands[load.data.operand].size.evaluate(choice.hints)
    options = Reading(STRIDED * choice.arithmetic), _convert(choice, elements, elements, axis)
    return min(options, key=lambda reading: reading.cycles)


@lru_cache(CACHE_SIZE)
def _read(choice: Choice, load: Scalar, source: Buffer | int, is_constant: bool) -> Reading:
    """What a load costs beyond the ideal, from a buffer with a fixed layout or with the given minor axis."""
    nest, lanes, width = choice.vectorised.nest, choice.vectorised.lanes, lane_count(choice.vectorised.target)
    is_factor = bool(nest.factors) and load in nest.term_loads
    offset = source.at(load.data.index) if isinstance(source, Buffer) else None
    steps = [loop for loop in nest.loops[nest.type.rank :] if loop.extent != 1]
    stride = offset.stride(steps[-1]) if offset is not None and is_factor and steps else None
    distant = stride is not None and stride.evaluate(choice.hints) > 8 * width and not choice.vectorised.reduces_lanes
    if choice.vectorised.broadcasts(load):
        if is_factor and not is_constant and (windows := _read_windows(choice, load, source)) is not None:
            return windows
        return Reading(STRIDED * choice.arithmetic * distant)
    loop, axes = nest.loops[lanes], nest.axes_of(load)
    axis = minor_axis(load.data.index, nest.operands[load.data.operand].shape, loop, width)
    if axis is None or any(lanes in nest.axes_of(arg) for arg in load.args):
        return Reading(0)  # It is a gather, which is already part of the arithmetic.
    position = load.data.index[axis]
    contiguous = source in (axis, ANY_AXIS) if offset is None else follows_axis(offset, position, loop, width)
    iterations = product(nest.extents if load in nest.term_loads else nest.type.shape).evaluate(choice.hints)
    elements = nest.operands[load.data.operand].size.evaluate(choice.hints)
    reuse = product(size for n, size in enumerate(nest.type.shape) if n not in axes).evaluate(choice.hints)
    if contiguous and not distant:
        return Reading(0)
    if is_constant and (choice.may_pack or len(steps) > 1) and not load.args and elements <= 4 * iterations:
        return Reading(PACKING * choice.arithmetic + 1, axis)
    if contiguous:
        # A weight that must not be held twice is packed a panel at a time.
        return Reading(elements / width, axis, is_constant) if reuse >= REUSE else Reading(STRIDED * choice.arithmetic)
    if is_constant and is_factor:
        return Reading(GATHER * iterations)
    pattern = None if offset is None else lane_pattern(offset, loop, width)
    shuffling = [Reading(shuffle_cycles(pattern, 1) * iterations / width)] if pattern else []
    return min([_convert(choice, elements, iterations, axis), *shuffling], key=lambda reading: reading.cycles)


@lru_cache(CACHE_SIZE)
def _write(choice: Choice, destination: Buffer) -> Reading:
    """The same for a result that the caller lays out."""
    nest, width = choice.vectorised.nest, lane_count(choice.vectorised.target)
    if choice.minor == ANY_AXIS or lane_stride(destination.offset, nest.loops[choice.minor], width) == 1:
        return Reading(0)
    elements = nest.type.size.evaluate(choice.hints)
    if nest.is_view:
        return Reading(GATHER * elements)
    return _convert(choice, elements, elements, _contiguous_loop(copy_nest(nest.type), destination))


def _contiguous_loop(view: Nest, source: Buffer | int) -> int | None:
    """The loop of a copy that walks along its source."""
    index = view.body.data.index
    position = source.at(index) if isinstance(source, Buffer) else index[source] if index else None
    return next((loop.number for loop in view.loops if position is not None and position.terms.get((loop,)) == 1), None)


def _key(nest: Nest) -> str:
    return f"lanes {name_of([nest])}"


def _follows(generic: Generic) -> bool:
    """Whether it is to take its operands as they come, and have no say in their layout."""
    return "aicomp.follows" in generic.operation.attributes


def may_pack(flow: Dataflow) -> bool:
    """Whether the weights are few enough to be held twice."""
    sizes = [flow.measure(type_of(value).size) * type_of(value).dtype.bytes for value in flow.weights]
    return sum(sizes) <= PACKING_LIMIT


class Chooser:
    def __init__(self, flow: Dataflow, target: CpuTarget, propagates: bool, decisions: Decisions) -> None:
        self.flow, self.target, self.may_pack = flow, target, may_pack(flow)
        self.chosen: dict[Generic, Choice] = {}
        # Forwards, the best cost of everything up to each choice; backwards, the choice that suits the consumers.
        self.costs: dict[Generic, dict[Choice, float]] = {}
        for generic in flow.generics:
            costs = {choice: self._cost(generic, choice, propagates) for choice in self._choices(generic)}
            least = min(costs.values())
            if generic.nest.factors and decisions.schedule is not None:
                rivals = [choice.vectorised.lanes for choice, cost in costs.items() if cost < RIVAL * least]
                options = ["free", *rivals] if len(rivals) > 1 else ["free"]
                lanes = decisions.choose(partial(_key, generic.nest), options)
                costs = {choice: cost for choice, cost in costs.items() if lanes in ("free", choice.vectorised.lanes)}
            self.costs[generic] = {choice: cost - least for choice, cost in costs.items()}
        for generic in reversed(flow.generics):
            readers = self._leaders(generic.result) if propagates and generic.result not in flow.fixed else []
            self.chosen[generic] = min(
                self.costs[generic],
                key=lambda choice: (
                    self.costs[generic][choice]
                    + sum(self._edge(reader, self.chosen[reader], generic.result, choice.minor) for reader in readers)
                ),
            )
        for generic in filter(_follows, flow.generics):
            found = {
                value: flow.fixed.get(value) or self.chosen[flow.producers[value]].minor for value in generic.inputs
            }
            self.chosen[generic] = min(
                self.costs[generic],
                key=lambda c: c.arithmetic + sum(self._edge(generic, c, *each) for each in found.items()),
            )

    def _leaders(self, value: ir.Value) -> list[Generic]:
        return [reader for reader in self.flow.consumers[value] if not _follows(reader)]

    def _choices(self, generic: Generic) -> list[Choice]:
        nest, unroll = generic.nest, generic.attributes.get("unroll", ())
        loops = [n for n, extent in enumerate(nest.extents) if extent != 1 and unroll[n : n + 1] in ((), (1,))]
        if "lanes" in generic.attributes:
            loops = [generic.attributes["lanes"]]
        return [
            Choice(Vectorised(nest, lanes, self.target, unroll), self.flow.hints, self.may_pack)
            for lanes in loops[::-1] or [NO_LANES]
        ]

    def _edge(self, reader: Generic, choice: Choice, value: ir.Value, source: Buffer | int) -> float:
        loads = [load for load in reader.nest.loads if reader.inputs[load.data.operand] == value]
        return max(_read(choice, load, source, self._is_packable(reader, value)).cycles for load in loads)

    def _is_packable(self, reader: Generic, value: ir.Value) -> bool:
        return value in self.flow.constants and reader.result not in self.flow.constants and self.flow.prepares

    def _cost(self, generic: Generic, choice: Choice, propagates: bool) -> float:
        flow = self.flow
        weights = [type_of(value) for value in generic.inputs if value in flow.constants and generic.nest.factors]
        streaming = sum(flow.measure(weight.size) * weight.dtype.bytes for weight in weights) / WEIGHT_RATE
        cost = max(choice.arithmetic, streaming + 0.1 * choice.arithmetic)
        if generic.result in flow.fixed:
            cost += _write(choice, flow.fixed[generic.result]).cycles
        for value in generic.inputs:
            if value in flow.fixed:
                cost += self._edge(generic, choice, value, flow.fixed[value])
            elif propagates:
                share = max(len(self._leaders(value)), 1) * (1e9 if value in flow.constants else 1)
                earlier = self.costs[flow.producers[value]].items()
                cost += min(regret / share + self._edge(generic, choice, value, c.minor) for c, regret in earlier)
        return cost

    def apply(self) -> None:
        flow = self.flow
        sources: dict[ir.Value, Buffer | int] = dict(flow.fixed)
        copies: dict[tuple[ir.Value, int], ir.Value] = {}
        rewritten, lookups = [], self._prepared_tables()
        for generic in flow.generics:
            choice, inputs, moved = self.chosen[generic], list(generic.inputs), {}
            for load in generic.nest.loads:
                value = inputs[load.data.operand]
                _, axis, is_stage = _read(choice, load, sources[value], self._is_packable(generic, value))
                if axis is not None:
                    if is_stage or (value, axis) not in copies:
                        with ir.InsertionPoint(generic.operation), generic.operation.location:
                            copies[value, axis] = self._copy(value, sources[value], axis).result
                    packed = copies.pop((value, axis)) if is_stage else copies[value, axis]
                    if is_stage:
                        set_attributes(packed.owner.operation, stage=True)
                    moved[load] = scalar.load(len(inputs), load.dtype, load.data.index, *load.args)
                    inputs.append(packed)
            set_attributes(generic.operation, lanes=choice.vectorised.lanes)
            if generic.nest.is_view and generic.result not in flow.constants:
                self._unroll_transpose(generic, choice.minor, sources[inputs[0]])
            if self._is_brief_preparation(generic):
                set_attributes(generic.operation, unroll=[1] * generic.nest.type.rank)
            if moved:
                rewritten.append((generic, moved, inputs))
            destination = flow.fixed.get(generic.result)
            if destination and (axis := _write(choice, destination).copy_along) is not None:
                readers = [use for use in generic.result.uses if use.owner.name == "func.return"]
                if readers:
                    with ir.InsertionPoint.after(generic.operation), generic.operation.location:
                        copy = self._copy(generic.result, choice.minor, axis)
                    readers[0].owner.operands[readers[0].operand_number] = copy.result
                    destination = None
            sources[generic.result] = destination or choice.minor
        for generic, moved, inputs in reversed(rewritten):
            nest = generic.nest.transform(moved.get)
            generic.replace(Nest(nest.type, tuple(map(type_of, inputs)), nest.body, nest.reduction), inputs, flow.sizes)
        for (value, _), copy in copies.items():
            if value in lookups:
                self._share(value, read_nest(copy.owner.operation))

    def _is_brief_preparation(self, generic: Generic) -> bool:
        """Whether it is a reduction that runs only once, and too briefly to repay compiling a large tile."""
        nest, flow = generic.nest, self.flow
        is_plain = nest.reduction is not None and not nest.factors and "unroll" not in generic.attributes
        return is_plain and generic.result in flow.constants and flow.measure(product(nest.extents)) <= BRIEF

    def _prepared_tables(self) -> set[ir.Value]:
        """Those that a contraction reads, and anything else only by indices from data, as a tied embedding does."""
        flow, tables = self.flow, set()
        for value in flow.constants - flow.weights - flow.escaping:
            reads = [
                (load, reader.nest.factors and load in reader.nest.term_loads)
                for reader in flow.consumers[value]
                for load in reader.nest.loads
                if reader.inputs[load.data.operand] == value
            ]
            others = [load for load, is_factor in reads if not is_factor]
            if len(reads) - 1 == len(others) > 0 and all(load.args for load in others):
                tables.add(value)
        return tables

    def _share(self, table: ir.Value, copy: Generic) -> None:
        """Looking a few rows up in the packed copy is slower, and spares keeping the table twice."""
        for part in reversed(copy.parts):
            part.move_after(table.owner)
        table.replace_all_uses_except(copy.result, copy.operation)

    def _copy(self, value: ir.Value, source: Buffer | int, axis: int) -> Generic:
        copy = write_nest(copy_nest(type_of(value)), [value], self.flow.sizes, lanes=axis)
        if value not in self.flow.constants:
            self._unroll_transpose(copy, axis, source)
        return copy

    def _unroll_transpose(self, view: Generic, lanes: int, source: Buffer | int) -> None:
        """A square tile lets a copy load along one axis and store along the other."""
        along, width = _contiguous_loop(view.nest, source), lane_count(self.target)
        if along not in (None, lanes) and lanes != NO_LANES and self.flow.measure(view.nest.extents[along]) >= 4:
            set_attributes(view.operation, unroll=[width if n == along else 1 for n in range(view.nest.type.rank)])


@define_pass
def choose_lanes(module: ir.Operation) -> None:
    """Choose each nest's vector loop, and so each tensor's contiguous axis; add the copies that this needs."""
    propagates = is_enabled(module, "propagate-layouts") and is_enabled(module, "joint")
    decisions = Decisions(module)
    for function in functions(module):
        Chooser(Dataflow(function), cpu_target_of(module), propagates, decisions).apply()
    decisions.save()
