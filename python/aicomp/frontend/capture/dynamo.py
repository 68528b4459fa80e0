"""The private parts of TorchDynamo: capturing a whole call, and its settings for code with graph breaks."""

import builtins
import copy
import gc
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, convert_frame, exc, output_graph, pgo, utils
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes

from aicomp import extensions
from aicomp.frontend.capture import layers, recurrences, symbolic_tracing
from aicomp.frontend.capture.corrections.tracing import changed_objects, current_tracer
from aicomp.frontend.capture.corrections.work import Work, working
from aicomp.frontend.capture.retrace import fake_value, placeholders

_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # A module that counts its calls would be compiled for each count.
    "allow_rnn": True,
    "prepare_freezing": False,
    "record_runtime_overhead": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # It misses `weight.data = other`.
    "guard_nn_modules_using_dict_tags": False,
    # Dynamo counts for each function, over all the models that share it. The dispatcher counts for each model.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # At Python's default, the garbage collector takes an eighth of a compilation.
_FRAMES_OF_CORRECTIONS = 1000  # Ours come on top of Dynamo's own, at each level of a model.

# What varied in the calls so far, by Dynamo's name for each tensor and integer.
History = dict[str, Any]


class CaptureError(Exception):
    """The call is not one graph."""

    def __init__(self, cause: Exception) -> None:
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [type(cause).__name__]
        explanation = next((line for line in lines if line.startswith("Explanation: ")), lines[0])
        super().__init__(explanation.removeprefix("Explanation: "))
        frames = getattr(cause, "real_stack", None) or []
        self.stack_trace = "\n".join(f'File "{frame.filename}", line {frame.lineno}' for frame in frames)
        # Tracing met an exception, which eager PyTorch may well raise too.
        is_exception = any(word in lines[0].lower() for word in ("exception", "bind"))
        self.may_be_users = is_exception or not isinstance(cause, exc.Unsupported)


@dataclass
class Captured:
    """A call as Dynamo's graph, and the bytecode that feeds the graph and builds the call's result."""

    graph: fx.GraphModule | None  # None if no tensor is computed.
    examples: list[Any]
    weights: dict[int, Any]  # The source of each input that the bytecode does not pass.
    bytecode: types.CodeType
    graph_name: str  # The global by which the bytecode calls the graph.
    scope: dict[str, Any]  # Its other globals.
    output: Any  # Dynamo's `OutputGraph`, with the guards.
    history: History
    has_python_effects: bool = False

    def release(self) -> None:
        """Drops Dynamo's weak references to the model's tensors, which make `torch.utils.swap_tensors` fail."""
        self.examples.clear()
        context = self.output.tracing_context
        context.tensor_to_context.clear()
        for mode in (context.fake_mode, getattr(self.output, "_old_fake_mode", context.fake_mode)):
            mode.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()
        for node in placeholders(self.graph) if self.graph else ():
            node.meta.pop("grapharg", None)


def call(model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if hasattr(config, name)}


@contextmanager
def _without_export() -> Iterator[None]:
    """Dynamo would import `torch.export` to shorten stack traces, which we do ourselves, and for a list of its own."""
    with (
        mock.patch.object(symbolic_shapes, "uninteresting_files", frozenset),
        mock.patch.object(output_graph, "uninteresting_files", frozenset),
        mock.patch.object(
            output_graph.OutputGraph, "get_replayed_side_effect_source_refs", lambda *_, **__: [], create=True
        ),
    ):
        yield


@contextmanager
def tracing_settings() -> Iterator[None]:
    # Where a user has turned Inductor's freezing on, Dynamo would put the weights into the graph.
    with convert_frame.compile_lock, config.patch(_known(_SETTINGS)), cast(Any, inductor_config).patch(freezing=False):
        torch.compiler.allow_in_graph(extensions.OPAQUE)
        thresholds, depth = gc.get_threshold(), sys.getrecursionlimit()
        sys.setrecursionlimit(depth + _FRAMES_OF_CORRECTIONS)
        gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS), *thresholds[1:])
        try:
            # With duck shapes, a batch and a length that happen to be equal once would share a symbol.
            with (
                cast(Any, shape_config).patch(use_duck_shape=False),
                symbolic_tracing.improved(),
                _without_export(),
                recurrences.redefined(),
            ):
                yield
        finally:
            gc.set_threshold(*thresholds)
            sys.setrecursionlimit(depth)


def capture(frame: dict[str, Any], histories: Sequence[History], is_weight: Callable[[Any], bool]) -> Captured:
    """Traces `call`. Sizes that differ among the histories, or from them, become symbols."""
    found: dict[str, Any] = {"graph": None, "examples": [], "weights": {}, "graph_name": ""}

    def backend(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        unwrap_floats(module)
        inputs = placeholders(module)
        origins = [node.meta["grapharg"].source for node in inputs]
        weights = {
            position: origin
            for position, (origin, example) in enumerate(zip(origins, examples, strict=True))
            if isinstance(example, torch.Tensor) and is_weight(origin)
        }
        graph = fx.GraphModule(module, copy.deepcopy(module.graph))
        found.update(graph=graph, examples=list(examples), weights=weights, graph_name=module.meta["backend_id"])
        found.update(has_python_effects=has_python_effects())
        # Dynamo goes on to write bytecode that fetches each input. Without the weights, that costs a call nothing.
        for position in weights:
            for user in list(inputs[position].users):
                user.args, user.kwargs = (), {}
            module.graph.erase_node(inputs[position])
        return call

    function, work = _new_call(), Work(is_whole_call=True)
    code, scope, sizes = function.__code__, function.__globals__, work.sizes[pgo.CodeId.make(function.__code__)]
    for history in histories:
        for name, entry in history.items():
            sizes.automatic_dynamic[name] |= entry
    random_state, closure = random.getstate(), cast(Any, ())
    try:
        with (
            working(work),
            layers.traceable_layers(),
            utils.get_metrics_context(),
            _function_modes_set_aside(),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
        ):
            result = convert_frame.compile_frame(code, scope, frame, vars(builtins), closure, backend, True, set())
    except Exception as error:
        raise CaptureError(error) from error
    finally:
        random.setstate(random_state)
    output, history = result.tracer_output.output_graph, dict(sizes.automatic_dynamic)
    return Captured(**found, bytecode=result.bytecode, scope=scope, output=output, history=history)


def _function_modes_set_aside() -> AbstractContextManager[Any]:
    """Dynamo traces them instead. In PyTorch 2.11 it sets them aside itself, and doing so twice would lose them."""
    names = cast(Any, convert_frame.preserve_global_state(call)).__code__.co_names
    return nullcontext() if "torch_function_mode_stack_state_mgr" in names else torch_function_mode_stack_state_mgr


def _new_call() -> types.FunctionType:
    """Dynamo keeps what it compiles on a function's code and in its globals, so each model gets its own."""
    return types.FunctionType(call.__code__.replace(), {"__builtins__": vars(builtins), "__name__": "aicomp.captured"})


class Frames:
    """Calls one model through Dynamo's own dispatch, which traces each frame as far as it goes.

    `on_retrace` hears why a frame is traced again. With `on_error`, one that cannot be traced runs in PyTorch.
    """

    def __init__(
        self, backend: Callable[..., Any], on_retrace: Callable[[str], None], on_error: Callable[[str], None] | None
    ) -> None:
        function = _new_call()
        self._compiling = torch._dynamo.optimize(backend, guard_fail_fn=lambda fail: on_retrace(fail.reason))(function)
        self._running = torch._dynamo.run(function)
        weakref.finalize(self, _forget, function).atexit = False
        self._work = Work(tracing_settings, on_error)

    def __call__(self, frame: Sequence[Any], may_compile: bool) -> Any:
        try:
            with config.patch(suppress_errors=self._work.on_error is not None), working(self._work):
                return (self._compiling if may_compile else self._running)(*frame)
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None


def _forget(function: types.FunctionType) -> None:
    """Dynamo's cache on a function's code refers back to the code, where the garbage collector cannot see."""
    torch._C._dynamo.eval_frame.reset_code(function.__code__)


def input_name(node: fx.Node) -> str:
    """Where Dynamo found an input of its graph."""
    source = getattr(node, "_dynamo_source", None)
    return str(source.name if source else node.target)


def break_reason(module: fx.GraphModule) -> tuple[str, str] | None:
    """Why a graph ends before its function does, and the stack at that point."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or reason.reason.startswith("DDPOptimizer"):
        return None
    stack = "\n".join(f'File "{frame.filename}", line {frame.lineno}' for frame in reason.user_stack)
    return str(CaptureError(Exception(reason.reason))), stack


def has_python_effects() -> bool:
    """Called from a backend: whether the frame changes an object that was there before it."""
    tracer = current_tracer()
    return tracer is not None and bool(changed_objects(tracer))


def skip_frame(reason: str) -> None:
    """Called from a backend: has Python run the frame, if Dynamo may. What it calls is still compiled."""
    if (tracer := current_tracer()) is not None and not tracer.one_graph:
        raise exc.SkipFrame(reason)


def lift_attributes(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Under Inductor's freezing, the graph holds its weights. Gives one that takes them last, and them."""

    def held(graph: fx.Graph) -> list[fx.Node]:
        return [node for node in graph.find_nodes(op="get_attr") if isinstance(fake_value(node), torch.Tensor)]

    if not held(module.graph):
        return module, []
    graph, tensors = copy.deepcopy(module.graph), []
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in held(graph):
        tensors.append(operator.attrgetter(str(node.target))(module))
        with graph.inserting_before(first):
            lifted = graph.placeholder(f"{node.name}_held")
        lifted.meta.update(example_value=fake_value(node), is_held=True)
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)
    return fx.GraphModule(module, graph), tensors


def unwrap_floats(module: fx.GraphModule) -> None:
    """Dynamo passes a float that varies as a tensor, which the graph reads back. Has it pass the float instead."""
    for node in placeholders(module):
        argument, readers = node.meta.get("grapharg"), list(node.users)
        if argument and argument.pass_arg_as_tensor and readers and all(user.target == "item" for user in readers):
            argument.pass_arg_as_tensor = False
            node.meta["example_value"] = readers[0].meta["example_value"]
            for reader in readers:
                reader.replace_all_uses_with(node)
                module.graph.erase_node(reader)
            module.recompile()
