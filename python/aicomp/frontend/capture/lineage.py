"""Which of a graph's results each of its tensors would get a gradient from, as autograd saw it while tracing."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.retrace import fake_value, placeholders


def step_of(node: fx.Node) -> Any:
    """The node of autograd's graph that takes its gradient, after any later writes to it; or None."""
    values = [value for value in fakes.tree_leaves(fake_value(node)) if isinstance(value, Tensor)]
    for value in values:
        try:
            if fakes.is_recorded(value):
                return value.grad_fn or _accumulator_of(value)
        except RuntimeError:  # It is a view that autograd would refuse, were it used again.
            pass
    return None


def _accumulator_of(leaf: Any) -> Any:
    with torch.enable_grad(), leaf.fake_mode:
        return torch.autograd.graph.get_gradient_edge(leaf).node


def steps_behind(start: Any, stops: Collection[Any] = ()) -> Iterator[Any]:
    """Those that a gradient flows through from `start`, itself included, up to and including any of `stops`."""
    seen, pending = {start}, [start]
    while pending:
        yield (step := pending.pop())
        if step is start or step not in stops:
            fresh = {before for before, _ in step.next_functions if before is not None} - seen
            seen |= fresh
            pending += fresh


def results_reached(module: fx.GraphModule) -> dict[fx.Node, frozenset[int]]:
    """An input that is written to counts as a result."""
    written = [node for node in placeholders(module) if fakes.was_written_under_autograd(fake_value(node))]
    steps = {node: step_of(node) for node in module.graph.nodes if node.op != "output"}
    found: dict[Any, set[int]] = defaultdict(set)
    for number, result in enumerate([*module.graph.output_node().all_input_nodes, *written]):
        for step in steps_behind(steps[result]) if steps[result] else ():
            found[step].add(number)
    return {node: frozenset(found[step]) for node, step in steps.items()}
