"""Runs a model in eval mode as inference even though autograd is on, and computes gradients only if asked."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aicomp.frontend import devices
from aicomp.frontend.plan import Code, Runner

# Calls a graph on its inputs, with autograd.
Recompute = Callable[[Callable[..., Any], list[Any]], Any]


class Sources(NamedTuple):
    """Where the gradient of one result goes."""

    place: int
    inputs: tuple[bool, ...]
    results: tuple[int, ...]  # The places of the other results that it is made from.


class _Call(NamedTuple):
    deferred: "Deferred"
    recompute: Recompute
    inputs: list[Any]
    versions: list[int]  # Of the weights.
    results: list[Any]


@dataclass(frozen=True)
class Deferred:
    """Dynamo's graph as Python, to run again when gradients are wanted."""

    source: str  # It defines `forward(self, stand_ins, *inputs)`.
    scope: dict[str, Any]
    owner: Any  # Its `self`, which has its subgraphs, or None.
    weights: tuple[int, ...]  # The positions of the weights among its inputs.
    sources: tuple[Sources, ...]  # For each result that has a gradient, after those that it is made from.
    casts: dict[str, torch.dtype]  # Autocast's type, for each kind of device on which it was on.

    def around(self, code: Code, recompute: Recompute) -> Code:
        def bind(weights: Sequence[Tensor]) -> Runner:
            infer = code.bind(weights)

            def run(*others: Any) -> Any:
                with torch.no_grad():
                    results = list(infer(*others))
                # The caller may overwrite an input that eager PyTorch would not have saved.
                inputs = [value.clone() if isinstance(value, Tensor) else value for value in others]
                for position, weight in zip(self.weights, weights, strict=True):
                    inputs.insert(position, weight)
                call = _Call(self, recompute, inputs, _versions(weights), results)
                for sources in self.sources:
                    reached = [*compress(inputs, sources.inputs), *(results[place] for place in sources.results)]
                    results[sources.place] = _Recomputed.apply(call, sources, *reached)
                return results

            return run

        return Code(bind, code.report, code.launchers)

    def run_again(self, inputs: list[Any], recompute: Recompute) -> Any:
        exec(compile(self.source, "<aicomp graph>", "exec"), scope := dict(self.scope))
        with ExitStack() as stack:
            for kind in devices.KINDS:
                if kind in self.casts or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, self.casts.get(kind), enabled=kind in self.casts))
            return recompute(scope["forward"], [self.owner, *inputs])


def _versions(weights: Sequence[Tensor]) -> list[int]:
    return [0 if weight.is_inference() else weight._version for weight in weights]


class _Recomputed(torch.autograd.Function):
    """One result, as a step of its own to autograd. It saves nothing but the inputs and the results that it reads."""

    @staticmethod
    def forward(context: Any, call: _Call, sources: Sources, *reached: Tensor) -> Any:
        context.how = *call[:-1], sources  # Having autograd save every weight for every result would be slow.
        context.save_for_backward(*(call.results[place] for place in sources.results))
        context.set_materialize_grads(False)
        return call.results[sources.place].detach()  # Autograd forbids writing to a view that a custom function made.

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        (deferred, recompute, inputs, versions, sources), needed = context.how, context.needs_input_grad[2:]
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        if _versions([inputs[position] for position in deferred.weights]) != versions:
            raise RuntimeError("a weight that the gradient needs has been modified by an inplace operation")
        is_higher_order, is_reached = torch.is_grad_enabled(), [*sources.inputs, *[True] * len(sources.results)]
        with torch.enable_grad():
            values = [*inputs, *context.saved_tensors]
            # With aliases, their own hooks run once, and the history of one is no path to another.
            values = [it.view_as(it) if reached else it for it, reached in zip(values, is_reached, strict=True)]
            inputs, earlier = values[: len(sources.inputs)], values[len(sources.inputs) :]
            results = deferred.run_again([dict(zip(sources.results, earlier, strict=True)), *inputs], recompute)
        wanted = [*compress(compress(values, is_reached), needed)]
        found = iter(
            torch.autograd.grad(
                results[sources.place], wanted, gradient, create_graph=is_higher_order, allow_unused=True
            )
        )
        return None, None, *[next(found) if need else None for need in needed]
