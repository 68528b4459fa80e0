"""The private parts of TorchDynamo: capturing a whole call, and its settings for code with graph breaks."""

import builtins
import copy
import random
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import config, convert_frame, exc, pgo, utils
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context
from torch.fx.experimental import _config as shape_config

from aicomp.frontend.capture import layers, repairs
from aicomp.frontend.capture.retrace import placeholders

_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # A module that counts its calls would be compiled for each count.
    "allow_rnn": True,
    "record_runtime_overhead": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # It misses `weight.data = other`.
    "guard_nn_modules_using_dict_tags": False,
}
# Dynamo counts for each function, over all the models that share it. The dispatcher counts for each model.
_NO_LIMITS = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}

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
        self.may_be_users = not isinstance(cause, exc.Unsupported) or bool(
            re.search("exception|bind", lines[0].lower())
        )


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


def call(model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if hasattr(config, name)}


@contextmanager
def tracing_settings() -> Iterator[None]:
    with convert_frame.compile_lock, config.patch(_known(_SETTINGS)), _repaired(_ignore):
        yield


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
        # Dynamo goes on to write bytecode that fetches each input. Without the weights, that costs a call nothing.
        for position in weights:
            for user in list(inputs[position].users):
                user.args, user.kwargs = (), {}
            module.graph.erase_node(inputs[position])
        return call

    scope: dict[str, Any] = {"__builtins__": vars(builtins), "__name__": "aicomp.captured"}
    code, state = call.__code__.replace(), pgo.CodeState()
    for history in histories:
        for name, entry in history.items():
            state.automatic_dynamic[name] |= entry
    states, identity = pgo.get_code_state(), pgo.CodeId.make(code)
    states[identity] = state
    context = CompileContext(convert_frame.get_compile_id({}))
    random_state = random.getstate()
    try:
        with (
            utils.get_metrics_context(),
            compile_context(context),
            torch_function_mode_stack_state_mgr,
            layers.unfused_attention(),
        ):
            result = convert_frame.compile_frame(code, scope, dict(frame), vars(builtins), (), backend, True, set())
    except Exception as error:
        raise CaptureError(error) from error
    finally:
        del states[identity]
        random.setstate(random_state)
    output = result.tracer_output.output_graph
    return Captured(
        **found, bytecode=result.bytecode, scope=scope, output=output, history=dict(state.automatic_dynamic)
    )


@contextmanager
def _repaired(listener: Callable[[str], None]) -> Iterator[None]:
    token = repairs.listener.set(listener)
    try:
        # With duck shapes, a batch and a length that happen to be equal once would share a symbol.
        with shape_config.patch(use_duck_shape=False):
            yield
    finally:
        repairs.listener.reset(token)


@contextmanager
def frame_settings(on_error: Callable[[str], None] | None) -> Iterator[None]:
    """For a call through `compile_frames`. With `on_error`, a frame that cannot be traced runs in PyTorch."""
    try:
        with config.patch({**_FRAME_SETTINGS, "suppress_errors": bool(on_error)}), _repaired(on_error or _ignore):
            yield
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None


def _ignore(_: str) -> None:
    pass


_FRAME_SETTINGS = _known(_SETTINGS | _NO_LIMITS)


def compile_frames(backend: Callable[..., Any], on_failure: Callable[[str], None]) -> Callable[..., Any]:
    """`call`, with each frame under it traced as far as it goes. `on_failure` hears why one is traced again."""
    optimize = torch._dynamo.optimize(backend, guard_fail_fn=lambda failure: on_failure(failure.reason))
    wrapped: Callable[..., Any] = optimize(call)
    return wrapped


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the frames that are compiled already, and the others in PyTorch."""
    wrapped: Callable[..., Any] = torch._dynamo.run(function)
    return wrapped


def input_name(node: fx.Node) -> str:
    """Where Dynamo found an input of its graph."""
    source = getattr(node, "_dynamo_source", None)
    return source_name(source) if source else str(node.target)


def source_name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def break_reason(module: fx.GraphModule) -> tuple[str, str] | None:
    """Why a graph ends before its function does, and the stack at that point."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    stack = "\n".join(f'File "{frame.filename}", line {frame.lineno}' for frame in reason.user_stack)
    return str(CaptureError(Exception(reason.reason))), stack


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
