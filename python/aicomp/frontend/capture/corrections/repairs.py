"""The places where Dynamo would fail, or leave layers uncompiled."""

import sys
import types
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch._dynamo import source, trace_rules
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder

from aicomp.frontend.capture import layers
from aicomp.frontend.capture.corrections.work import corrects

_LAYERS = str(Path(nn.modules.__file__).parent)


@corrects(trace_rules, "check")
def _is_skipped(dynamos: Any, code: Any, *args: Any, **kwargs: Any) -> bool:
    """Dynamo leaves a layer of `torch.nn` in PyTorch if it is called from code between graph breaks."""
    is_forward = isinstance(code, types.CodeType) and code.co_name == "forward" and code.co_filename.startswith(_LAYERS)
    is_forward = is_forward and code is not layers.encode.__code__  # On its own, it would trace wrongly.
    return not is_forward and dynamos(code, *args, **kwargs)


@corrects(InstructionTranslatorBase, "inline_user_function_return")
def _inline(dynamos: Any, tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    is_encoder = function.get_code() is layers.encode.__code__ and tx.f_code is not layers.encode_as_nested.__code__
    if is_encoder and torch.backends.mha.get_fastpath_enabled():
        function = UserFunctionVariable(cast(Any, layers.encode_as_nested))
    return dynamos(tx, function, *args, **kwargs)


@corrects(InliningInstructionTranslator, "get_globals_source_and_value")
def _globals_of(dynamos: Any, tx: Any, name: str) -> Any:
    """Dynamo finds a function's globals by importing `__name__`. For code from `runpy` or `exec`, that fails or,
    worse, finds the globals of another module."""
    module_name = tx.f_globals.get("__name__", "")
    if getattr(sys.modules.get(module_name), "__dict__", None) is tx.f_globals or "torch_package" in module_name:
        return dynamos(tx, name)
    scope = unnamed_scope(tx)
    return tx.f_globals, VariableBuilder(tx, scope)(tx.f_globals), source.DictGetItemSource(scope, name)


def unnamed_scope(tx: Any) -> Any:
    """A source for the dictionary that has the globals of the function being traced."""
    return source.GlobalSource(tx.output.install_global_by_id("___unnamed_scope", tx.f_globals))


@corrects(TensorVariable, "dynamic_getattr")
def _tensor_attribute(dynamos: Any, tensor: Any, tx: Any, name: str) -> Any:
    """After `self.count += 1`, Dynamo has forgotten where an `nn.Buffer` came from, and cannot assign it."""
    if name == "persistent" and not tensor.source:
        inputs = [it for it in tx.output.input_source_to_var.values() if isinstance(it, TensorVariable)]
        example = tensor.proxy.node.meta["example_value"]
        tensor = next((it for it in inputs if it.proxy.node.meta["example_value"] is example), tensor)
    return dynamos(tensor, tx, name)
