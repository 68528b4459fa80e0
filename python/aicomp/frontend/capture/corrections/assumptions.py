"""Guards what Dynamo assumes about attributes, keys, functions and globals, lest it run stale code."""

import os
import sys
import types
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
from torch import Tensor
from torch._dynamo import exc, source, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Tracer
from torch._dynamo.variables.builder import VariableBuilder

from aicomp.frontend.capture.corrections.repairs import unnamed_scope
from aicomp.frontend.capture.corrections.tracing import (
    can_guard,
    current_tracer,
    expect,
    is_library,
    is_library_file,
)
from aicomp.frontend.capture.corrections.work import corrects

_BY_IDENTITY = (type, types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType)
_HAS_OBJECT_PROTOCOL = hasattr(variables, "object_protocol")  # PyTorch 2.11 has not.
# They remember a class as it first was.
_CACHES_OF_CLASSES = (("object_protocol", "_get_cached_slots"), ("base", "_tp_type"), ("base", "_compute_slotdefs"))
_LITERALS = (str, bytes, int, bool, type(None))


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


@corrects(symbolic_convert, "generic_bool", may_be_missing=True)
@corrects(symbolic_convert, "generic_is_true", may_be_missing=True)
@corrects(variables.builtin, "generic_bool", may_be_missing=True)
@corrects(variables.builtin, "generic_is_true", may_be_missing=True)
def _test_truth(dynamos: Any, tx: Any, value: Any) -> Any:
    if not is_library(tx) and isinstance(value, variables.UserDefinedObjectVariable):
        _expect_truth_methods(value)
        for owner, name in _CACHES_OF_CLASSES:
            if cache := getattr(getattr(variables, owner), name, None):
                cache.cache_clear()
    return dynamos(tx, value)


@corrects(None if _HAS_OBJECT_PROTOCOL else variables.UserDefinedObjectVariable, "var_getattr")
def _look_for_truth(dynamos: Any, value: Any, tx: Any, name: str) -> Any:
    """PyTorch 2.11 tests an object by looking for the method."""
    if name == "__bool__" and not is_library(tx):
        _expect_truth_methods(value)
    return dynamos(value, tx, name)


def _expect_truth_methods(value: Any) -> None:
    """An object is true until its class gets one of these methods."""
    for name in ("__bool__", "__len__") if value.source else ():
        expect(source.TypeSource(value.source), "has attribute", name)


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
        if not _HAS_OBJECT_PROTOCOL:
            tx.exn_vt_stack.get_current_exception().args = [key]  # It has a text of Dynamo's own.
        raise


@corrects(variables.UserFunctionVariable, "get_source")
def _find_function(dynamos: Any, function: Any) -> Any:
    """Dynamo knows no source for the methods of a new object, and so guards nothing in their closures."""
    if (origin := dynamos(function)) or not _holds_state(function.fn):
        return origin
    return source.GlobalSource(current_tracer().output.install_global_by_id("___function", function.fn))


def _holds_state(function: types.FunctionType) -> bool:
    held = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    is_own = not is_library_file(function.__code__.co_filename) and function.__code__.co_filename != "<string>"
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
