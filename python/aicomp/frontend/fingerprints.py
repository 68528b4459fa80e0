"""Describes Python values so that equal descriptions, even in another process, mean equal behaviour."""

import enum
import hashlib
import re
import sys
import types
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private

# Their `repr` tells all.
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
# For each size and each stride of a tensor, whether it may vary.
Freedom = tuple[tuple[bool, ...], tuple[bool, ...]]


class Describer:
    """Objects are numbered as they are met, so descriptions also say which of them are one and the same."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._met: list[object] = []
        self.opaque: list[object] = []  # Objects that only their address describes.

    def number(self, value: object) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._met)
            self._met.append(value)
        return self._numbers[id(value)]

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return repr(value)
        if kind in (tuple, list):
            return (kind.__name__, *map(self.describe, value))
        if kind in (set, frozenset):
            return (kind.__name__, *sorted((Describer().describe(item) for item in value), key=repr))
        if kind is slice:
            return ("slice", *map(self.describe, (value.start, value.stop, value.step)))
        if kind is types.CodeType:
            return f"{value.co_qualname} at {value.co_filename}:{value.co_firstlineno}", _code_digest(value)
        if kind is types.MethodType:
            return "method", self.describe(value.__func__), self.number(value.__self__)
        if kind in (types.UnionType, types.GenericAlias):
            return repr(value), self.describe(value.__args__)
        if isinstance(value, enum.Enum):
            return repr(value), self.describe(kind)
        if kind.__module__ == "numpy" and isinstance(value, sys.modules["numpy"].generic | sys.modules["numpy"].dtype):
            return kind.__name__, str(value)
        return self._describe_object(value), self.number(vars(value) if isinstance(value, types.ModuleType) else value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return f"module {value.__name__}"
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}{vars(value).get('_fields', '')}"
        if isinstance(value, types.FunctionType):
            return self.describe(value.__code__), self.number(value.__globals__)
        if isinstance(value, _BUILTINS) and isinstance(
            getattr(value, "__self__", None), types.ModuleType | type | None
        ):
            return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
        if isinstance(value, private.OPERATORS):
            return str(value)
        if type(value).__module__ in ("typing", "logging"):
            return repr(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if type(value) is object:
            return "a sentinel"
        self.opaque.append(value)
        return f"{type(value).__qualname__} at {id(value):#x}"


def describe_tensor(tensor: Any, freedom: Freedom) -> tuple[str, ...]:
    if not isinstance(tensor, Tensor) or not private.is_plain(tensor) or private.active_transform():
        return (type(tensor).__qualname__,)
    if tensor.dim() != len(freedom[0]):
        return (f"{tensor.dim()} dimensions",)
    return (
        f"{len(freedom[0])} dimensions",
        f"size {masked(tensor.shape, freedom[0])}".replace("None", "any"),
        f"strides {masked(tensor.stride(), freedom[1])}".replace("None", "any"),
        str(tensor.dtype),
        f"device {tensor.device}",
        f"requires_grad={tensor.requires_grad}",
        f"{type(tensor).__name__}{' conjugated' * tensor.is_conj()}{' negated' * tensor.is_neg()}",
    )


def masked(numbers: Sequence[int], is_free: Sequence[bool]) -> list[int | None]:
    return [None if free else number for number, free in zip(numbers, is_free, strict=True)]


def _code_digest(code: types.CodeType) -> str:
    return _digest_by_identity(code, id(code))  # Code objects that compare equal may still differ.


@lru_cache(4096)
def _digest_by_identity(code: types.CodeType, _: int) -> str:
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    facts = (
        code.co_code,
        code.co_exceptiontable,
        code.co_linetable,
        counts,
        names,
        Describer().describe(code.co_consts),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
