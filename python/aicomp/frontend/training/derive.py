"""Has AOTAutograd derive a graph's gradients, and compiles the forward and the backward graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config, partitioners
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils.checkpoint import CheckpointPolicy

from aicomp.errors import CompileError
from aicomp.frontend import private
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.plan import Runner
from aicomp.frontend.training.decompositions import decompositions
from aicomp.frontend.training.layouts import Layouts
from aicomp.frontend.training.pieces import in_pieces
from aicomp.frontend.training.recompute import choose_saved

_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # Compiling may add conditions on sizes, which Dynamo must guard.
    "donated_buffer": False,
    "enable_autograd_cache": False,
}


def with_backward(
    module: fx.GraphModule, examples: Sequence[Any], compile_graph: Callable[[fx.GraphModule], Runner]
) -> Runner:
    """The graph as a function that autograd records."""
    compiler = _Compiler(compile_graph)
    derive = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=compiler.partition,
        decompositions=decompositions(),
    )
    try:
        with config.patch(_SETTINGS), fakes.eager_definitions():
            runner: Runner = derive(module, list(examples))
    except (CompileError, UntraceableError, RestartAnalysis):
        raise
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise UntraceableError(f"its gradients need {error.func}, whose size or value depends on data") from error
    except Exception as error:
        raise UntraceableError(f"deriving its gradients failed with {type(error).__name__}: {error}") from error
    return runner


class _Compiler:
    """What AOTAutograd calls, in order."""

    def __init__(self, compile_graph: Callable[[fx.GraphModule], Runner]) -> None:
        self._compile_graph, self._layouts = compile_graph, Layouts(fx.Graph())

    def partition(self, joint: fx.GraphModule, examples: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        by_pytorch = partitioners.choose_saved_values_set

        def choose(graph: fx.Graph, roles: Any, memory_budget: float = 1) -> list[fx.Node]:
            if memory_budget != 1 or partitioners.has_recomputable_ops(joint):  # The user has said what to save.
                return by_pytorch(graph, roles, memory_budget)
            with private.autocast_disabled(), torch.no_grad():
                return choose_saved(graph, roles.required_fw_nodes, roles.required_bw_nodes)

        for node in joint.graph.nodes:  # A checkpoint keeps its random numbers: drawing them is slow.
            if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                    result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        self._layouts = Layouts(joint.graph)
        with mock.patch.object(partitioners, "choose_saved_values_set", choose):
            forward, backward = partitioners.min_cut_rematerialization_partition(joint, examples, **options)
        results: Any = forward.graph.output_node().args[0]
        public = set(results[: options["num_fwd_outputs"]])
        self._layouts.write(forward, {node.name for node in results if node not in public})
        return forward, backward

    def forward(self, graph: fx.GraphModule, _: Any) -> Any:
        # Our kernels never write to their inputs. Unless told so, AOTAutograd refuses `retain_graph`.
        cast(Any, TracingContext.get().fw_metadata).bw_donated_idxs = []
        return make_boxed_func(self._compile(graph))

    def backward(self, graph: fx.GraphModule, _: Any) -> Any:
        run: Any = in_pieces(graph, self._layouts, self._compile)
        run._boxed_call = True
        return run

    def _compile(self, graph: fx.GraphModule) -> Runner:
        with private.autocast_disabled(), torch.no_grad():  # These graphs have their casts in them already.
            return self._compile_graph(graph)
