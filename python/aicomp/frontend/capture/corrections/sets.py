"""Dynamo goes through a set in the order of insertion. Python goes by hashes, and a number's never changes."""

import numbers
from contextvars import ContextVar
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables import lists

from aicomp.frontend.capture.corrections.tracing import SetVariable, current_tracer, is_library, leave_to_python
from aicomp.frontend.capture.corrections.work import corrects

_INDIFFERENT = (sorted, min, max, sum, any, all, set, frozenset)
_is_indifferent: ContextVar[bool] = ContextVar("is_indifferent", default=False)


@corrects(variables.BuiltinVariable, "call_function")
def _call_builtin(dynamos: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    token = _is_indifferent.set(any(function.fn is builtin for builtin in _INDIFFERENT))
    try:
        return dynamos(function, *args, **kwargs)
    finally:
        _is_indifferent.reset(token)


@corrects(SetVariable, "tp_iter_impl", may_be_missing=True)
@corrects(SetVariable, "unpack_var_sequence")
def _go_through(dynamos: Any, members: Any, tx: Any) -> Any:
    _put_in_order(members)
    return dynamos(members, tx)


@corrects(SetVariable, "call_method")
def _call_method(dynamos: Any, members: Any, tx: Any, name: str, *args: Any) -> Any:
    if name == "pop" and len(members.items) > 1 and not is_library(tx):
        leave_to_python("`pop` on a set")
    token = _is_indifferent.set(name != "__iter__")
    try:
        _put_in_order(members)
        return dynamos(members, tx, name, *args)
    finally:
        _is_indifferent.reset(token)


@corrects(lists.ListVariable, "call_method")
@corrects(lists.DequeVariable, "call_method")
def _call_list(dynamos: Any, items: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "extend" and args and isinstance(args[0].realize(), SetVariable):
        _put_in_order(args[0].realize())
    return dynamos(items, tx, name, args, kwargs)


def _put_in_order(members: Any) -> None:
    effects = current_tracer().output.side_effects
    is_as_it_was = members.source and not (members.is_mutable() and effects.is_modified(members))
    if len(members.items) < 2 or is_as_it_was or members.python_type() not in (set, frozenset):
        return
    if all(key.vt.is_python_constant() and _has_fixed_hash(key.vt.as_python_constant()) for key in members.items):
        keys = list(members.items)
        if order := _order_in_every_table([hash(key.vt.as_python_constant()) for key in keys]):
            members.items = {keys[position]: members.items[keys[position]] for position in order}
        elif not _is_indifferent.get() and not is_library(current_tracer()):
            leave_to_python("a loop over a set whose order depends on how it was made")


def _has_fixed_hash(value: Any) -> bool:
    return all(map(_has_fixed_hash, value)) if isinstance(value, tuple) else isinstance(value, numbers.Number)


def _order_in_every_table(hashes: list[int]) -> list[int] | None:
    """CPython puts a member at its hash modulo the table's size, which is a power of two and at most 3/5 full."""
    orders = set()
    for size in (1 << bits for bits in range(3, 32) if 5 * len(hashes) < 3 * ((1 << bits) - 1)):
        places = {value % size: position for position, value in enumerate(hashes)}
        orders.add(tuple(places[place] for place in sorted(places)))
    order, *others = orders
    return list(order) if len(order) == len(hashes) and not others else None
