"""Corrections to AOTAutograd's joint graph, which is cut into a forward and a backward one."""

import math
import operator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch._aot_autograd import graph_capture
from torch.utils.checkpoint import CheckpointPolicy

from aicomp.frontend.capture import fakes


class ForwardRecord:
    """The forward operators as they were traced. AOTAutograd drops the unused ones, though they may have to fail."""

    def __init__(self) -> None:
        self._graph, self._owner = fx.Graph(), torch.nn.Module()

    def taken(self) -> AbstractContextManager[Any]:
        trace = graph_capture._create_graph

        def trace_and_copy(*args: Any, **kwargs: Any) -> fx.GraphModule:
            joint = self._owner = trace(*args, **kwargs)
            self._graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
            for node in joint.graph.nodes:
                if (
                    node.op != "output"
                    and "backward" not in node.meta.get("partitioner_tag", "")
                    and all(operand in copies for operand in node.all_input_nodes)
                ):
                    copies[node] = self._graph.node_copy(node, copies.__getitem__)
            return joint

        return mock.patch.object(graph_capture, "_create_graph", trace_and_copy)

    def restore_unused(self, forward: fx.GraphModule) -> None:
        """Those that cannot fail are dropped again when the graph is decomposed."""
        graph, present = forward.graph, {node.name: node for node in forward.graph.nodes}
        with graph.inserting_before(graph.output_node()):
            for node in self._graph.nodes:
                is_missing = node.name not in present and node.op != "placeholder"
                if is_missing and all(operand.name in present for operand in node.all_input_nodes):
                    if node.op == "get_attr":
                        setattr(forward, node.target, getattr(self._owner, node.target))
                    present[node.name] = graph.node_copy(node, lambda operand: present[operand.name])


def keep_random_numbers(graph: fx.Graph) -> None:
    """A checkpoint would rewind the generator and draw them again, which is slow. Attention counts as random too."""
    for node in graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def take_sizes_from_inputs(graph: fx.Graph) -> None:
    """Tracing may read the size that a forward operator was given, as in `interpolate`, off that result's gradient."""
    inputs = graph.find_nodes(op="placeholder")
    symbols = {node.meta["val"].node.expr: node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        source, size = node.all_input_nodes[0], node.meta["val"]
        if source.name.startswith("tangents") and isinstance(size, torch.SymInt):
            needed = sorted(size.node.expr.free_symbols, key=str)
            if all(symbol in symbols for symbol in needed):
                text = f"lambda {', '.join(map(str, needed))}: {fakes.python_source(size.node.expr)}"
                node.target, node.args = _evaluate, (text, *map(symbols.get, needed))


def _evaluate(formula: str, *sizes: Any) -> Any:
    return eval(formula, {"math": math, "torch": torch})(*sizes)
