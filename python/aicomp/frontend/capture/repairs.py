"""Corrections to TorchDynamo, for the places where it would run stale code or leave layers uncompiled."""

import logging
import numbers
import operator
import random
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from torch._dynamo import convert_frame, exc, pgo, source, trace_rules
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable, misc, user_defined
from torch._dynamo.variables.builder import VariableBuilder

from aicomp.frontend import private
from aicomp.frontend.capture import layers


@dataclass
class Work:
    """Dynamo's work for one compiled model."""

    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # In force while a frame is traced.
    on_error: Callable[[str], None] | None = None  # Hears of the frames that cannot be traced.
    sizes: dict[Any, Any] = field(default_factory=lambda: defaultdict(pgo.CodeState))  # Those seen, for each function.


_AS_BACKEND = Work()  # Under `torch.compile`, whose settings, record of sizes and logs stay the user's.
# Unless this is set, the corrections change nothing that worked, and leave other backends alone.
current: ContextVar[Work | None] = ContextVar("current", default=None)
_BY_IDENTITY = (type, types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType)
_LAYERS = str(Path(nn.modules.__file__).parent)


@contextmanager
def working(work: Work | None) -> Iterator[None]:
    token = current.set(work)
    try:
        yield
    finally:
        current.reset(token)


def _is_skipped(code: Any, *args: Any, **kwargs: Any) -> bool:
    """Dynamo leaves a layer of `torch.nn` in PyTorch if it is called from code between graph breaks."""
    is_forward = isinstance(code, types.CodeType) and code.co_name == "forward" and code.co_filename.startswith(_LAYERS)
    is_forward = is_forward and code is not layers.encode.__code__  # On its own, it would trace wrongly.
    return not (is_forward and current.get()) and _dynamo_is_skipped(code, *args, **kwargs)


def _globals_of(self: Any, name: str) -> Any:
    """Dynamo finds a function's globals by importing `__name__`. For code from `runpy` or `exec`, that fails or,
    worse, finds the globals of another module."""
    module_name = self.f_globals.get("__name__", "")
    if getattr(sys.modules.get(module_name), "__dict__", None) is self.f_globals or "torch_package" in module_name:
        return _dynamo_globals_of(self, name)
    scope = source.GlobalSource(self.output.install_global_by_id("___unnamed_scope", self.f_globals))
    return self.f_globals, VariableBuilder(self, scope)(self.f_globals), source.DictGetItemSource(scope, name)


def _build_variable(self: Any, value: Any) -> Any:
    """Dynamo has no guard on some callables, such as `Tensor.relu`, and takes a NumPy number for a tensor."""
    root = self.source
    while hasattr(root, "base"):
        root = root.base
    if current.get() and isinstance(root, source.LocalSource | source.GlobalSource):
        if type(value).__module__ == "numpy" and isinstance(value, numbers.Real):
            install_guard(self.source.make_guard(GuardBuilder.TYPE_MATCH))
            install_guard(self.source.make_guard(GuardBuilder.EQUALS_MATCH))
            return ConstantVariable.create(cast(Any, value).item(), source=self.source)
        if type(value) is random.Random:  # Dynamo would compile its state in.
            install_guard(self.source.make_guard(GuardBuilder.TYPE_MATCH))
            return user_defined.UserDefinedObjectVariable(value, source=self.source)
        if isinstance(value, types.FunctionType):
            install_guard(self.source.make_guard(GuardBuilder.CLOSURE_MATCH))
        elif isinstance(value, _BY_IDENTITY):
            install_guard(self.source.make_guard(GuardBuilder.ID_MATCH))
        elif isinstance(value, types.MethodType) and isinstance(value.__self__, type):
            install_guard(source.AttrSource(self.source, "__self__").make_guard(GuardBuilder.ID_MATCH))
    return _dynamo_build_variable(self, value)


def _draw_random(*args: Any) -> Any:
    """Dynamo passes a number from `random` as a tensor of the wrong type, and some it draws only once."""
    if current.get():
        exc.unimplemented(gb_type="random", context="", explanation="Python draws a random number", hints=[])
    return _dynamo_draw_random(*args)


def _remove_unused(self: Any) -> None:
    """Dynamo drops an unused `x[positions]`, which may have to raise an error. It keeps method calls."""
    for node in self.graph.find_nodes(op="call_function", target=operator.getitem) if current.get() else ():
        operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
        if not node.users and sum(isinstance(operand, Tensor) for operand in operands) > 1:
            with self.graph.inserting_after(node):
                self.graph.call_method("__getitem__", node.args).meta = dict(node.meta)
    _dynamo_remove_unused(self)


def _tensor_attribute(self: Any, tx: Any, name: str) -> Any:
    """After `self.count += 1`, Dynamo has forgotten where an `nn.Buffer` came from, and cannot assign it."""
    if name == "persistent" and not self.source and current.get():
        inputs = [it for it in tx.output.input_source_to_var.values() if isinstance(it, TensorVariable)]
        example = self.proxy.node.meta["example_value"]
        self = next((it for it in inputs if it.proxy.node.meta["example_value"] is example), self)
    return _dynamo_tensor_attribute(self, tx, name)


def _compile_frame(*args: Any, **kwargs: Any) -> Any:
    """Changing the settings around each call instead would cost more than a small model does."""
    work = current.get() or (_AS_BACKEND if any(map(_is_our_backend, args)) else None)
    with working(work), work.settings() if work else nullcontext():
        return _dynamo_compile_frame(*args, **kwargs)


def _is_our_backend(value: Any) -> bool:
    """Dynamo wraps a backend in several layers."""
    owner = value.__self__ if isinstance(value, types.MethodType) else value
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if (inner := getattr(owner, name, None)) is not None:
            return _is_our_backend(inner)
    return isinstance(value, types.FunctionType) and value.__module__ == "aicomp.frontend.backend"


def _sizes_seen() -> Any:
    """Dynamo would make a size symbolic because it differs between two models."""
    work = current.get()
    return _dynamo_sizes_seen() if work is None or work is _AS_BACKEND else work.sizes


def _keep_quiet(record: logging.LogRecord) -> bool:
    """Dynamo logs pages of its own stack for a graph break or a bad input. `explain`, or eager's error, says more."""
    work = current.get()
    if work is None or work is _AS_BACKEND or record.levelno < logging.WARNING:
        return True
    if work.on_error and record.exc_info and record.name == convert_frame.__name__:
        work.on_error(str(record.exc_info[1]).strip().partition("\n\n")[0])
    return False


for _logger in (convert_frame.__name__, "torch._dynamo.variables.tensor", "torch._subclasses.fake_tensor"):
    logging.getLogger(_logger).addFilter(_keep_quiet)
_dynamo_build_variable = VariableBuilder.__call__
VariableBuilder.__call__ = _build_variable  # type: ignore[method-assign]
_dynamo_draw_random = user_defined.call_random_fn
user_defined.call_random_fn = misc.call_random_fn = _draw_random  # type: ignore[attr-defined]
_dynamo_remove_unused = OutputGraph.remove_unused_graphargs
OutputGraph.remove_unused_graphargs = _remove_unused  # type: ignore[method-assign]
_dynamo_tensor_attribute = TensorVariable.dynamic_getattr
TensorVariable.dynamic_getattr = _tensor_attribute  # type: ignore[method-assign]
_dynamo_compile_frame, convert_frame._compile = convert_frame._compile, _compile_frame
_dynamo_sizes_seen, pgo.get_code_state = pgo.get_code_state, _sizes_seen
_dynamo_is_skipped, trace_rules.check = trace_rules.check, cast(Any, _is_skipped)
_dynamo_globals_of = InliningInstructionTranslator.get_globals_source_and_value
InliningInstructionTranslator.get_globals_source_and_value = _globals_of  # type: ignore[method-assign]


def guard_what_dynamo_assumes(settings: Callable[[], object]) -> None:
    """Called from a backend: has the frame compiled again if the settings, a hook or an inlined method changes."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:
        return  # The graph is not Dynamo's.
    traced = {id(code) for code in output.traced_code}
    classes = {type(value) for value in output.side_effects.keepalive}
    methods = [(kind, name, _code(kind, name)) for kind in classes for name in set(_traced_names(kind, traced))]
    expected = settings(), _global_hook_counts()

    def holds(_: Any) -> bool:
        is_same = (settings(), _global_hook_counts()) == expected
        return is_same and all(_code(kind, name) is code for kind, name, code in methods)

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, ["a method, a global hook or a setting changed"], None)

    install_guard(source.GlobalStateSource().make_guard(add))
    for guard in list(output.guards):
        if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT":  # By default it checks nothing.
            install_guard(guard.originating_source.make_guard(lambda builder, it: builder.SEQUENCE_LENGTH(it)))


def _global_hook_counts() -> list[int]:
    return [len(getattr(nn.modules.module, f"_global{table}")) for table in private.HOOK_TABLES]


def _code(kind: type, name: str) -> Any:
    item = getattr(kind, name, None)
    item = layers.encode if item is layers.encode_as_nested else item
    return getattr(item.fget if type(item) is property else item, "__code__", None)


def _traced_names(kind: type, traced: set[int]) -> Iterator[str]:
    for base in kind.__mro__:
        for name, item in vars(base).items():
            if (
                isinstance(item, types.FunctionType | property | staticmethod | classmethod)
                and id(_code(base, name)) in traced
            ):
                yield name
