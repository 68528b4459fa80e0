"""Guards that two objects are still two. Dynamo guards only that two names for one object stay so."""

import types
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import lists

from aicomp.frontend.capture.corrections.tracing import can_guard, distinct, was_there_before
from aicomp.frontend.capture.corrections.work import corrects

_TABLES = ("._parameters", "._buffers", "._modules", ".__dict__", "_hooks")


def _compare(dynamos: Any, tx: Any, operands: Any, kwargs: Any) -> Any:
    """Most objects are equal only to themselves."""
    result = dynamos(tx, operands, kwargs)
    _expect_two_objects(*operands)
    return result


for _comparison in ("is", "is not", "==", "!="):
    corrects(symbolic_convert.compare_op_handlers, _comparison)(_compare)


@corrects(lists, "iter_contains")
def _search(dynamos: Any, items: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
    for item in (items := list(items)):
        _expect_two_objects(item, wanted)
    return dynamos(items, wanted, *args, **kwargs)


@corrects(variables.ConstDictVariable, "__contains__")
def _look_for_key(dynamos: Any, table: Any, key: Any) -> Any:
    _expect_other_keys(table, key)
    return dynamos(table, key)


@corrects(variables.ConstDictVariable, "_lookup_key", may_be_missing=True)
def _look_up(dynamos: Any, table: Any, tx: Any, key: Any) -> Any:
    _expect_other_keys(table, key)
    return dynamos(table, tx, key)


def _expect_other_keys(table: Any, key: Any) -> None:
    """An object that is not one of the keys now may be in another call."""
    if table.source and isinstance(key.realize(), variables.UserDefinedObjectVariable):
        for other in table.items:
            _expect_two_objects(other.vt, key)


def _expect_two_objects(left: Any, right: Any) -> None:
    left, right = left.realize(), right.realize()
    kinds = variables.ListVariable, variables.ConstDictVariable, variables.UserDefinedObjectVariable
    are_inputs = all(isinstance(it, kinds) and was_there_before(it) and can_guard(it.source) for it in (left, right))
    are_two = vars(left).get("value", left) is not vars(right).get("value", right)
    if are_inputs and are_two and left.source != right.source:
        install_guard(left.source.make_guard(partial(distinct, others=[right.source])))


@corrects(OutputGraph, "compile_subgraph")
def _end_graph(dynamos: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """An object that is changed must not come to be one that was traced as another."""
    effects, groups = output.side_effects, defaultdict(list)
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if not isinstance(value, Tensor | types.CellType) and type(value) is not object and _may_be_shared(variable):
            groups[type(value)].append(variable)
    for group in groups.values():
        first, *others = dict.fromkeys(variable.source for variable in group)
        if others and any(map(effects.is_modified, group)):
            install_guard(first.make_guard(partial(distinct, others=others)))
    return dynamos(output, *args, **kwargs)


def _may_be_shared(variable: Any) -> bool:
    """A module's own tables are not, and nor is the dictionary of a call's keywords."""
    if variable is None or not was_there_before(variable) or not can_guard(variable.source):
        return False
    return variable.source.name != "L['kwargs']" and not variable.source.name.endswith(_TABLES)
