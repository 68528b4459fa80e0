"""Groups nests into kernels, and writes each kernel's schedule.

A kernel joins the kernel that post-dominates it, with whatever lies between, if the best schedule of the whole
costs less than those of the parts. The largest tensors are tried first, so that kernels end at small ones.
That is how attention's scores, or the wide middle of an MLP, never reach memory.

    aicomp.task       on a kernel's result: the tile of it that one task computes (0 for a whole axis)
    aicomp.tile       the register tile, for each loop
    aicomp.loops      the order of the parallel loops, outermost first
    aicomp.prefetch   the operand that streams from memory
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.external import is_external_call
from aicomp.dialects.function import functions, operations
from aicomp.dialects.linalg import Generic
from aicomp.dialects.nest import copy_nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import set_attributes, symbol_count, type_of
from aicomp.passes.cpu.costs.kernel_cost import ACTIVATION, GROWTH, HUGE_BYTES, WEIGHT, Schedule, best_schedules
from aicomp.passes.cpu.costs.register_tiles import Vectorised
from aicomp.passes.cpu.costs.spans import Stage
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.decisions import Decisions, name_of
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.outline_kernels import layout_of
from aicomp.passes.lower.regions import enclose
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.symbolic import ZERO, Expr, expr

MAX_STAGES = 16  # Longer chains gain little, and fewer of them turn out equal.
MAX_BETWEEN = 7  # Kernels between one and its post-dominator: as many as in a Winograd convolution and its test.
BENEFIT_OF_DOUBT = 1.01  # The model does not see threads waiting for each other, which fusion also saves.
SWELLING = 8  # The middle of an MLP or an inverted residual block grows less than this.
WORTH_OF_ROOM = 2.0  # The time that may be spent to spare a tensor which could exhaust the memory.
ALTERNATIVES, CLOSE_CALL = 8, 0.15  # For tuning: how many tiles to offer, and how near a fusion must be to a tie.
PREFETCH_BYTES = 32 << 10  # Less than this is in before a prefetch would have paid.


@dataclass(eq=False)
class Group:
    members: list[Generic]  # In order; the last gives the result.
    schedules: tuple[Schedule, ...]  # The best first.
    boundary: str = ""


def _key(kind: str, members: list[Generic]) -> str:
    return f"{kind} {name_of(member.nest for member in members)}"


class Fuser:
    def __init__(self, flow: Dataflow, module: ir.Operation) -> None:
        self.flow, self.target, self.is_joint = flow, cpu_target_of(module), is_enabled(module, "joint")
        self.decisions, self.prefetches = Decisions(module), is_enabled(module, "prefetch")
        self.positions = {generic: number for number, generic in enumerate(flow.generics)}
        self.vectorised = {generic: Vectorised.of(generic, self.target) for generic in flow.generics}
        self.groups = {generic: Group([generic], self._schedule([generic])) for generic in flow.generics}

    def _schedule(self, members: list[Generic]) -> tuple[Schedule, ...]:
        numbers = {member.result: number for number, member in enumerate(members)}

        def source(value: ir.Value) -> int:
            return numbers.get(value, WEIGHT if value in self.flow.constants else ACTIVATION)

        stages = tuple(Stage(self.vectorised[member], tuple(map(source, member.inputs))) for member in members)
        return best_schedules(stages, self.flow.hints, 1 if self.decisions.schedule is None else ALTERNATIVES)

    def fuse(self) -> None:
        flow = self.flow
        candidates = [generic for generic in reversed(flow.generics) if generic.result not in flow.constants]
        candidates.sort(key=lambda generic: -flow.measure(generic.nest.type.size))
        for _ in range(2):  # A merge can make one worthwhile that was refused before it.
            for generic in candidates:
                if (group := self.groups[generic]).members[-1] is generic:
                    group.boundary = self._merge_forwards(group)

    def _up_to_post_dominator(self, group: Group) -> list[Group] | None:
        found: list[Group] = []
        frontier = {group}
        while len(found) <= MAX_BETWEEN:
            found.append(first := min(frontier, key=lambda group: self.positions[group.members[-1]]))
            if (result := first.members[-1].result) in self.flow.escaping or not self.flow.consumers[result]:
                return None
            frontier = frontier - {first} | {self.groups[reader] for reader in self.flow.consumers[result]}
            if len(frontier) == 1:
                return [*found, *frontier]
        return None

    def _merge_forwards(self, group: Group) -> str:
        """Gives the reason if it does not."""
        if group.members[-1].result in self.flow.escaping:
            return "its result is needed outside the fused kernels"
        if (parts := self._up_to_post_dominator(group)) is None:
            return "several kernels read its result"
        members = sorted((member for part in parts for member in part.members), key=self.positions.__getitem__)
        if len(members) > MAX_STAGES:
            return f"a kernel has at most {MAX_STAGES} stages"
        if not self.is_joint and any(member.nest.factors for member in members[:-1]):
            return "a contraction ends a kernel"
        together = self._schedule(members)
        ratio = together[0].cycles / sum(part.schedules[0].cycles for part in parts)
        most = WORTH_OF_ROOM if self._swells(parts) else BENEFIT_OF_DOUBT
        gains = ratio <= most or not self.is_joint or "stage" in group.members[-1].attributes
        if not self.decisions.choose(
            partial(_key, "fuse", members), [gains, not gains][: 1 + (abs(ratio - 1) < CLOSE_CALL)]
        ):
            return "the schedule says so" if gains else f"fused with what follows, it would take {ratio:.2f}x as long"
        self.groups.update(dict.fromkeys(members, Group(members, together, parts[-1].boundary)))
        return ""

    def _swells(self, parts: list[Group]) -> bool:
        """Whether they pass on a huge tensor that dwarfs what they read, as the scores of a long sequence do."""

        def size(value: ir.Value) -> int:
            return self.flow.measure(type_of(value).size) * type_of(value).dtype.bytes

        members = [member for part in parts for member in part.members]
        read = {value for member in members for value in member.inputs} - {member.result for member in members}
        limit = max(HUGE_BYTES, SWELLING * max(map(size, read), default=0))
        return any(size(part.members[-1].result) > limit for part in parts[:-1])

    def write(self) -> None:
        for group in dict.fromkeys(self.groups.values()):
            root, keys = group.members[-1], self._write_schedule(group)
            marks: dict[str, Any] = (
                {"constant": True} if root.result in self.flow.constants else {"boundary": group.boundary}
            )
            anchor = ir.InsertionPoint.after(root.operation).ref_operation
            parts = [part for member in group.members for part in member.parts]
            enclose(parts, [root.result], anchor, **marks, **({"decisions": keys} if keys else {}))

    def _write_schedule(self, group: Group) -> list[str]:
        """Gives the keys of the decisions in it."""
        keys: list[str] = []

        def choose(kind: str, options: Sequence[Any]) -> Any:
            if group.members[-1].result in self.flow.constants:
                return options[0]
            return self.decisions.choose(partial(_key, kind, group.members), options, keys)

        by_task = {schedule.task: schedule for schedule in group.schedules}
        schedule, stages = by_task[choose("task", list(by_task))], {member.result for member in group.members}
        set_attributes(group.members[-1].operation, task=schedule.task)
        for number, (member, footprints) in enumerate(zip(group.members, schedule.footprints, strict=True)):
            nest, order = member.nest, self._memory_order(member)
            if nest.factors:
                # The larger factor is read once, by the outer loops, and the smaller stays in the cache.
                small, large = sorted(nest.factors, key=partial(self._bytes_to_stream, member, footprints))
                if choose(f"outer factor {number} of", ["larger", "smaller"]) == "smaller":
                    small, large = large, small
                order.sort(key=lambda axis: (axis not in nest.axes_of(large), axis not in nest.axes_of(small)))
                operand = nest.operand_of(large)
                if self.prefetches and footprints[operand] >= PREFETCH_BYTES and member.inputs[operand] not in stages:
                    set_attributes(member.operation, prefetch=operand)
            elif self._packs_panels(member, order, stages):
                # It goes along the rows of its source, which come from further away than its result goes.
                order.sort(key=lambda axis: axis == self.vectorised[member].lanes)
                if self.prefetches:
                    set_attributes(member.operation, prefetch=0)
            tiles = schedule.tiles[number][: ALTERNATIVES if nest.factors else 1]
            set_attributes(member.operation, tile=choose(f"tile {number} of", tiles), loops=order)
        return keys

    def _bytes_to_stream(self, product: Generic, footprints: Sequence[float], factor: Scalar) -> float:
        """Symbolic rows may be far fewer than their hint, and it is then the weight whose latency has to be hidden."""
        operand = product.nest.operand_of(factor)
        is_weight, is_symbolic = product.inputs[operand] in self.flow.constants, symbol_count(product.nest.type.shape)
        return footprints[operand] * (GROWTH if is_weight and is_symbolic else 1)

    def _packs_panels(self, generic: Generic, order: list[int], stages: set[ir.Value]) -> bool:
        nest, vectorised = generic.nest, self.vectorised[generic]
        is_copy = nest == copy_nest(nest.type) and not vectorised.unroll and generic.inputs[0] not in stages
        is_large = self.flow.measure(nest.type.size) * nest.type.dtype.bytes > self.target.l2_bytes
        long = [axis for axis in order if nest.extents[axis] != 1]
        return is_copy and is_large and generic.result not in self.flow.constants and vectorised.lanes in long[:-1]

    def _memory_order(self, generic: Generic) -> list[int]:
        """That of its result, unless it reads whole vectors for each number: then that of its largest operand."""
        nest, vectorised, width = generic.nest, self.vectorised[generic], lane_count(self.target)
        places = [(layout_of(generic.result), nest.type.index)]
        if vectorised.reduces_lanes and (loads := [load for load in nest.term_loads if not load.args]):
            largest = max(loads, key=lambda load: self.flow.measure(nest.operands[load.data.operand].size))
            value = generic.inputs[largest.data.operand]
            places.insert(0, (self.flow.fixed.get(value) or layout_of(value), largest.data.index))
        offsets, origin = [buffer.at(index) for buffer, index in places], dict.fromkeys(nest.loops, ZERO)

        def step(offset: Expr, axis: int) -> int:
            distance = width if axis == vectorised.lanes else 1
            there = origin | {nest.loops[axis]: expr(distance)}
            moved = self.flow.measure(offset.substitute(there) - offset.substitute(origin))
            return 1 if moved == distance else abs(moved)

        return sorted(range(nest.type.rank), key=lambda axis: [step(each, axis) for each in offsets], reverse=True)


@define_pass
def fuse_kernels(module: ir.Operation) -> None:
    """Group nests into kernels where the tiler's cost model gains by it, and choose every tile."""
    for function in functions(module):
        fuser = Fuser(Dataflow(function), module)
        if is_enabled(module, "fuse-reductions"):
            fuser.fuse()
        fuser.write()
        fuser.decisions.save()
        for op in operations(function.entry_block):
            if graph.is_graph_op(op) or is_external_call(op):
                anchor = ir.InsertionPoint.after(op).ref_operation
                is_constant = fuser.flow.constants.issuperset(op.results)
                marks: dict[str, Any] = (
                    {"constant": True} if is_constant else {"boundary": "it has a kernel of its own"}
                )
                enclose([op], list(op.results), anchor, **marks)
