"""Corrections to AOTAutograd's joint graph, before it is cut into a forward and a backward one."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from aicomp.frontend.capture import fakes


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
