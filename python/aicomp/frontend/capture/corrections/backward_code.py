"""Dynamo traces a custom `backward` or a hook during the forward call. If it reads what may have changed by the time
that autograd calls it, Python runs it instead."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import functions, higher_order_ops, misc

from aicomp.frontend.capture.corrections.tracing import SetVariable, is_library, leave_to_python
from aicomp.frontend.capture.corrections.work import corrects

_CONTAINERS = (
    variables.ListVariable,
    variables.ConstDictVariable,
    SetVariable,
    variables.lists.DequeVariable,
)
_CODE = (
    misc.NullVariable,
    misc.PythonModuleVariable,
    misc.AutogradFunctionVariable,
    functions.BaseUserFunctionVariable,
)
_GRADIENT_MODE = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.is_grad_enabled)
_FIXED_PACKAGES = ("math", "numpy", "torch")
# What the code that is being traced has made so far, by identity.
_made: ContextVar[dict[int, Any] | None] = ContextVar("made", default=None)


@corrects(higher_order_ops.AutogradFunctionApplyVariable, "trace_backward_graph")
def _trace_custom_backward(dynamos: Any, *args: Any) -> Any:
    """Dynamo turns gradients off in it, so a second derivative would miss it."""
    traced = _trace_backward(dynamos, *args)
    graph = next(part for part in traced if isinstance(part, fx.Graph))
    for switch in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        graph.erase_node(switch)
    return traced


@corrects(variables.TensorVariable, "_method_register_hook")
def _trace_backward(dynamos: Any, *args: Any) -> Any:
    token = _made.set({})
    try:
        return dynamos(*args)
    finally:
        _made.reset(token)


@corrects(Tracer, "push")
def _push(dynamos: Any, tx: Any, value: Any) -> None:
    if (made := _made.get()) is not None and value is not None and tx.parent and not is_library(tx):
        _check(tx, value.realize(), made)
    dynamos(tx, value)


def _check(tx: Any, value: Any, made: dict[int, Any]) -> None:
    action, name = tx.current_instruction.opname, tx.current_instruction.argval
    if any(vars(value).get("value") is switch for switch in _GRADIENT_MODE):
        leave_to_python("a `backward` or a hook that reads or sets the gradient mode")
    if action in ("LOAD_CLOSURE", "MAKE_CELL") or isinstance(value, variables.CellVariable):
        made[id(value)] = value
    elif action == "LOAD_GLOBAL" or (action == "LOAD_DEREF" and _is_from_outside(tx, name, made)):
        _require_code(value, name)
    elif isinstance(value, (*_CONTAINERS, variables.UserDefinedObjectVariable)) and id(value) not in made:
        if action.startswith(("BUILD_", "CALL")):
            made[id(value)] = value
        elif not isinstance(value, misc.AutogradFunctionContextVariable):
            leave_to_python(f"a `backward` or a hook that reads a {value.python_type().__name__}, which may change")


def _is_from_outside(tx: Any, name: str, made: dict[int, Any]) -> bool:
    return name in tx.f_code.co_freevars and id(tx.symbolic_locals[name]) not in made


@corrects(Tracer, "_load_attr")
def _read_attribute(dynamos: Any, tx: Any, name: str) -> None:
    owner = tx.stack[-1]
    dynamos(tx, name)
    if _made.get() is not None and not is_library(tx) and _is_code(owner := owner.realize()):
        is_module = isinstance(owner, variables.PythonModuleVariable)
        if not (is_module and owner.value.__name__.partition(".")[0] in _FIXED_PACKAGES):
            _require_code(tx.stack[-1].realize(), name)


def _is_code(value: Any) -> bool:
    if isinstance(value, variables.UserDefinedObjectVariable):
        return False
    return isinstance(value, _CODE) or (value.is_python_constant() and callable(value.as_python_constant()))


def _require_code(value: Any, name: str) -> None:
    if not _is_code(value):
        leave_to_python(f"a `backward` or a hook that reads `{name}`, which may change")
