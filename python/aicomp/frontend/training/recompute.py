"""Chooses which of the forward graph's values the backward graph is given, and which it computes again.

Each operator may run in the backward graph, for the cycles that its nests take, and each value that crosses to it costs
a trip through memory. The cheapest choice is a minimum cut.
"""

import math
import operator
from collections.abc import Collection
from typing import Any

import networkx
import torch
from torch import Tensor, fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.partition import Part, partition
from aicomp.frontend.capture.planner import import_part
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import retrace
from aicomp.frontend.capture.views import SPLITS, is_view
from aicomp.frontend.training.graphs import bytes_of, extract
from aicomp.passes.cpu.costs.kernel_cost import MEMORY_RATE
from aicomp.passes.lower.estimate import estimate_cycles

_LAST_RESORT = 1e15  # Cycles: more than any graph takes.
_SOURCE, _SINK = "forward", "backward"


def choose_saved(
    graph: fx.Graph, forward: Collection[fx.Node], backward: Collection[fx.Node], weights: Collection[fx.Node]
) -> list[fx.Node]:
    """The nodes to save. Those in `forward` lead to a result, and those in `backward` cannot run before it."""
    network: Any = networkx.DiGraph()
    network.add_nodes_from([_SOURCE, _SINK])
    known: dict[str, float] = {}
    # These may not hold the same values later: the call overwrites them, or eager PyTorch would let the caller do so.
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), Tensor)]
    fleeting = _written_inputs(graph) | {x for x in inputs if x not in weights and not _is_read_later(x, forward)}

    def connect(start: Any, end: Any, cycles: float = math.inf) -> None:
        network.add_edge(start, end, **({} if math.isinf(cycles) else {"capacity": math.ceil(cycles)}))

    numbers = {node: 2 * number for number, node in enumerate(graph.nodes) if node.op != "output"}
    for node, computed in numbers.items():
        saved = computed + 1
        if node in backward or (node not in forward and node.op == "call_function" and not _is_pure(node)):
            connect(computed, _SINK)
            continue
        if node in forward or node.op == "placeholder":
            connect(_SOURCE, computed, _recomputing(node, known))
        connect(computed, saved, _LAST_RESORT if node in fleeting else _saving(node))
        for user in node.users:
            if user.op != "output":
                connect(saved, numbers[user])
    before = networkx.minimum_cut(network, _SOURCE, _SINK)[1][0]
    return [node for node, computed in numbers.items() if computed in before and computed + 1 not in before]


def _written_inputs(graph: fx.Graph) -> set[fx.Node]:
    written = [getattr(role, "mutated_input", None) for role in graph.output_node().meta.get("desc", ())]
    return {node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc", ()) in written}


def _is_read_later(node: fx.Node, forward: Collection[fx.Node]) -> bool:
    users = [
        user for user in node.users if user.op != "output" and not isinstance(user.meta.get("val"), fakes.SYMBOLIC)
    ]
    return any(_is_read_later(user, forward) if _only_views(user) else user not in forward for user in users)


def _saving(node: fx.Node) -> float:
    value = node.meta.get("val")
    if node.op == "placeholder" or isinstance(value, torch.SymInt):
        return 1
    if not isinstance(value, Tensor) or node.op == "get_attr":
        return math.inf
    # The tensor that owns the memory is saved in place of a view of it.
    return 2 * _LAST_RESORT if _only_views(node) else 2 + 2 * bytes_of(value) / MEMORY_RATE


def _only_views(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_view(source.target) or source.target in SPLITS


def _is_pure(node: fx.Node) -> bool:
    if node.target is operator.getitem or isinstance(node.meta.get("val"), fakes.SYMBOLIC):
        return True
    target: Any = node.target
    is_builtin = getattr(target, "namespace", None) in ("aten", "prims")
    return is_builtin and torch.Tag.nondeterministic_seeded not in target.tags and not target._schema.is_mutable


def _recomputing(node: fx.Node, known: dict[str, float]) -> float:
    if node.op == "get_attr":
        return 0
    if node.op == "placeholder" or not _is_pure(node) or "val" not in node.meta:  # A check gives no value.
        return math.inf
    if node.target is operator.getitem or _only_views(node) or isinstance(node.meta["val"], fakes.SYMBOLIC):
        return 0
    key = repr((node.target, fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))))
    if key not in known:
        known[key] = _cycles(node)
    return known[key]


def _cycles(node: fx.Node) -> float:
    """What only PyTorch can run is never run twice."""
    try:
        steps = partition(retrace(extract(node.graph.owning_module, node.all_input_nodes, [node], [node])).graph)
    except UntraceableError:
        return math.inf
    if not all(isinstance(step, Part) for step in steps):
        return math.inf
    return sum(estimate_cycles(import_part(step, ())[0]) for step in steps if isinstance(step, Part))
