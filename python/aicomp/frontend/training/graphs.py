"""Cuts pieces out of AOTAutograd's graphs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from aicomp.frontend.capture import fakes


def bytes_of(value: Any) -> int:
    """In the call that is being compiled."""
    return math.prod(map(fakes.example_number, value.shape)) * value.element_size() if isinstance(value, Tensor) else 0


def extract(
    owner: Any, inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """The nodes as a module of their own, with `owner`'s attributes. It gives each tensor of a tuple by itself."""
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [copies[node] for node in outputs]
    is_tuple = len(results) == 1 and isinstance(results[0].meta.get("val"), tuple | list)
    graph.output(results[0] if is_tuple else tuple(results))
    return fx.GraphModule(owner, graph)
