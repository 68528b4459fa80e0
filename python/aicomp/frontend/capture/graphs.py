"""Decides how one of Dynamo's graphs will run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from aicomp.frontend import progress
from aicomp.frontend.capture import failures, fakes
from aicomp.frontend.capture.partition import owner
from aicomp.frontend.capture.planner import describe
from aicomp.frontend.capture.retrace import Traced, fake_value, placeholders, retrace
from aicomp.frontend.report import user_line


def needs_gradients(module: fx.GraphModule) -> bool:
    """Whether autograd would record the graph's results, or what it writes to its inputs."""
    outputs = [fake_value(node) for node in module.graph.output_node().all_input_nodes]
    inputs = [fake_value(node) for node in placeholders(module)]
    return any(map(fakes.is_recorded, outputs)) or any(map(fakes.was_written_under_autograd, inputs))


def trace_graph(module: fx.GraphModule, inputs_overlap: bool) -> Traced:
    progress.stage("decomposing")
    traced = retrace(module, inputs_overlap)
    if not inputs_overlap and failures.fails_after_changes(traced):
        traced = retrace(module, inputs_overlap=True)  # It cannot be replayed, so each write is made in its turn.
    progress.stage("generating code")
    return traced


def can_run_again(traced: Traced) -> bool:
    """Whether it has no effects, and each result has memory of its own."""
    outputs: Any = traced.graph.output_node().args[0]
    results = [owner(node) for node in outputs if isinstance(node, fx.Node)]
    are_fresh = len(set(results)) == len(results) and all(node.op != "placeholder" for node in results)
    return are_fresh and not any(node.meta.get("has_effects") for node in traced.graph.nodes)


def first_line(module: fx.GraphModule) -> str:
    return user_line(next((node.stack_trace for node in module.graph.nodes if node.stack_trace), None))


def describe_inputs(module: fx.GraphModule, weights: Sequence[int]) -> str:
    values = [fake_value(node) for position, node in enumerate(placeholders(module)) if position not in weights]
    return ", ".join(describe(value) for value in values if isinstance(value, Tensor))
