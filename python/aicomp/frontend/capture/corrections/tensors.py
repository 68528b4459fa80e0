"""Dynamo rewrites some of PyTorch's own functions. Where that changes them, it is undone, or Python runs them."""

import inspect
import operator
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import ConstantVariable, GradModeVariable, TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.corrections.tracing import (
    is_library,
    leave_to_python,
)
from aicomp.frontend.capture.corrections.work import corrects

_OF_MEMORY = ("_base", "_is_view", "untyped_storage", "storage")  # No guard tells whether these change.


def _fake(tensor: Any) -> Any:
    return tensor.proxy.node.meta["example_value"]


def _refresh(tensor: Any) -> None:
    """Dynamo remembers a tensor's properties, and misses `unsqueeze_` or a write through a view."""
    if type(tensor := tensor.realize()) is not TensorVariable or _fake(tensor).layout != torch.strided:
        return
    fake, layout = _fake(tensor), (*(tensor._size or ()), *(tensor.stride or ()))
    is_static = layout and all(type(number) is int for number in layout)
    has_moved = is_static and not fakes.same_sizes(layout, (*fake.shape, *fake.stride()))
    if has_moved or (tensor.ndim, tensor.requires_grad) != (fake.dim(), fake.requires_grad):
        vars(tensor).update(TensorVariable.specialize(fake))


@corrects(Tracer, "_load_attr")
def _read_attribute(dynamos: Any, tx: Any, name: str) -> None:
    _refresh(owner := tx.stack[-1])
    if name in _OF_MEMORY and isinstance(owner.realize(), TensorVariable) and not is_library(tx):
        leave_to_python(f"`Tensor.{name}`")
    if name == "set_materialize_grads":
        leave_to_python("an autograd function that tells missing gradients from zeros")
    is_function = name == "apply" and isinstance(owner.realize(), AutogradFunctionVariable)
    if is_function and inspect.getattr_static(owner.fn_cls, name) is not vars(torch.autograd.Function)[name]:
        leave_to_python("an autograd function that has its own `apply`")
    dynamos(tx, name)


@corrects(Tracer, "call_function")
def _call(dynamos: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> None:
    for operand in (*args, *kwargs.values()):
        if operand.is_realized():
            _refresh(operand)
    callee = vars(function.realize()).get("value")
    is_constructor = callee is Tensor or (isinstance(callee, type) and callee in torch._tensor_classes)
    if is_constructor and len(args) == 1 and isinstance(args[0].realize(), SizeVariable):
        args = args[0].items or leave_to_python("`Tensor` of an empty size")  # It would be taken for the elements.
    is_forward = tx.f_code.co_qualname.startswith("DynamoAutogradFunctionTraceHelper")
    dynamos(tx, function, args, kwargs)
    if is_forward and tx.current_instruction.opname == "CALL_FUNCTION_EX" and _is_opaque_to_autograd(tx.stack[-1]):
        leave_to_python("an autograd function that returns neither a tensor nor a tuple")


def _is_opaque_to_autograd(result: Any) -> bool:
    return not isinstance(result.realize(), TensorVariable) and not issubclass(result.python_type(), tuple)


@corrects(TorchInGraphFunctionVariable, "call_function")
def _call_pytorch(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch._shape_as_tensor:  # It would be a tuple.
        sizes, integer = dynamos(function, tx, args, kwargs), ConstantVariable.create(torch.int64)
        return TorchInGraphFunctionVariable(torch.tensor).call_function(tx, [sizes], {"dtype": integer})
    if function.value is torch.addcdiv:  # Its parts may overflow where it does not.
        return _as_it_is(tx, "call_function", torch.addcdiv, args, kwargs)
    if _is_idle_dropout(function.value, args, kwargs):
        return args[0]
    filling = args[1] if len(args) > 1 else kwargs.get("fill_value")
    if function.value is torch.full and isinstance(filling, TensorVariable) and not _fake(filling).is_floating_point():
        dtype = (
            torch.int64
            if _fake(filling).dtype != torch.bool and not _fake(filling).is_complex()
            else _fake(filling).dtype
        )
        kwargs = {"dtype": ConstantVariable.create(dtype), **kwargs}  # It would be the default one.
    return dynamos(function, tx, args, kwargs)


def _is_idle_dropout(function: Any, args: Any, kwargs: Any) -> bool:
    """Then it gives the very object that it was given."""
    if function is not torch.nn.functional.dropout or not args or type(args[0].realize()) is not TensorVariable:
        return False
    options = inspect.signature(function).bind(*args, **kwargs).arguments
    share, is_training = options.get("p", ConstantVariable(0.5)), options.get("training", ConstantVariable(True))
    if not (share.is_python_constant() and is_training.is_python_constant()):
        return False
    share, is_training = share.as_python_constant(), is_training.as_python_constant()
    return type(is_training) is bool and 0 <= share <= 1 and not (share and is_training)


@corrects(TensorVariable, "call_method")
def _call_method(dynamos: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    if name in ("addcmul_", "addcdiv_") and is_narrow and kwargs.get("value", tensor).is_python_constant():
        return _as_it_is(tx, "call_method", name, [tensor, *args], kwargs)
    result = dynamos(tensor, tx, name, args, kwargs)
    # A conversion that changes nothing gives the same object, with any attributes that were set on it.
    has_attributes = tensor.source or tx.output.side_effects.has_pending_mutation(tensor)
    is_same = not name.endswith("_") and type(result) is type(tensor) and _fake(result) is _fake(tensor)
    return tensor if is_same and has_attributes else result


def _as_it_is(tx: Any, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
    proxies = tuple(it.as_proxy() for it in args), {name: it.as_proxy() for name, it in kwargs.items()}
    return wrap_fx_proxy(tx, tx.output.create_proxy(kind, target, *proxies))


@corrects(GradModeVariable, "enter")
def _enter_gradient_mode(dynamos: Any, mode: Any, tx: Any) -> Any:
    """On exit Dynamo would restore the mode from when `torch.no_grad()` was made, not from when it was entered."""
    if vars(mode).get("is_made_apart"):
        mode.initial_values = [torch.is_grad_enabled()]
    return dynamos(mode, tx)


@corrects(GradModeVariable, "create")
def _make_gradient_mode(dynamos: Any, *args: Any, **kwargs: Any) -> Any:
    mode = dynamos(*args, **kwargs)
    vars(mode)["is_made_apart"] = not kwargs.get("initialized")  # `set_grad_enabled` acts at once.
    return mode


@corrects(CheckpointHigherOrderVariable, "_call_function")
def _checkpoint(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo's checkpoint saves memory and changes nothing else. Eager PyTorch's runs the region a second time."""

    def is_set(option: str) -> bool:
        return option not in kwargs or kwargs[option].as_python_constant() is not False

    has_gradients = any(isinstance(it.realize(), TensorVariable) and _fake(it).requires_grad for it in args[1:])
    is_unusual = not is_set("preserve_rng_state") or (is_set("use_reentrant") and not has_gradients)
    known = set(tx.output.nn_modules)
    result = dynamos(function, tx, args, kwargs)
    regions = [it for name, it in tx.output.nn_modules.items() if name not in known and isinstance(it, fx.GraphModule)]
    if torch.is_grad_enabled() and (
        is_unusual or any(_updates_state(node) for it in regions for node in it.graph.nodes)
    ):
        leave_to_python("a checkpoint whose second run can be noticed")
    return result


def _updates_state(node: fx.Node) -> bool:
    if node.target in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        call = inspect.signature(cast(Any, node.target)).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        _, running_mean, _, _, _, is_training, *_ = call.args
        return running_mean is not None and is_training is True
    is_write = node.op == "call_method" and str(node.target).endswith("_") and not str(node.target).endswith("__")
    is_write |= node.target in (operator.iadd, operator.imul, operator.isub, operator.setitem)
    return is_write and getattr(node.args[0], "op", None) == "placeholder"


@corrects(OutputGraph, "compile_subgraph")
def _end_graph(dynamos: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Autograd does not see a write through `.data`. A gradient reads the new values, and is not refused."""
    aliases = output.graph.find_nodes(op="call_function", target=fakes.data_of)
    for node in aliases if torch.is_grad_enabled() else ():
        owner, is_written = node.args[0], node.meta["example_value"]._version
        if is_written and (owner.meta["example_value"].requires_grad or _reaches_gradients(owner)):
            leave_to_python("a write through `.data` while gradients are recorded")
    return dynamos(output, *args, **kwargs)


def _reaches_gradients(node: fx.Node) -> bool:
    """Whether autograd may have saved the tensor, or a view of it."""
    values = {user: user.meta.get("example_value") for user in node.users}
    memory = node.meta["example_value"].untyped_storage()
    return any(
        any(map(fakes.is_recorded, fakes.tree_leaves(value)))
        or (isinstance(value, Tensor) and value.untyped_storage() is memory and _reaches_gradients(user))
        for user, value in values.items()
    )


@corrects(OutputGraph, "remove_unused_graphargs")
def _remove_unused(dynamos: Any, output: Any) -> None:
    """Dynamo drops an unused `x[positions]`, which may have to raise an error. It keeps method calls."""
    for node in output.graph.find_nodes(op="call_function", target=operator.getitem):
        operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
        if not node.users and sum(isinstance(operand, Tensor) for operand in operands) > 1:
            with output.graph.inserting_after(node):
                output.graph.call_method("__getitem__", node.args).meta = dict(node.meta)
    dynamos(output)
