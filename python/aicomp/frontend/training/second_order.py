"""Second derivatives, which a compiled backward graph does not have.

Each call remembers its inputs. Should its backward be asked to `create_graph`, PyTorch runs the forward graph again,
and the gradients of that run replace the compiled ones.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from aicomp.frontend import private, rerun
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.retrace import fake_value, placeholders
from aicomp.frontend.plan import Runner
from aicomp.frontend.replay import Generators


class TwiceDifferentiable:
    """Calls `run`, which is `module` compiled. `on_request` hears that a second derivative is being prepared."""

    def __init__(
        self,
        module: fx.GraphModule,
        run: Runner,
        weights: Collection[int],
        written: Collection[int],
        generators: Generators,
        on_request: Callable[[], None],
    ) -> None:
        values = enumerate(map(fake_value, placeholders(module)))
        tensors = [position for position, value in values if isinstance(value, Tensor) and position not in written]
        self.module, self.written, self.generators, self.on_request = module, [*written], generators, on_request
        self._weights = [position for position in tensors if position in weights]
        self._others = [position for position in tensors if position not in weights]
        self._run = run

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        kept, watched = list(inputs), [inputs[position] for position in self._weights]
        for position in self._others:
            watched.append(inputs[position].detach())
            kept[position] = _alias(inputs[position]) if inputs[position].requires_grad else watched[-1]
        for position in self.written:
            kept[position] = inputs[position].clone()
        states, is_recording, first_step = self.generators.states(), torch.is_grad_enabled(), private.next_step()
        casts = rerun.current_casts()
        results = self._run(*inputs)
        step, places = _find_step(results, [inputs[position] for position in self.written], first_step)
        if step is not None:
            call = _Call(self, kept, watched, rerun.versions(watched), states, casts, is_recording, places)
            step.register_prehook(call.before_backward)
        return results


def _alias(tensor: Tensor) -> Tensor:
    """With its history as it is now. After `x += model(x)`, holding `x` or a view of it would be a cycle."""
    alias: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return alias


def _find_step(
    results: Sequence[Any], written: Sequence[Tensor], first: int
) -> tuple[Any, dict[int, tuple[int, bool]]]:
    """The graph's node in autograd's, and for each output of that, the place of a result or a written input, and
    whether the output is only what that is a view of."""
    found, places = None, dict[int, tuple[int, bool]]()
    for is_base in (True, False):
        for place, value in enumerate([*results, *written]):
            value = value._base if is_base and isinstance(value, Tensor) else value
            if isinstance(value, Tensor) and value.grad_fn:
                is_copy = place >= len(results) and not is_base
                for step, number in value.grad_fn.next_functions if is_copy else [(value.grad_fn, value.output_nr)]:
                    if isinstance(step, BackwardCFunction) and cast(Any, step)._sequence_nr() >= first:
                        found, places[number] = step, (place, is_base)
    return found, places


@dataclass
class _Call:
    graph: TwiceDifferentiable
    inputs: list[Any]
    watched: list[Tensor]
    versions: list[int]
    states: list[Tensor]
    casts: dict[str, torch.dtype]
    is_recording: bool
    places: dict[int, tuple[int, bool]]

    def before_backward(self, seeds: Sequence[Any]) -> Any:
        """If an input has been overwritten, the compiled gradients stay, and differentiating them is an error."""
        if torch.is_grad_enabled() and self.inputs and rerun.versions(self.watched) == self.versions:
            self.graph.on_request()
            gradients, step = self._gradients(seeds), private.running_step()

            def replace(compiled: Sequence[Any], _: Any) -> Any:
                handle.remove()
                pairs = zip(compiled, private.running_step().next_functions, strict=True)
                return tuple(None if old is None else gradients.pop(edge, None) for old, edge in pairs)

            handle = step.register_hook(replace)
            return tuple(None if seed is None else seed.detach() for seed in seeds)
        if not private.keeps_graph():
            self.inputs, self.watched = [], []
        return None

    def _gradients(self, seeds: Sequence[Any]) -> dict[tuple[Any, int], Any]:
        # With aliases, the inputs' own hooks run once, and the history of one is no path to another.
        aliases = {_edge_of(value): value.view_as(value) for value in self.inputs if fakes.is_recorded(value)}
        inputs = [aliases[_edge_of(value)] if fakes.is_recorded(value) else value for value in self.inputs]
        for position in self.graph.written:
            inputs[position] = inputs[position].clone()
        with (
            self.graph.generators.rewound(self.states),
            rerun.casting(self.casts),
            torch.set_grad_enabled(self.is_recording),
        ):
            values = [*self.graph.module.forward(*inputs), *(inputs[position] for position in self.graph.written)]
        pairs = [
            (values[place]._base if is_base else values[place], seeds[number])
            for number, (place, is_base) in self.places.items()
            if seeds[number] is not None
        ]
        outputs, weights = zip(*pairs, strict=True) if pairs else ((), ())
        found = torch.autograd.grad(outputs, [*aliases.values()], weights, create_graph=True, allow_unused=True)
        return dict(zip(aliases, found, strict=True))


def _edge_of(kept: Tensor) -> tuple[Any, int]:
    """Where the gradient of the input went that this is, or is an alias or a copy of."""
    edge: Any = kept.grad_fn.next_functions[0] if kept.grad_fn else get_gradient_edge(kept)
    return edge[0], edge[1]
