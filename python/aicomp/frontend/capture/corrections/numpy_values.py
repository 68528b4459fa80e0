"""Dynamo runs NumPy's functions in PyTorch, with other types and other random numbers. NumPy runs them instead."""

import numbers
import types
from contextlib import suppress
from typing import Any, cast

import numpy
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable, builder, misc, tensor

from aicomp.frontend.capture.corrections.tracing import can_guard, leave_to_python
from aicomp.frontend.capture.corrections.work import corrects

_NUMPY_FACTS = (numpy.dtype, numpy.finfo, numpy.iinfo, numpy.issubdtype)  # Dynamo asks NumPy itself.


@corrects(builder.VariableBuilder, "__call__")
def _read_number(dynamos: Any, reader: Any, value: Any) -> Any:
    origin = reader.source
    if can_guard(origin) and isinstance(value, numpy.generic) and isinstance(value, numbers.Real):
        install_guard(origin.make_guard(GuardBuilder.TYPE_MATCH), origin.make_guard(GuardBuilder.EQUALS_MATCH))
        return _numpy_number(value, source=origin)
    return dynamos(reader, value)


def _numpy_number(value: Any, **origin: Any) -> Any:
    """To PyTorch it is a plain number. Dynamo would take it for a tensor, which promotes to other types."""
    variable = ConstantVariable(value.item(), **origin)
    vars(variable)["numpy_number"] = value
    return variable


def _is_numpy_number(variable: Any) -> bool:
    """It does not read a variable that has not been read yet, which would add guards."""
    if variable.is_realized():
        return "numpy_number" in vars(variable.realize())
    return isinstance(variable.peek_value(), numpy.generic)


def _real_value(constant: Any) -> Any:
    return vars(constant.realize()).get("numpy_number", constant.as_python_constant())


@corrects(PyCodegen, "__call__")
def _write_number(dynamos: Any, writer: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """One that leaves the frame is NumPy's again."""
    if type(value) is not ConstantVariable or not _is_numpy_number(value):
        return cast(None, dynamos(writer, value, *args, **kwargs))
    writer.add_push_null(lambda: writer.load_import_from("numpy", type(_real_value(value)).__name__))
    writer.extend_output([writer.create_load_const(value.value), *create_call_function(1, False)])


@corrects(misc.NumpyVariable, "call_function")
def _call_numpy(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """NumPy itself works out a number, such as `np.sqrt(width)`, from constants."""
    if any(function.value is fact for fact in _NUMPY_FACTS):
        return dynamos(function, tx, args, kwargs)
    is_pure = "random" not in (getattr(function.value, "__module__", None) or type(function.value).__module__)
    is_pure &= isinstance(getattr(function.value, "__self__", numpy), types.ModuleType)  # No method of a generator.
    if is_pure and all(operand.is_python_constant() for operand in (*args, *kwargs.values())):
        value = function.value(*map(_real_value, args), **{name: _real_value(it) for name, it in kwargs.items()})
        if isinstance(value, numpy.generic) and isinstance(value, numbers.Real | numpy.bool_):
            return _numpy_number(value)
    leave_to_python("NumPy")


@corrects(variables.BuiltinVariable, "call_function")
def _call_builtin(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's numbers keep their types through Python's arithmetic."""
    is_arithmetic = getattr(function.fn, "__module__", None) == "_operator" or function.fn in (abs, round, isinstance)
    if function.fn in (type, repr) and len(args) == 1 and _is_numpy_number(args[0]):
        leave_to_python("NumPy")
    if is_arithmetic and not kwargs and any(map(_is_numpy_number, args)):
        are_numbers = all(isinstance(it.realize(), ConstantVariable) for it in args)
        with suppress(NotImplementedError, TypeError):  # Dynamo raises the error where the model can catch it.
            if are_numbers or function.fn is isinstance:
                value = function.fn(*map(_real_value, args))
                return _numpy_number(value) if isinstance(value, numpy.generic) else ConstantVariable.create(value)
    return dynamos(function, tx, args, kwargs)


@corrects(tensor.NumpyNdarrayVariable, "__init__")
def _make_array(dynamos: Any, array: Any, proxy: Any, *args: Any, **kwargs: Any) -> None:
    """An array may be read as a tensor. PyTorch's version of NumPy's arithmetic gives other types."""
    if proxy.node.op != "placeholder":
        leave_to_python("NumPy")
    dynamos(array, proxy, *args, **kwargs)
