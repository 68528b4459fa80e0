"""Graphs whose gradients may be asked for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from aicomp.errors import CompileError
from aicomp.frontend import devices, private
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import fake_value
from aicomp.frontend.plan import Code, Runner

_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # Compiling may add conditions on sizes, which Dynamo must guard.
    "donated_buffer": False,
    "enable_autograd_cache": False,
}


def with_backward(
    module: fx.GraphModule, examples: Sequence[Any], compile_graph: Callable[[fx.GraphModule], Runner]
) -> Runner:
    """Has AOTAutograd derive a forward and a backward graph, and choose what the one saves for the other."""

    def compiler(graph: fx.GraphModule, _: Any) -> Any:
        # Our kernels never write to their inputs. Unless told so, AOTAutograd refuses `retain_graph`.
        cast(Any, TracingContext.get().fw_metadata).bw_donated_idxs = []
        with private.autocast_disabled(), torch.no_grad():  # These graphs have their casts in them already.
            return make_boxed_func(compile_graph(graph))

    derive = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    try:
        with config.patch(_SETTINGS), fakes.eager_definitions():
            runner: Runner = derive(module, list(examples))
    except (CompileError, UntraceableError, RestartAnalysis):
        raise
    except Exception as error:
        raise UntraceableError(f"deriving its gradients failed with {type(error).__name__}: {error}") from error
    return runner


def with_backward_on_demand(
    code: Code, module: fx.GraphModule, positions: Sequence[int], recompute: Callable[[Any, list[Any]], Any]
) -> Code:
    """Inference code that saves only its inputs. If gradients are asked for after all, `recompute(function, inputs)`
    runs the graph again, with autograd."""
    outputs: Any = module.graph.output_node().args[0]
    is_differentiable = [isinstance(node, fx.Node) and fakes.is_recorded(fake_value(node)) for node in outputs]
    casts = {kind: torch.get_autocast_dtype(kind) for kind in devices.KINDS if torch.is_autocast_enabled(kind)}

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, run: Callable[[], Sequence[Any]], *inputs: Any) -> tuple[Any, ...]:
            context.numbers = {place: value for place, value in enumerate(inputs) if not isinstance(value, Tensor)}
            context.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
            context.set_materialize_grads(False)
            # Autograd forbids writing to a view that a custom function made.
            results = [result.detach() if isinstance(result, Tensor) else result for result in run()]
            others = [result for result, wanted in zip(results, is_differentiable, strict=True) if not wanted]
            context.mark_non_differentiable(*[result for result in others if isinstance(result, Tensor)])
            return tuple(results)

        @staticmethod
        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            needed, is_higher_order = context.needs_input_grad[1:], torch.is_grad_enabled()
            with torch.enable_grad(), ExitStack() as stack:
                for kind in devices.KINDS:
                    if kind in casts or torch.is_autocast_enabled(kind):
                        stack.enter_context(torch.autocast(kind, casts.get(kind), enabled=kind in casts))
                inputs = [context.numbers.get(place, saved) for place, saved in enumerate(context.saved_tensors)]
                # With aliases, the inputs' own hooks run once, and one input's history is no path to another.
                inputs = [value.view_as(value) if need else value for value, need in zip(inputs, needed, strict=True)]
                results = recompute(module.forward, inputs)
            pairs = [pair for pair in zip(results, gradients, strict=True) if pair[1] is not None]
            if not pairs:
                return (None,) * (1 + len(inputs))
            wanted = [value for value, need in zip(inputs, needed, strict=True) if need]
            results, gradients = zip(*pairs, strict=True)
            found = iter(
                torch.autograd.grad(results, wanted, gradients, create_graph=is_higher_order, allow_unused=True)
            )
            return None, *[next(found) if need else None for need in needed]

    def bind(weights: Sequence[Tensor]) -> Runner:
        run = code.bind(weights)
        return lambda *others: Recomputed.apply(lambda: run(*others), *merge(positions, weights, others))

    return Code(bind, code.report, code.launchers)


def merge(positions: Sequence[int], weights: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    """All of a graph's inputs, in order."""
    inputs = list(others)
    for position, weight in zip(positions, weights, strict=True):
        inputs.insert(position, weight)
    return inputs
