"""TorchDynamo imitates Python as it traces. Where the imitation differs, it is put right, or Python runs that code."""

import numbers
import operator
import random
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

import numpy
from torch import Tensor
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import ConstantVariable, builder, dicts, functions, lists, misc, tensor, user_defined

from aicomp.frontend.capture.assumptions import can_guard, expect, is_library, was_there_before
from aicomp.frontend.capture.work import corrects

_OF_MEMORY = ("_base", "_is_view", "untyped_storage", "storage")  # No guard tells whether these change.
_NUMPY_FACTS = (numpy.dtype, numpy.finfo, numpy.iinfo, numpy.issubdtype)  # Dynamo asks NumPy itself.


def _leave_to_python(what: str) -> NoReturn:
    exc.unimplemented(gb_type="aicomp", context="", explanation=f"Python runs {what}", hints=[])


@corrects(user_defined, "call_random_fn")
@corrects(misc, "call_random_fn")
def _draw_random(*_: Any) -> NoReturn:
    """Dynamo passes the number as a tensor of the wrong type, and some it draws only once."""
    _leave_to_python("the `random` module")


@corrects(builder.VariableBuilder, "__call__")
def _read_value(dynamos: Any, reader: Any, value: Any) -> Any:
    origin = reader.source
    if can_guard(origin) and isinstance(value, numpy.generic) and isinstance(value, numbers.Real):
        install_guard(origin.make_guard(GuardBuilder.TYPE_MATCH), origin.make_guard(GuardBuilder.EQUALS_MATCH))
        return _numpy_number(value, source=origin)
    if can_guard(origin) and type(value) is random.Random:  # Its state would be compiled in.
        install_guard(origin.make_guard(GuardBuilder.TYPE_MATCH))
        return user_defined.UserDefinedObjectVariable(value, source=origin)
    variable = dynamos(reader, value)
    if type(value) is deque:
        expect(origin, "attribute", "maxlen")
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def _numpy_number(value: Any, **origin: Any) -> Any:
    """To PyTorch it is a plain number. Dynamo would take it for a tensor, which promotes to other types."""
    variable = ConstantVariable(value.item(), **origin)
    vars(variable)["numpy_number"] = value
    return variable


@corrects(misc.NumpyVariable, "call_function")
def _call_numpy(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """NumPy itself works out a number, such as `np.sqrt(width)`, from constants."""
    if any(function.value is fact for fact in _NUMPY_FACTS):
        return dynamos(function, tx, args, kwargs)
    is_pure = "random" not in (getattr(function.value, "__module__", None) or type(function.value).__module__)
    is_pure &= not hasattr(function.value, "__self__") or function.value.__self__ is numpy._core._multiarray_umath  # type: ignore[attr-defined]
    if is_pure and all(operand.is_python_constant() for operand in (*args, *kwargs.values())):
        value = function.value(*map(_real_value, args), **{name: _real_value(it) for name, it in kwargs.items()})
        if isinstance(value, numpy.generic) and isinstance(value, numbers.Real | numpy.bool_):
            return _numpy_number(value)
    _leave_to_python("NumPy")


def _real_value(constant: Any) -> Any:
    return vars(constant.realize()).get("numpy_number", constant.as_python_constant())


@corrects(tensor.NumpyNdarrayVariable, "__init__")
def _make_array(dynamos: Any, array: Any, proxy: Any, *args: Any, **kwargs: Any) -> None:
    """An array may be read as a tensor. PyTorch's version of NumPy's arithmetic gives other types."""
    if proxy.node.op != "placeholder":
        _leave_to_python("NumPy")
    dynamos(array, proxy, *args, **kwargs)


@corrects(variables.BuiltinVariable, "call_function")
def _call_builtin(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's numbers keep their types through Python's arithmetic."""
    is_arithmetic = getattr(function.fn, "__module__", None) == "_operator" or function.fn in (abs, round, isinstance)
    if is_arithmetic and not kwargs and any(map(_is_numpy_number, args)):
        are_numbers = all(isinstance(it.realize(), ConstantVariable) for it in args)
        with suppress(NotImplementedError, TypeError):  # Dynamo raises the error where the model can catch it.
            if are_numbers or function.fn is isinstance:
                value = function.fn(*map(_real_value, args))
                return _numpy_number(value) if isinstance(value, numpy.generic) else ConstantVariable.create(value)
    return dynamos(function, tx, args, kwargs)


def _is_numpy_number(variable: Any) -> bool:
    return (variable.is_realized() and "numpy_number" in vars(variable.realize())) or isinstance(
        _peek(variable), numpy.generic
    )


def _peek(variable: Any) -> Any:
    """What a variable that has not been read yet stands for. Reading it would add guards."""
    return None if variable.is_realized() else variable.peek_value()


@corrects(variables.BuiltinVariable, "_call_min_max_binary")
def _choose(dynamos: Any, function: Any, tx: Any, first: Any, second: Any) -> Any:
    """Python's `max` gives one of its operands, which may be no tensor, and passes over a NaN that comes second."""
    if any(isinstance(operand, variables.TensorVariable) for operand in (first, second)):
        _leave_to_python(f"`{function.fn.__name__}` on tensors")
    return dynamos(function, tx, first, second)


@corrects(lists, "iter_contains")
def _contains(dynamos: Any, items: Any, wanted: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo looks for a constant only among constants, as if `1 in x.shape` could not hold of a symbol."""
    items = [item.realize() for item in items]
    if wanted.is_python_constant() and isinstance(wanted.as_python_constant(), numbers.Number):
        if any(isinstance(item, variables.TensorVariable) for item in items):
            _leave_to_python("`in` on a list of tensors")
        symbols = [item.sym_num for item in items if isinstance(item, tensor.SymNodeVariable)]
        if any(symbol == wanted.as_python_constant() for symbol in symbols):
            return ConstantVariable.create(True)
    return dynamos(items, wanted, tx, *args, **kwargs)


@corrects(Tracer, "_load_attr")
def _read_attribute(dynamos: Any, tx: Any, name: str) -> None:
    if name == "move_to_end" and tx.stack[-1].source:  # The new order would not be kept.
        _leave_to_python("`move_to_end`")
    if name in _OF_MEMORY and isinstance(tx.stack[-1].realize(), variables.TensorVariable) and not is_library(tx):
        _leave_to_python(f"`Tensor.{name}`")
    dynamos(tx, name)


@corrects(SideEffects, "store_attr")
def _write_attribute(dynamos: Any, effects: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(owner, variables.UserDefinedClassVariable):  # Its instances would go on giving the old value.
        _leave_to_python("an assignment to an attribute of a class")
    dynamos(effects, owner, *args, **kwargs)


@corrects(getattr(dicts, "DunderDictVariable", None), "reconstruct")
def _return_attributes(dynamos: Any, table: Any, writer: Any) -> None:
    if not table.source:  # It would be empty.
        _leave_to_python("code that keeps the `__dict__` of a new object")
    dynamos(table, writer)


@corrects(functions.WrapperUserFunctionVariable, "call_function")
def _call_cached(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo ignores `functools.cache`, which is right only if the function would give the same again."""
    if not hasattr(function.wrapper_obj, "cache_info") or function.wrapper_obj.__module__.startswith("torch."):
        return dynamos(function, tx, args, kwargs)
    graph, before = tx.output.graph, _effects(tx)
    known = set(graph.nodes)
    result = dynamos(function, tx, args, kwargs)
    nodes = [node for node in graph.nodes if node not in known]
    reads_tensors = any(
        isinstance(operand.meta.get("example_value"), Tensor) and (operand in known or operand.op == "placeholder")
        for node in nodes
        for operand in (node, *node.all_input_nodes)
    )
    is_random = any(word in str(node.target) for node in nodes for word in _DRAWING)
    if reads_tensors or is_random or _effects(tx) != before or _is_stale(function, args, kwargs, result):
        _leave_to_python("a function that caches its results")
    return result


_DRAWING = ("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "poisson", "exponential_", "empty")


def _effects(tx: Any) -> list[Any]:
    effects = tx.output.side_effects
    return [id(variable) for variable in effects._get_modified_vars() if was_there_before(variable)]


def _is_stale(function: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether the cache holds another constant than the function would give now."""
    args = [*function.self_args(), *args]
    if not all(isinstance(it.realize(), ConstantVariable) for it in (*args, *kwargs.values())):
        return False
    if not isinstance(result.realize(), ConstantVariable):
        return isinstance(result.realize(), tensor.SymNodeVariable)  # It has been seen to change.
    cached = function.wrapper_obj(*map(_real_value, args), **{name: _real_value(it) for name, it in kwargs.items()})
    return bool(cached != result.as_python_constant())


@corrects(OutputGraph, "remove_unused_graphargs")
def _remove_unused(dynamos: Any, output: Any) -> None:
    """Dynamo drops an unused `x[positions]`, which may have to raise an error. It keeps method calls."""
    for node in output.graph.find_nodes(op="call_function", target=operator.getitem):
        operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
        if not node.users and sum(isinstance(operand, Tensor) for operand in operands) > 1:
            with output.graph.inserting_after(node):
                output.graph.call_method("__getitem__", node.args).meta = dict(node.meta)
    dynamos(output)
