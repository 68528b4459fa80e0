"""
    m = max(x); s = sum(exp(x - m)); y = exp(x - m) / s      becomes      y = scf.execute_region { m; s; y }

Each region is one launch. There are three kinds with more than one nest: reductions along rows with the maps around
them; products that share their left factor; and attention or scatter with the maps that feed and follow it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph, scalar
from aicomp.dialects.function import functions, is_unused, operations
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.types import type_of
from aicomp.passes.gpu.contraction import Contraction, as_contraction
from aicomp.passes.gpu.kernel import whole_function
from aicomp.passes.gpu.kernels.rows import as_rows, runs_along_rows
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.merge_siblings import MAX_PARTS
from aicomp.passes.lower.outline_kernels import layout_of
from aicomp.passes.lower.regions import enclose, yielded
from aicomp.passes.registry import define_pass, is_enabled

# Each block of 64 queries computes the keys anew. Up to this many, that costs less than a launch.
FEW_QUERIES = 128
Member = Generic | graph.Op


def _inputs(member: Member) -> list[ir.Value]:
    return member.inputs if isinstance(member, Generic) else member.operands


@dataclass(eq=False)
class Group:
    position: int  # When it runs.
    kind: str
    members: list[Member] = field(default_factory=list)
    product: Contraction | None = None


_BOUNDARIES = {
    "map": "its result is read in another order, or many times",
    "rows": "what follows does not work on the same rows",
    "product": "what follows is not elementwise in its tiles",
    "special": "it has a kernel of its own",
}


def _duplicate_views(function: func.FuncOp) -> None:
    """Give each graph op its own copy of the views and constants that it reads, so that they need no memory."""
    flow = Dataflow(function)
    for op in filter(graph.is_graph_op, operations(function.entry_block)):
        for number, operand in enumerate(op.operands):
            if (source := flow.producers.get(operand)) and (source.nest.is_view or not source.nest.loads):
                with ir.InsertionPoint(op), source.operation.location:
                    op.operands[number] = write_nest(source.nest, source.inputs, flow.sizes, **source.attributes).result
    for generic in reversed(flow.generics):
        if is_unused(generic.result):
            generic.erase()


class _Grouper:
    def __init__(self, function: func.FuncOp) -> None:
        self.flow = flow = Dataflow(function)
        self.kernel = kernel = whole_function(function)
        self.merges, self.fuses = (
            is_enabled(function.operation.parent, name) for name in ("merge-siblings", "fuse-reductions")
        )
        self.members: list[Member] = []
        for op in operations(function.entry_block)[:-1]:
            if member := graph.Op(op) if graph.is_graph_op(op) else flow.producers.get(op.result):
                self.members.append(member)
        self.order = {member.result: position for position, member in enumerate(self.members)}
        self.readers: dict[ir.Value, list[Member]] = {member.result: [] for member in self.members}
        for member in self.members:
            kernel.buffers.setdefault(kernel.number(member.result), layout_of(member.result))
            for value in _inputs(member):
                self.readers.setdefault(value, []).append(member)
        self.steps = {generic: kernel.step(generic) for generic in flow.generics}
        self.groups: dict[ir.Value, Group] = {}
        for member in self.members:
            group = self._join(member) or self._found(member)
            group.members.append(member)
            self.groups[member.result] = group
            self._pull(group, member)

    def _is_constant(self, member: Member) -> bool:
        return member.result in self.flow.constants

    def _found(self, member: Member) -> Group:
        position = self.order[member.result]
        if not isinstance(member, Generic):
            return Group(position, "special")
        if product := as_contraction(self.kernel, self.steps[member]):
            return Group(position, "product", product=product)
        return Group(position, "rows" if runs_along_rows(self.kernel, self.steps[member]) else "map")

    def _join(self, member: Member) -> Group | None:
        """An earlier kernel that can compute it too."""
        if not isinstance(member, Generic):
            return None
        product = as_contraction(self.kernel, self.steps[member])
        if product:
            relatives = [reader.result for value in member.inputs for reader in self.readers[value][:MAX_PARTS]]
        else:
            relatives = member.inputs
        for group in dict.fromkeys(self.groups[value] for value in relatives if value in self.groups):
            if all(map(self._is_constant, group.members)) != self._is_constant(member):
                continue
            sources = {self.groups[v] for v in member.inputs if v in self.groups and self._is_late(v, member)}
            if any(source.position > group.position for source in sources):
                continue
            if product and self.merges and group not in sources and _are_siblings(group, product):
                return group
            if not product and (self._fits_rows(group, member) or self._is_epilogue(group, member)):
                return group
        return None

    def _is_late(self, value: ir.Value, reader: Member) -> bool:
        return value not in self.flow.constants or self._is_constant(reader)

    def _fits_rows(self, group: Group, member: Generic) -> bool:
        if group.kind != "rows" or not self.fuses:
            return False
        members = sorted([*group.members, member], key=lambda each: self.order[each.result])
        return as_rows([self.steps[each] for each in members if isinstance(each, Generic)]) is not None

    def _is_epilogue(self, group: Group, member: Generic) -> bool:
        last, nest = group.members[-1], member.nest
        if (
            isinstance(last, Generic)
            or last.name != "attention"
            or nest.reduction
            or nest.type.shape != last.type.shape
        ):
            return False
        own = [load for load in nest.loads if member.inputs[load.data.operand] == last.result]
        is_aligned = bool(own) and all(load.data.index == nest.type.index for load in own)
        reads_no_other = not any(other.result in member.inputs for other in group.members[:-1])
        return is_aligned and reads_no_other and self._is_private(last.result, member)

    def _is_private(self, value: ir.Value, reader: Member) -> bool:
        return value not in self.flow.results and all(other is reader for other in self.readers[value])

    def _pull(self, group: Group, member: Member) -> None:
        """Take in the maps that feed a new member, where they stand alone so far."""
        for value in _inputs(member):
            source, own = self.flow.producers.get(value), self.groups.get(value)
            if not source or not own or own.kind != "map" or source.nest.reduction or own is group:
                continue
            if isinstance(member, graph.Op):
                is_cheap = source.nest.is_view or not source.nest.loads
                is_little = (
                    not self._is_constant(source)
                    and self.kernel.measure(type_of(member.input).shape[-2:][0]) <= FEW_QUERIES
                )
                is_plain = all(node.op != "check" for node in scalar.walk(source.nest.body))
                fits = self._is_private(value, member) and (is_cheap or (is_little and is_plain))
            else:
                others = [self.groups[reader.result] for reader in self.readers[value] if reader.result in self.groups]
                is_unread = all(other is group or other.position > group.position for other in others)
                is_alike = self._is_constant(source) == self._is_constant(member)
                fits = is_unread and is_alike and self._fits_rows(group, source)
            if fits:
                group.members = sorted([*group.members, source], key=lambda each: self.order[each.result])
                self.groups[value] = group
                if isinstance(member, Generic):
                    self._pull(group, source)

    def enclose(self, terminator: ir.Operation) -> None:
        def time(group: Group) -> tuple[bool, int]:
            return not all(map(self._is_constant, group.members)), group.position

        for group in sorted(set(self.groups.values()), key=time):
            parts = [part for m in group.members for part in (m.parts if isinstance(m, Generic) else [m.operation])]
            results = [
                member.result
                for member in group.members
                if member.result in self.flow.results
                or any(self.groups[r.result] is not group for r in self.readers[member.result])
            ]
            constant = {} if time(group)[0] else {"constant": True}
            boundary = "" if self.flow.results >= set(results) else _BOUNDARIES[group.kind]
            _keep_inner_uses(enclose(parts, results, terminator, boundary=boundary, **constant))


def _keep_inner_uses(region: ir.Operation) -> None:
    """A row kernel may both store a tensor and go on with it."""
    for inner, outer in zip(yielded(region), region.results, strict=True):
        for user, number in [(use.owner, use.operand_number) for use in outer.uses]:
            ancestor = user.parent
            while ancestor is not None and ancestor != region:
                ancestor = ancestor.parent
            if ancestor is not None:
                user.operands[number] = inner


def _are_siblings(group: Group, product: Contraction) -> bool:
    if not (first := group.product) or len(group.members) == MAX_PARTS or first.left is not product.left:
        return False
    shapes = [
        [(axis, part.step.nest.extents[axis]) for axis in (*part.batch, *part.rows, *part.depth)]
        for part in (first, product)
    ]
    return shapes[0] == shapes[1] and (first.batch, first.columns) == (product.batch, product.columns)


@define_pass
def group_kernels(module: ir.Operation) -> None:
    """Put the ops into regions, each of which becomes one GPU kernel."""
    for function in functions(module):
        _duplicate_views(function)
        _Grouper(function).enclose(operations(function.entry_block)[-1])
