"""Adds the guards that TorchDynamo leaves out, without which it would run stale code.

`expected` and `distinct` are guards of our own. Dynamo's dispatch runs them as Python, and `translate` turns them into
steps like any other.
"""

import os
import sys
import sysconfig
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch._dynamo import exc, guards, source, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables import lists
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.builder import VariableBuilder

from aicomp.frontend import private
from aicomp.frontend.capture import layers
from aicomp.frontend.capture.repairs import unnamed_scope
from aicomp.frontend.capture.work import corrects
from aicomp.frontend.guards import STEPS

_BY_IDENTITY = (type, types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType)
_TORCH = str(Path(torch.__file__).parent) + "/"
_TABLES = ("._parameters", "._buffers", "._modules", ".__dict__", "_hooks")
_STANDARD = sysconfig.get_path("stdlib")
_LITERALS = (str, bytes, int, bool, type(None))


def expected(builder: Any, guard: Any, kind: str, key: Any) -> None:
    """That a step from the guard's source gives what it does now."""
    code, names = STEPS[kind].format(guard.name, repr(key)), guards._get_closure_vars()
    _require(builder, f"{code} == ___expected", names | {"___expected": eval(code, names | builder.scope)})


def distinct(builder: Any, guard: Any, others: Sequence[Any]) -> None:
    """That no two of these sources give the same object."""
    identities = ", ".join(f"id({name})" for name in (guard.name, *(other.name for other in others)))
    _require(builder, f"len({{{identities}}}) == {len(others) + 1}", guards._get_closure_vars())


def _require(builder: Any, condition: str, names: dict[str, Any]) -> None:
    builder.add_python_lambda_leaf_guard_to_root([condition], [condition], names)


def expect(origin: Any, kind: str, key: Any = None) -> None:
    if origin is not None and can_guard(origin):
        known = vars(InstructionTranslator.current_tx().output).setdefault("aicomp_expected", set())
        if (origin, kind, key) not in known:
            known.add((origin, kind, key))
            install_guard(origin.make_guard(partial(expected, kind=kind, key=key)))


def can_guard(origin: Any) -> bool:
    while hasattr(origin, "base") and not isinstance(origin, source.SkipGuardSource):
        origin = origin.base
    return isinstance(origin, source.LocalSource | source.GlobalSource)


def is_library(tx: Any) -> bool:
    """Whether the code being traced is PyTorch's or Python's own."""
    return _is_library_file(tx.f_code.co_filename)


def _is_library_file(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return bool(is_standard or file.startswith((_TORCH, "<frozen")))


@corrects(VariableBuilder, "__call__")
def _read_value(dynamos: Any, builder: Any, value: Any) -> Any:
    origin, effects = builder.source, builder.tx.output.side_effects
    if not can_guard(origin):
        pass
    elif isinstance(value, types.FunctionType):
        install_guard(origin.make_guard(GuardBuilder.CLOSURE_MATCH))
    elif isinstance(value, _BY_IDENTITY):  # Some callables, such as `Tensor.relu`, have no guard.
        install_guard(origin.make_guard(GuardBuilder.ID_MATCH))
    elif isinstance(value, types.MethodType) and isinstance(value.__self__, type):
        install_guard(source.AttrSource(origin, "__self__").make_guard(GuardBuilder.ID_MATCH))
    elif isinstance(value, numpy.ndarray):  # It would pass for anything that converts to such a tensor.
        install_guard(origin.make_guard(GuardBuilder.TYPE_MATCH))
    elif value in effects:
        first = effects[value].source
        # Dynamo checks that two names still stand for one object, unless just one of them is global.
        if first and can_guard(first) and source.is_from_local_source(first) != source.is_from_local_source(origin):
            install_guard(origin.make_guard(partial(GuardBuilder.DUPLICATE_INPUT, source_b=first)))
    elif type(value) is OrderedDict and len(value) > 1 and all(type(key) in _LITERALS for key in value):
        expect(origin, "keys")  # Its own guard misses `move_to_end`.
    return dynamos(builder, value)


@corrects(Tracer, "_load_attr")
def _read_attribute(dynamos: Any, tx: Any, name: str) -> None:
    owner = tx.stack[-1]
    try:
        dynamos(tx, name)
    except exc.ObservedAttributeError:
        expect(owner.source, "has attribute", name)
        raise
    if _is_registered(owner.realize(), name):  # An attribute of the same name would hide it.
        install_guard(owner.source.make_guard(partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)))
    elif name == "__dict__":
        _expect_names(tx, owner)
    elif name == "is_leaf" and isinstance(owner.realize(), variables.TensorVariable):
        expect(owner.source, "attribute", name)
    elif isinstance(owner.realize(), variables.UserDefinedClassVariable) and not name.startswith("__"):
        value = tx.stack[-1]  # PyTorch 2.11 takes a class's numbers for constants.
        if type(value) is variables.ConstantVariable and not value.source and not is_library(tx):
            expect(owner.source, "attribute", name)


def _is_registered(owner: Any, name: str) -> bool:
    """Whether it names a weight or a layer of a module that was there before the call."""
    if not isinstance(owner, variables.UnspecializedNNModuleVariable) or not can_guard(owner.source):
        return False
    tables = vars(owner.value)
    return name not in tables and any(name in tables.get(it, ()) for it in ("_parameters", "_buffers", "_modules"))


def _expect_names(tx: Any, owner: Any) -> None:
    """Nothing guards which attributes `vars(owner)` has."""
    if owner.source and not is_library(tx) and isinstance(owner.realize(), variables.UserDefinedObjectVariable):
        expect(source.AttrSource(owner.source, "__dict__"), "keys")


@corrects(Tracer, "call_function")
def _call(dynamos: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> None:
    builtin = _builtin_of(function)
    if builtin is vars and args:
        _expect_names(tx, args[0])
    elif (builtin is hasattr and len(args) == 2) or (builtin is getattr and len(args) == 3):
        kinds = variables.PythonModuleVariable, variables.UserFunctionVariable, variables.SkipFunctionVariable
        if isinstance(args[0].realize(), kinds) and args[1].is_python_constant() and not is_library(tx):
            expect(args[0].source, "has attribute", args[1].as_python_constant())
    dynamos(tx, function, args, kwargs)


def _builtin_of(function: Any) -> Any:
    function = function.realize()
    return function.as_python_constant() if type(function).__name__.endswith("BuiltinVariable") else None


@corrects(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent")
def _read_item(dynamos: Any, table: Any, tx: Any, key: Any) -> Any:
    try:
        return dynamos(table, tx, key)
    except exc.ObservedKeyError:
        if key.is_python_constant() and type(key.as_python_constant()) in _LITERALS:
            expect(table.source, "contains", key.as_python_constant())
        else:
            table.install_dict_keys_match_guard()
            table.__contains__(key)
        raise


@corrects(variables.ConstDictVariable, "__contains__")
def _look_for_key(dynamos: Any, table: Any, key: Any) -> Any:
    """An object that is not a key now may be one of them in another call."""
    is_there = dynamos(table, key)
    if not is_there and table.source and isinstance(key.realize(), variables.UserDefinedObjectVariable):
        for other in table.items:
            _expect_two_objects(other.vt, key)
    return is_there


@corrects(variables.UserFunctionVariable, "get_source")
def _find_function(dynamos: Any, function: Any) -> Any:
    """Dynamo knows no source for the methods of a new object, and so guards nothing in their closures."""
    if (origin := dynamos(function)) or not _holds_state(function.fn):
        return origin
    output = InstructionTranslator.current_tx().output
    return source.GlobalSource(output.install_global_by_id("___function", function.fn))


def _holds_state(function: types.FunctionType) -> bool:
    held = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    is_own = not _is_library_file(function.__code__.co_filename) and function.__code__.co_filename != "<string>"
    return is_own and any(
        isinstance(it, list | dict | set | Tensor) or (hasattr(it, "__dict__") and not callable(it)) for it in held
    )


@corrects(Tracer, "load_builtin")
def _read_builtin(dynamos: Any, tx: Any, instruction: Any) -> None:
    """A global of the same name may come to hide it."""
    if not is_library(tx) and not instruction.argval.startswith("__"):
        name = tx.f_globals.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is tx.f_globals:
            expect(tx.import_source(name), "overrides", instruction.argval)
        else:
            expect(unnamed_scope(tx), "contains", instruction.argval)
    dynamos(tx, instruction)


@corrects(InliningInstructionTranslator, "get_globals_source_and_value")
def _read_global(dynamos: Any, tx: Any, name: str) -> Any:
    """Dynamo takes the standard library's globals for constants, even those of `os.getenv`."""
    *found, origin = dynamos(tx, name)
    is_environment = tx.f_globals is vars(os) and name == "environ"
    return *found, source.AttrSource(tx.import_source("os"), name) if is_environment else origin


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


def _expect_two_objects(left: Any, right: Any) -> None:
    """Dynamo guards only that two names for one object stay so."""
    left, right = left.realize(), right.realize()
    kinds = variables.ListVariable, variables.ConstDictVariable, variables.UserDefinedObjectVariable
    are_inputs = all(isinstance(it, kinds) and was_there_before(it) and can_guard(it.source) for it in (left, right))
    if (
        are_inputs
        and left.source != right.source
        and getattr(left, "value", left) is not getattr(right, "value", right)
    ):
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


def was_there_before(variable: Any) -> bool:
    return isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)


def guard_methods_and_hooks(settings: Callable[[], object]) -> None:
    """Called from a backend: has the frame compiled again if the settings, a hook or a method that it ran changes."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:
        return  # The graph is not Dynamo's.
    traced = {id(code) for code in output.traced_code}
    classes = {type(value) for value in output.side_effects.keepalive}
    methods = [(kind, name, _code(kind, name)) for kind in classes for name in set(_traced_names(kind, traced))]
    names = {str(node.target) for node in output.graph.find_nodes(op="call_method")}

    def observe() -> Any:
        return settings(), _global_hook_counts(), [*map(vars(Tensor).get, names)]

    def holds(_: Any) -> bool:
        return observe() == before and all(_code(kind, name) is code for kind, name, code in methods)

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, ["a method, a global hook or a setting changed"], None)

    before = observe()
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
