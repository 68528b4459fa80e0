"""Has AOTAutograd derive a graph's gradients, and compiles the forward and the backward graph."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch import config, partitioners
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from aicomp.errors import CompileError
from aicomp.frontend import private
from aicomp.frontend.capture import fakes, recurrences
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import fake_value, placeholders
from aicomp.frontend.plan import Runner
from aicomp.frontend.training.decompositions import decompositions
from aicomp.frontend.training.joint import ForwardRecord, keep_random_numbers, take_sizes_from_inputs
from aicomp.frontend.training.layouts import Layouts
from aicomp.frontend.training.pieces import in_pieces
from aicomp.frontend.training.recompute import choose_saved

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_MOST_CELLS = 64  # They are unrolled, and each takes a good part of a second to compile.
_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # Compiling may add conditions on sizes, which Dynamo must guard.
    "donated_buffer": False,
    "enable_autograd_cache": False,
}


def with_backward(
    module: fx.GraphModule, examples: Sequence[Any], compile_graph: Callable[[fx.GraphModule], Runner]
) -> Runner:
    """The graph as a function that autograd records."""
    _refuse_long_recurrences(module)
    compiler = _Compiler(compile_graph)
    derive = aot_autograd(
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=compiler.partition,
        decompositions=decompositions(),
    )
    try:
        # oneDNN's LSTM keeps what its gradient needs only in gradient mode, and that gradient crashes without it.
        no_onednn = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
        library = no_onednn if _recurrences(module) else nullcontext()
        with (
            config.patch(_SETTINGS),
            fakes.eager_definitions(),
            recurrences.redefined(),
            library,
            compiler.record.taken(),
        ):
            runner: Runner = derive(module, list(examples))
    except (CompileError, UntraceableError, RestartAnalysis, SkipFrame):
        raise
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise UntraceableError(f"its gradients need {error.func}, whose size or value depends on data") from error
    except Exception as error:
        raise UntraceableError(f"deriving its gradients failed with {type(error).__name__}: {error}") from error
    return runner


def _recurrences(module: fx.GraphModule) -> list[fx.Node]:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return [
        node for graph in graphs for node in graph.nodes if node.op == "call_function" and node.target in _RECURRENT
    ]


def _refuse_long_recurrences(module: fx.GraphModule) -> None:
    for node in _recurrences(module):
        x, *_, layers, _, _, is_bidirectional, is_batch_first = cast(Any, node.args)
        steps = fake_value(x).shape[is_batch_first is True]
        if not isinstance(steps, int) or steps * layers * (1 + is_bidirectional) > _MOST_CELLS:
            raise UntraceableError(
                f"it trains a recurrent layer whose length varies, or that has over {_MOST_CELLS} steps",
                node.stack_trace,
            )


class _Compiler:
    """What AOTAutograd calls, in order."""

    def __init__(self, compile_graph: Callable[[fx.GraphModule], Runner]) -> None:
        self._compile_graph, self._layouts = compile_graph, Layouts(fx.Graph())
        self.record = ForwardRecord()

    def partition(self, joint: fx.GraphModule, examples: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        by_pytorch = partitioners.choose_saved_values_set

        def choose(graph: fx.Graph, roles: Any, memory_budget: float = 1) -> list[fx.Node]:
            if memory_budget != 1 or partitioners.has_recomputable_ops(joint):  # The user has said what to save.
                return by_pytorch(graph, roles, memory_budget)
            with private.autocast_disabled(), torch.no_grad():
                return choose_saved(
                    graph, roles.required_fw_nodes, roles.required_bw_nodes, roles.static_lifetime_input_nodes
                )

        keep_random_numbers(joint.graph)
        take_sizes_from_inputs(joint.graph)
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
        self.record.restore_unused(graph)
        return make_boxed_func(self._compile(graph))

    def backward(self, graph: fx.GraphModule, _: Any) -> Any:
        tangents = sum(node.name.startswith("tangents") for node in placeholders(graph))
        compiled = in_pieces(graph, self._layouts, self._compile)

        def run(arguments: list[Any]) -> Any:
            """Under `is_grads_batched`, as for a Jacobian, PyTorch makes its operators work on a batch."""
            is_batched = any(map(private.is_batched, arguments[-tangents:]))
            return graph.forward(*arguments) if is_batched else compiled(arguments)

        vars(run)["_boxed_call"] = True
        return run

    def _compile(self, graph: fx.GraphModule) -> Runner:
        with private.autocast_disabled(), torch.no_grad():  # These graphs have their casts in them already.
            return self._compile_graph(graph)
