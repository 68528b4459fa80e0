"""Dynamo imitates Python's builtins and containers. Where it differs, it is put right, or Python runs that code."""

import numbers
import random
from collections import deque
from collections.abc import Iterator, KeysView
from typing import Any, NoReturn, cast

from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import ConstantVariable, builder, dicts, functions, lists, misc, tensor, user_defined
from torch._dynamo.variables.base import ValueMutationNew

from aicomp.frontend.capture.corrections.tracing import can_guard, expect, leave_to_python, was_there_before
from aicomp.frontend.capture.corrections.work import corrects


@corrects(user_defined, "call_random_fn")
@corrects(misc, "call_random_fn")
def _draw_random(*_: Any) -> NoReturn:
    """Dynamo passes the number as a tensor of the wrong type, and some it draws only once."""
    leave_to_python("the `random` module")


@corrects(builder.VariableBuilder, "__call__")
def _read_value(dynamos: Any, reader: Any, value: Any) -> Any:
    origin = reader.source
    if can_guard(origin) and type(value) is random.Random:  # Its state would be compiled in.
        install_guard(origin.make_guard(GuardBuilder.TYPE_MATCH))
        return user_defined.UserDefinedObjectVariable(value, source=origin)
    if isinstance(value, KeysView) and _has_changed_a_dictionary(reader.tx):
        leave_to_python("code that reads a stored `dict.keys()` after changing a dictionary")  # It would be a copy.
    variable = dynamos(reader, value)
    if type(value) is deque:
        expect(origin, "attribute", "maxlen")
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def _has_changed_a_dictionary(tx: Any) -> bool:
    kinds = variables.ConstDictVariable, user_defined.UserDefinedDictVariable
    return any(isinstance(it, kinds) and was_there_before(it) for it in tx.output.side_effects._get_modified_vars())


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


@corrects(variables.BuiltinVariable, "call_str", may_be_missing=True)
def _as_text(dynamos: Any, function: Any, tx: Any, value: Any) -> Any:
    """Some errors have a form of their own, as a `KeyError` quotes its key."""
    if type(value) is cast(Any, misc).ExceptionVariable and all(part.is_python_constant() for part in value.args):
        return ConstantVariable.create(str(value.exc_type(*(part.as_python_constant() for part in value.args))))
    return dynamos(function, tx, value)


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


@corrects(lists.RangeVariable, "sq_contains" if hasattr(lists.RangeVariable, "sq_contains") else "call_method")
def _is_in_range(dynamos: Any, sequence: Any, tx: Any, asked: Any, *args: Any) -> Any:
    """Dynamo answers with a count."""
    result, is_asked = dynamos(sequence, tx, asked, *args), not isinstance(asked, str) or asked == "__contains__"
    return ConstantVariable.create(bool(result.value)) if is_asked and type(result) is ConstantVariable else result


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


@corrects(variables.ConstDictVariable, "call_method")
def _call_dictionary(dynamos: Any, table: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    source = args[0].realize() if name == "update" and args else None
    kind: Any = type(source.value) if isinstance(source, user_defined.UserDefinedDictVariable) else dict
    if kind.__iter__ is dict.__iter__ and kind.__getitem__ is not dict.__getitem__:  # Python does not call it.
        leave_to_python("a copy of a dictionary that has its own `__getitem__`")
    if isinstance(source, functions.LocalGeneratorObjectVariable):  # It would run to its end before any insertion.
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
    table = vars(owner.realize()).get("value")
    if isinstance(table, dict) and getattr(table, "__dict__", None) is table:  # Its items would stay as they were.
        leave_to_python("an assignment to a dictionary that is its own attributes")
    dynamos(effects, owner, *args, **kwargs)


@corrects(getattr(dicts, "DunderDictVariable", None), "reconstruct")
def _return_attributes(dynamos: Any, table: Any, writer: Any) -> None:
    if not table.source:  # It would be empty.
        leave_to_python("code that keeps the `__dict__` of a new object")
    dynamos(table, writer)
