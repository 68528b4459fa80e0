"""Runs a model in eval mode as inference even though autograd is on, and computes gradients only if asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aicomp.differences import relative_error
from aicomp.frontend import host, private, rerun
from aicomp.frontend.plan import Code, Runner

# Calls a graph on its inputs, with autograd.
Recompute = Callable[[Callable[..., Any], list[Any]], Any]
_ROUNDINGS = 4  # Sums that threads share may come out differently.


class Sources(NamedTuple):
    """Where the gradient of one result goes."""

    place: int
    inputs: tuple[bool, ...]
    results: tuple[int, ...]  # The places of the other results that it is made from.


class _Bound(NamedTuple):
    """Inference code with its weights."""

    deferred: "Deferred"
    recompute: Recompute
    code: Code
    weights: Sequence[Tensor]
    layouts: list[Any]


class _Call(NamedTuple):
    bound: _Bound
    inputs: list[Any]
    versions: list[int]  # Of the weights.
    strides: list[Any]  # Of the other inputs, as they came.

    def require_same_weights(self, place: int, result: Tensor) -> None:
        """A write through `.data` leaves no trace, so the inference code must give the same result again."""
        deferred, _, code, weights, layouts = self.bound
        if rerun.versions(weights) == self.versions and host.layouts(weights) == layouts:
            others = [value for position, value in enumerate(self.inputs) if position not in deferred.weights]
            with torch.no_grad():
                others = [
                    host.conform(value, value.shape, strides, value.dtype) if strides else value
                    for value, strides in zip(others, self.strides, strict=True)
                ]
                again = code.bind(weights)(*others)[place]
            if relative_error(again, result) <= torch.finfo(result.dtype).eps * _ROUNDINGS:
                return
        raise RuntimeError(
            "a weight that the gradient needs has been modified by an inplace operation. In eval mode, the first "
            "backward of a compiled model needs the weights as they were in the forward call"
        )


@dataclass(frozen=True)
class Deferred:
    """Dynamo's graph as Python, to run again when gradients are wanted."""

    source: str  # It defines `forward(self, stand_ins, *inputs)`.
    scope: dict[str, Any]
    owner: Any  # Its `self`, which has its subgraphs, or None.
    weights: tuple[int, ...]  # The positions of the weights among its inputs.
    sources: tuple[Sources, ...]  # For each result that has a gradient, after those that it is made from.
    casts: dict[str, torch.dtype]

    def around(self, code: Code, recompute: Recompute) -> Code:
        def bind(weights: Sequence[Tensor]) -> Runner:
            infer, bound = code.bind(weights), _Bound(self, recompute, code, weights, host.layouts(weights))

            def run(*others: Any) -> Any:
                with torch.no_grad():
                    results = list(infer(*others))
                # The caller may overwrite an input that eager PyTorch would not have saved.
                inputs = [value.clone() if isinstance(value, Tensor) else value for value in others]
                for position, weight in zip(self.weights, weights, strict=True):
                    inputs.insert(position, weight)
                strides = [isinstance(value, Tensor) and value.stride() for value in others]
                call = _Call(bound, inputs, rerun.versions(weights), strides)
                for sources in self.sources:
                    reached = [*compress(inputs, sources.inputs), *(results[place] for place in sources.results)]
                    results[sources.place] = _Recomputed.apply(call, sources, results, *reached)
                return results

            return run

        return Code(bind, code.report, code.launchers)

    def run_again(self, inputs: list[Any], recompute: Recompute) -> Any:
        exec(compile(self.source, "<aicomp graph>", "exec"), scope := dict(self.scope))
        with rerun.casting(self.casts):
            return recompute(scope["forward"], [self.owner, *inputs])


class _Recomputed(torch.autograd.Function):
    """One result, as a step of its own to autograd. It saves nothing but the inputs and the results that it reads."""

    @staticmethod
    def forward(context: Any, call: _Call, sources: Sources, results: list[Any], *reached: Tensor) -> Any:
        # Having autograd save every weight for every result would be slow.
        context.how = call, sources, private.lazy_copy(results[sources.place])
        context.save_for_backward(*(results[place] for place in sources.results))
        context.set_materialize_grads(False)
        return results[sources.place].detach()  # Autograd forbids writing to a view that a custom function made.

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        (call, sources, result), needed = context.how, context.needs_input_grad[3:]
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        call.require_same_weights(sources.place, result)
        deferred, recompute, *_ = call.bound
        is_higher_order, is_reached = torch.is_grad_enabled(), [*sources.inputs, *[True] * len(sources.results)]
        with torch.enable_grad():
            values = [*call.inputs, *context.saved_tensors]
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
        return None, None, None, *[next(found) if need else None for need in needed]
