"""
    t = transpose(x); y = sum(t * w); z = relu(y + b)      becomes      z[i] = relu(sum_k(x[k, i] * w[k]) + b[i])

A producer moves into the bodies of its consumers if that costs less than a trip through memory: always for a
view, or when each element is needed once (which covers diamonds), and otherwise when it is cheap. A reduction
takes the elementwise ops that follow it as its epilogue.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.context import merge_locations
from aicomp.dialects.function import functions
from aicomp.dialects.linalg import Generic
from aicomp.dialects.nest import Nest, Reduction, loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import compose, loops, type_of
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.work import SIMPLE, work
from aicomp.passes.registry import define_pass, is_enabled, target_of
from aicomp.symbolic import CACHE_SIZE, Shape, product
from aicomp.target import CudaTarget

ROUND_TRIP = 8.0  # Cycles to store a vector to the L2 cache and load it again.
TABLE_SIZE = 1 << 18  # A constant mask up to this size is quicker to read than to compute.
CHANNELS, LAUNCH_WORK = 1 << 14, 40  # On a GPU, so many numbers of so many cycles are not worth a launch.
MAX_NODES = 160  # Past this, a body spills registers and takes LLVM long.


class Site(NamedTuple):
    """A place where a tensor is read, in the loops of a nest that stays."""

    root: Generic
    at: Shape
    in_term: bool
    is_indirect: bool = False  # Whether the index comes from data.


@dataclass
class Cone:
    """A map together with the producers that only it reads."""

    work: float
    streams: int  # The tensors of its own size that it loads.
    follows_reduction: bool


@lru_cache(CACHE_SIZE)
def _node_count(nest: Nest) -> int:
    return sum(node.op not in ("constant", "total") for node in scalar.walk(*nest.roots)) - nest.is_view


def _is_anchor(generic: Generic) -> bool:
    """Whether it needs its own loops, which only an epilogue can share."""
    return generic.nest.reduction is not None or "aicomp.unroll" in generic.operation.attributes


def only_moves(nest: Nest) -> bool:
    return all(node.op in ("load", "guard", "holds", "arith.andi", "constant") for node in scalar.walk(nest.body))


class Planner:
    """Decides, from the results back to the inputs, which nests stay."""

    def __init__(self, flow: Dataflow, module: ir.Operation) -> None:
        self.flow, self.is_for_gpu = flow, isinstance(target_of(module), CudaTarget)
        self.epilogues, self.duplicates = is_enabled(module, "epilogues"), is_enabled(module, "duplicate-producers")
        self.cones: dict[Generic, Cone] = {}
        self.from_indices: dict[ir.Value, float] = defaultdict(lambda: math.inf)  # The work, if no memory is read.
        self.sites: dict[ir.Value, dict[Site, None]] = defaultdict(dict)
        self.nodes: dict[Generic, int] = {}  # For each nest that stays, the size of its body so far.
        self.anchors: dict[Generic, Generic] = {}  # The reduction that each one holds.
        self.members: dict[Generic, list[Generic]] = defaultdict(list)
        for generic in flow.generics:
            self.cones[generic] = self._cone(generic)
            if not generic.nest.reduction:
                inputs = sum(self.from_indices[value] for value in generic.inputs)
                self.from_indices[generic.result] = work(generic.nest.body) + inputs
        for generic in reversed(flow.generics):
            self._place(generic)

    def _cone(self, generic: Generic) -> Cone:
        nest, flow = generic.nest, self.flow
        if _is_anchor(generic):
            return Cone(0, 1, self.epilogues)
        cone = Cone(work(nest.body), 0, False)
        for load in nest.loads:
            value, source = generic.inputs[load.data.operand], nest.operands[load.data.operand]
            whole = flow.measure(source.size) >= flow.measure(nest.type.size)
            if whole and value in flow.producers and value not in flow.escaping and len(flow.consumers[value]) == 1:
                inner = self.cones[flow.producers[value]]
                aligned = source.shape == nest.type.shape and load.data.index == nest.type.index
                cone.follows_reduction |= inner.follows_reduction and aligned
                cone.work += 0 if inner.follows_reduction else inner.work
                cone.streams += 1 if inner.follows_reduction else inner.streams
            else:
                cone.streams += whole
        return cone

    def _place(self, generic: Generic) -> None:
        nest, sites = generic.nest, list(self.sites[generic.result])
        if generic.result in self.flow.escaping or (sites and not self._should_inline(generic, sites)):
            self.nodes[generic], sites = 0, [Site(generic, nest.type.index, False)]
        for root in dict.fromkeys(site.root for site in sites):
            self.members[root].append(generic)
        for root, at, in_term, is_indirect in sites:
            if _is_anchor(generic):
                self.anchors[root] = generic
            else:
                self.nodes[root] += _node_count(nest)
            for load in nest.term_loads:
                self.sites[generic.inputs[load.data.operand]][Site(root, load.data.index, True, bool(load.args))] = None
            for load in loads_in(nest.body):
                site = Site(
                    root, compose(load.data.index, nest.type.shape, at), in_term, is_indirect or bool(load.args)
                )
                self.sites[generic.inputs[load.data.operand]][site] = None

    def _should_inline(self, generic: Generic, sites: list[Site]) -> bool:
        nest, cone, flow = generic.nest, self.cones[generic], self.flow
        if "aicomp.stage" in generic.operation.attributes:  # It is a copy on purpose.
            return False
        if nest.is_view:
            return True
        if any(site.is_indirect for site in sites):
            return False
        if "aicomp.inline" in generic.operation.attributes:  # It widens a weight that is stored narrow.
            return True
        in_contraction = any(site.in_term and self.anchors[site.root].nest.factors for site in sites)
        is_constant = generic.result in flow.constants
        is_table = is_constant and nest.loads and flow.measure(nest.type.size) <= TABLE_SIZE
        if self.from_indices[generic.result] <= 2 * SIMPLE and not (in_contraction or is_table):
            return True
        if is_constant and (nest.reduction or cone.work) and any(s.root.result not in flow.constants for s in sites):
            return False
        roots = {site.root for site in sites}
        is_anchor = _is_anchor(generic)
        if not is_anchor and any(self.nodes[root] + _node_count(nest) > MAX_NODES for root in roots):
            return False
        if is_anchor or cone.follows_reduction:
            root, at, in_term, _ = sites[0]
            aligned = root.nest.type.shape == nest.type.shape and at == nest.type.index and not in_term
            return self.epilogues and len(sites) == 1 and aligned and not (is_anchor and root in self.anchors)
        if in_contraction and not only_moves(nest):
            return False
        if self.is_for_gpu and any(site.in_term for site in sites):
            if only_moves(nest) and len(nest.loads) == 1 and not nest.loads[0].args:
                return True  # A GPU's copies fill in the padding for nothing.
            if in_contraction:
                return False
        is_small = flow.measure(nest.type.size) <= CHANNELS and cone.work <= LAUNCH_WORK
        if self.is_for_gpu and self.duplicates and is_small and generic.result in flow.from_weights:
            return True  # As for a batch norm's factors, where they cannot be prepared.
        evaluations = sum(
            flow.measure(product(self.anchors[root].nest.extents) if in_term else root.nest.type.size)
            for root, _, in_term, _ in sites
        )
        repeats = evaluations / max(flow.measure(nest.type.size), 1) - 1
        extra = cone.work * repeats + (len(roots) - 1) * max(cone.streams - 1, 0) * ROUND_TRIP / 2
        return repeats <= 0 or (self.duplicates and extra <= ROUND_TRIP)


def _inline(flow: Dataflow, planner: Planner) -> None:
    numbers: dict[ir.Value, int] = {}  # Operands are numbered across the whole function here.
    bodies: dict[ir.Value, Scalar] = {}
    reductions: dict[Generic, Reduction | None] = {}

    def expand(generic: Generic) -> Nest:
        def change(node: Scalar) -> Scalar | None:
            if node.op != "load":
                return None
            value, at = generic.inputs[node.data.operand], node.data.index
            if value not in bodies:
                return scalar.load(numbers.setdefault(value, len(numbers)), node.dtype, at, *node.args)
            source, body = generic.nest.operands[node.data.operand], bodies[value]
            if at != source.index:
                body = scalar.substitute(body, dict(zip(loops(source.shape), at, strict=True)))
            return _with_indirects(body, node.args) if node.args else body

        return generic.nest.transform(change)

    expanded = {}
    for generic in flow.generics:
        nest = expand(generic)
        reductions[generic] = nest.reduction
        if generic in planner.nodes:
            expanded[generic] = nest
        else:
            bodies[generic.result] = nest.body

    values = list(numbers)
    types = tuple(map(type_of, values))
    for generic in reversed(flow.generics):
        members = planner.members.get(generic)
        if not members:
            generic.erase()
        elif len(members) > 1:
            anchor = planner.anchors.get(generic, generic)
            generic.operation.location = merge_locations(member.operation.location for member in reversed(members))
            nest = replace(expanded[generic], operands=types, reduction=reductions[anchor])
            generic.replace(nest, values, flow.sizes, **anchor.attributes)


def _with_indirects(view: Scalar, indirects: tuple[Scalar, ...]) -> Scalar:
    """A view's load, at an index that comes from data."""
    return scalar.load(view.data.operand, view.dtype, view.data.index, *indirects)


@define_pass
def fuse_elementwise(module: ir.Operation) -> None:
    """Inline views and cheap maps into their consumers, and give reductions their epilogues."""
    for function in functions(module):
        flow = Dataflow(function)
        _inline(flow, Planner(flow, module))
