"""TorchDynamo imitates Python as it traces. Where the imitation differs, it is put right, or Python runs that code."""

import inspect
import numbers
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn, cast

import numpy
from torch import Tensor
from torch._dynamo import exc, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import ConstantVariable, builder, dicts, functions, lists, misc, tensor, user_defined
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from aicomp.frontend.capture.assumptions import can_guard, expect, was_there_before
from aicomp.frontend.capture.work import corrects

_NUMPY_FACTS = (numpy.dtype, numpy.finfo, numpy.iinfo, numpy.issubdtype)  # Dynamo asks NumPy itself.


def leave_to_python(what: str) -> NoReturn:
    exc.unimplemented(gb_type="aicomp", context="", explanation=f"Python runs {what}", hints=[])


@corrects(user_defined, "call_random_fn")
@corrects(misc, "call_random_fn")
def _draw_random(*_: Any) -> NoReturn:
    """Dynamo passes the number as a tensor of the wrong type, and some it draws only once."""
    leave_to_python("the `random` module")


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
    leave_to_python("NumPy")


def _real_value(constant: Any) -> Any:
    return vars(constant.realize()).get("numpy_number", constant.as_python_constant())


@corrects(tensor.NumpyNdarrayVariable, "__init__")
def _make_array(dynamos: Any, array: Any, proxy: Any, *args: Any, **kwargs: Any) -> None:
    """An array may be read as a tensor. PyTorch's version of NumPy's arithmetic gives other types."""
    if proxy.node.op != "placeholder":
        leave_to_python("NumPy")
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
    """Python's `max` gives one of its operands, with that one's type, and passes over a NaN that comes second."""
    if any(isinstance(operand, variables.TensorVariable) for operand in (first, second)):
        leave_to_python(f"`{function.fn.__name__}` on tensors")
    kinds = {it.python_type() for it in (first, second) if it is not None}
    if kinds == {int, float} and any(isinstance(it, tensor.SymNodeVariable) for it in (first, second)):
        left, right = (it.sym_num if isinstance(it, tensor.SymNodeVariable) else it.value for it in (first, second))
        return second if (right > left if function.fn is max else right < left) else first
    return dynamos(function, tx, first, second)


@corrects(lists, "iter_contains")
def _contains(dynamos: Any, items: Any, wanted: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo looks for a constant only among constants, as if `1 in x.shape` could not hold of a symbol."""
    items = [item.realize() for item in items]
    if wanted.is_python_constant() and isinstance(wanted.as_python_constant(), numbers.Number):
        if any(isinstance(item, variables.TensorVariable) for item in items):
            leave_to_python("`in` on a list of tensors")
        symbols = [item.sym_num for item in items if isinstance(item, tensor.SymNodeVariable)]
        if any(symbol == wanted.as_python_constant() for symbol in symbols):
            return ConstantVariable.create(True)
    return dynamos(items, wanted, tx, *args, **kwargs)


@corrects(lists.RangeVariable if hasattr(lists.RangeVariable, "sq_contains") else None, "sq_contains")
def _is_in_range(dynamos: Any, *args: Any) -> Any:
    result = dynamos(*args)  # It is a count.
    return ConstantVariable.create(bool(result.value)) if type(result) is ConstantVariable else result


@corrects(symbolic_convert.compare_op_handlers, "is")
@corrects(symbolic_convert.compare_op_handlers, "is not")
def _is_same(dynamos: Any, tx: Any, operands: Any, kwargs: Any) -> Any:
    """A comparison of symbolic sizes is `True` or `False` itself."""

    def settled(operand: Any, other: Any) -> Any:
        is_symbol = isinstance(operand, tensor.SymNodeVariable) and operand.python_type() is bool
        return ConstantVariable.create(bool(operand.sym_num)) if is_symbol and other.python_type() is bool else operand

    left, right = (operand.realize() for operand in operands)
    return dynamos(tx, [settled(left, right), settled(right, left)], kwargs)


def _backwards(items: list[Any]) -> Iterator[Any]:
    for position in range(len(items) - 1, -1, -1):
        if position >= len(items):
            return
        yield items[position]


@corrects(variables.BuiltinVariable, "call_reversed")
def _reverse(dynamos: Any, function: Any, tx: Any, items: Any) -> Any:
    """Dynamo copies the list, and so misses what the loop writes to it."""
    if type(items) is variables.ListVariable:
        return variables.UserFunctionVariable(cast(Any, _backwards)).call_function(tx, [items], {})
    return dynamos(function, tx, items)


@corrects(ContextWrappingVariable, "call_function")
def _decorate(dynamos: Any, mode: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The mode would end before the generator had begun to run."""
    if any(
        isinstance(it, functions.BaseUserFunctionVariable) and it.get_code().co_flags & inspect.CO_GENERATOR
        for it in args
    ):
        leave_to_python("a generator that is decorated with a mode")
    return dynamos(mode, tx, args, kwargs)


@corrects(variables.ConstDictVariable, "call_method")
def _call_dictionary(dynamos: Any, table: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo runs a generator to its end before it inserts anything."""
    source = args[0].realize() if name == "update" and args else None
    if isinstance(source, functions.LocalGeneratorObjectVariable):
        return variables.UserFunctionVariable(cast(Any, _insert_each)).call_function(tx, [table, source], kwargs)
    return dynamos(table, tx, name, args, kwargs)


def _insert_each(table: dict[Any, Any], pairs: Iterator[Any], /, **named: Any) -> None:
    for key, value in pairs:
        table[key] = value
    table.update(named)


@corrects(misc.StringFormatVariable, "__init__")
def _format(dynamos: Any, text: Any, template: str, values: Any, *args: Any, **kwargs: Any) -> None:
    """Text with symbols in it is made after the graph has run, by when a list in it may have changed."""
    kept = [
        variables.ListVariable(list(it.items), mutation_type=ValueMutationNew())
        if type(it) is variables.ListVariable
        else it
        for it in values
    ]
    dynamos(text, template, kept, *args, **kwargs)


@corrects(Tracer, "_load_attr")
def _read_attribute(dynamos: Any, tx: Any, name: str) -> None:
    if name == "move_to_end" and tx.stack[-1].source:  # The new order would not be kept.
        leave_to_python("`move_to_end`")
    dynamos(tx, name)


@corrects(SideEffects, "store_attr")
def _write_attribute(dynamos: Any, effects: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(owner, variables.UserDefinedClassVariable):  # Its instances would go on giving the old value.
        leave_to_python("an assignment to an attribute of a class")
    table = getattr(owner, "value", None)
    if isinstance(table, dict) and getattr(table, "__dict__", None) is table:  # Its items would stay as they were.
        leave_to_python("an assignment to a dictionary that is its own attributes")
    dynamos(effects, owner, *args, **kwargs)


@corrects(getattr(dicts, "DunderDictVariable", None), "reconstruct")
def _return_attributes(dynamos: Any, table: Any, writer: Any) -> None:
    if not table.source:  # It would be empty.
        leave_to_python("code that keeps the `__dict__` of a new object")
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
        leave_to_python("a function that caches its results")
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
