"""Decides how one of Dynamo's graphs will run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from aicomp.frontend import progress
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.planner import describe, make_plan
from aicomp.frontend.capture.retrace import fake_value, placeholders, retrace
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code, Plan, Runner
from aicomp.frontend.report import Fallback, Report, user_line


def needs_gradients(module: fx.GraphModule) -> bool:
    """Whether autograd would record the graph's results, or what it writes to its inputs."""
    outputs = [fake_value(node) for node in module.graph.output_node().all_input_nodes]
    inputs = [fake_value(node) for node in placeholders(module)]
    return any(map(fakes.is_recorded, outputs)) or any(map(fakes.was_written_under_autograd, inputs))


def plan_graph(module: fx.GraphModule, weights: Sequence[int], options: Options, inputs_overlap: bool) -> Plan:
    progress.stage("decomposing")
    traced = retrace(module, inputs_overlap)
    progress.stage("generating code")
    return make_plan(traced, weights, options, inputs_overlap)


def first_line(module: fx.GraphModule) -> str:
    return user_line(next((node.stack_trace for node in module.graph.nodes if node.stack_trace), None))


def describe_inputs(module: fx.GraphModule, weights: Sequence[int]) -> str:
    values = [fake_value(node) for position, node in enumerate(placeholders(module)) if position not in weights]
    return ", ".join(describe(value) for value in values if isinstance(value, Tensor))


def in_pytorch(module: fx.GraphModule, weights: Sequence[int], fallback: Fallback) -> Code:
    return Code(binding(module.forward, weights), lambda: Report(fallbacks=[fallback]))


def binding(function: Runner, positions: Sequence[int]) -> Any:
    """`Code.bind` for a function of all the graph's inputs."""

    def bind(weights: Sequence[Tensor]) -> Runner:
        def run(*others: Any) -> Sequence[Any]:
            inputs = list(others)
            for position, weight in zip(positions, weights, strict=True):
                inputs.insert(position, weight)
            return function(*inputs)

        return run

    return bind


def gradient_fallback(module: fx.GraphModule) -> Fallback:
    advice = "for compiled inference, call it under torch.no_grad() or torch.inference_mode()"
    return Fallback("a call that needs gradients", first_line(module), advice)
