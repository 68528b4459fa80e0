"""Graphs whose gradients may be asked for."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx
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
from aicomp.frontend.deferred import Deferred
from aicomp.frontend.plan import Runner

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


def defer(module: fx.GraphModule, weights: Sequence[int]) -> Deferred:
    """What is needed to find the graph's gradients later."""
    outputs: Any = module.graph.output_node().args[0]
    is_differentiable = tuple(isinstance(node, fx.Node) and fakes.is_recorded(fake_value(node)) for node in outputs)
    casts = {kind: torch.get_autocast_dtype(kind) for kind in devices.KINDS if torch.is_autocast_enabled(kind)}
    code = module.graph.python_code("self")
    has_parts = any(node.op in ("get_attr", "call_module") for node in module.graph.nodes)
    return Deferred(code.src, code.globals, module if has_parts else None, tuple(weights), is_differentiable, casts)
