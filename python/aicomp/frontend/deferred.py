"""Runs a model in eval mode as inference even though autograd is on, and computes gradients only if asked."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import devices
from aicomp.frontend.plan import Code, Runner

# Calls a graph on its inputs, with autograd.
Recompute = Callable[[Callable[..., Any], list[Any]], Any]


@dataclass(frozen=True)
class Deferred:
    """Dynamo's graph as Python, to run again when gradients are wanted."""

    source: str  # It defines `forward(self, *inputs)`.
    scope: dict[str, Any]
    owner: Any  # Its `self`, which has its subgraphs, or None.
    weights: tuple[int, ...]  # The positions of the weights among its inputs.
    is_differentiable: tuple[bool, ...]  # For each result.
    casts: dict[str, torch.dtype]  # Autocast's type, for each kind of device on which it was on.

    def around(self, code: Code, recompute: Recompute) -> Code:
        def bind(weights: Sequence[Tensor]) -> Runner:
            infer = code.bind(weights)

            def run(*others: Any) -> Any:
                inputs = list(others)
                for position, weight in zip(self.weights, weights, strict=True):
                    inputs.insert(position, weight)
                return _Recomputed.apply((self, recompute), lambda: infer(*others), *inputs)

            return run

        return Code(bind, code.report, code.launchers)

    def run_again(self, inputs: list[Any], recompute: Recompute) -> Any:
        exec(compile(self.source, "<aicomp graph>", "exec"), scope := dict(self.scope))
        with ExitStack() as stack:
            for kind in devices.KINDS:
                if kind in self.casts or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, self.casts.get(kind), enabled=kind in self.casts))
            return recompute(scope["forward"], [self.owner, *inputs])


class _Recomputed(torch.autograd.Function):
    """Saves nothing but the inputs."""

    @staticmethod
    def forward(context: Any, how: tuple[Deferred, Recompute], infer: Callable[[], Any], *inputs: Any) -> Any:
        context.how = how
        context.numbers = {place: value for place, value in enumerate(inputs) if not isinstance(value, Tensor)}
        context.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
        context.set_materialize_grads(False)
        # Autograd forbids writing to a view that a custom function made.
        results = [result.detach() if isinstance(result, Tensor) else result for result in infer()]
        others = [result for result, wanted in zip(results, how[0].is_differentiable, strict=True) if not wanted]
        context.mark_non_differentiable(*[result for result in others if isinstance(result, Tensor)])
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        (deferred, recompute), needed = context.how, context.needs_input_grad[2:]
        given = [place for place, gradient in enumerate(gradients) if gradient is not None]
        if not given:
            return (None,) * len(context.needs_input_grad)
        is_higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [context.numbers.get(place, saved) for place, saved in enumerate(context.saved_tensors)]
            # With aliases, the inputs' own hooks run once, and one input's history is no path to another.
            inputs = [value.view_as(value) if need else value for value, need in zip(inputs, needed, strict=True)]
            results = deferred.run_again(inputs, recompute)
        found = iter(
            torch.autograd.grad(
                [results[place] for place in given],
                [value for value, need in zip(inputs, needed, strict=True) if need],
                [gradients[place] for place in given],
                create_graph=is_higher_order,
                allow_unused=True,
            )
        )
        return None, None, *[next(found) if need else None for need in needed]
