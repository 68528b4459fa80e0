"""Cuts a graph of ATen operators into parts to compile and the calls that PyTorch makes between them.

A view belongs to no part: it is made again wherever it is used, from the tensor that owns the memory. So a part's
results never share memory, and a view that the caller gets shares memory with just what it does in eager PyTorch.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.views import is_view


@dataclass(eq=False)
class Part:
    """Nodes that become one program."""

    device: torch.device
    nodes: dict[fx.Node, None] = field(default_factory=dict)  # In order, with the views that they use.
    inputs: dict[fx.Node, None] = field(default_factory=dict)
    outputs: dict[fx.Node, None] = field(default_factory=dict)

    def extract(self) -> fx.Graph:
        """The part as a graph of its own."""
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            value = node.meta["val"]
            copies[node].meta["val"] = value if value.device == self.device else value.to(self.device)
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = fakes.new_node(graph, node.op, node.target, args, kwargs, node.name)
            copies[node].meta = node.meta
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph


def owner(node: fx.Node) -> fx.Node:
    """The node that made the memory of this one."""
    while is_view(node.target):
        node = node.all_input_nodes[0]
    return node


def partition(graph: fx.Graph) -> list[Part | fx.Node]:
    """The steps in order: parts, and nodes for PyTorch. PyTorch's views are made when a step needs them."""
    steps: list[Part | fx.Node] = []
    homes: dict[fx.Node, Part] = {}
    current: Part | None = None
    for node in graph.nodes:
        if node.op != "call_function" or is_view(node.target):
            continue
        sources = {homes.get(owner(operand)) for operand in node.all_input_nodes}
        if _runs_in_pytorch(node, homes):
            writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            if current and current not in sources and not (writes or node.meta.get("is_irreversible")):
                steps.insert(len(steps) - 1, node)  # It need not end the part.
            else:
                steps.append(node)
                current = None
            continue
        device = next(leaf.device for leaf in fakes.tree_leaves(node.meta["val"]) if isinstance(leaf, torch.Tensor))
        waits = any(homes.get(owner(view)) is current for view in _host_views(node))
        if current is None or current.device != device or waits:
            steps.append(current := Part(device))
        homes[node] = current
        _add(current, node, homes)
    _export(graph, steps, homes)
    return steps


def _runs_in_pytorch(node: fx.Node, homes: dict[fx.Node, Part]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] not in homes
    return "host" in node.meta


def _host_views(node: fx.Node) -> Iterator[fx.Node]:
    """The views that PyTorch has to make for a compiled node."""
    for operand in node.all_input_nodes:
        if is_view(operand.target):
            yield from [operand] if "host" in operand.meta else _host_views(operand)


def _add(part: Part, node: fx.Node, homes: dict[fx.Node, Part]) -> None:
    for operand in node.all_input_nodes:
        if operand in part.nodes:
            continue
        if is_view(operand.target) and "host" not in operand.meta:
            _add(part, operand, homes)
        else:
            part.inputs[operand] = None
    part.nodes[node] = None


def _export(graph: fx.Graph, steps: list[Part | fx.Node], homes: dict[fx.Node, Part]) -> None:
    """Makes an output of each value that is needed outside its part."""
    results = graph.output_node().all_input_nodes
    needed = [*results]
    for step in steps:
        needed += step.inputs if isinstance(step, Part) else step.all_input_nodes
    uses = Counter(owner(node) for node in needed)
    for node in needed:
        if part := homes.get(root := owner(node)):
            # A kernel can write a result straight in the shape of its only view.
            if node in results and uses[root] == 1 and _rearranges(node):
                _add(part, node, homes)
                part.outputs[node] = None
            else:
                part.outputs[root] = None


def _rearranges(node: fx.Node) -> bool:
    """Whether it is a view of all its owner's elements, once each."""
    value, whole = node.meta["val"], owner(node).meta["val"]
    is_whole = fakes.same_sizes([value.numel(), value.storage_offset()], [whole.numel(), 0])
    return is_whole and "host" not in node.meta and not any(_host_views(node)) and fakes.is_dense(value)
