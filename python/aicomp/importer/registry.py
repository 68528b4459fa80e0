"""What a converter is, and the table of them.

A converter takes a `Call` and then the operator's arguments in the order of its schema, defaults included. Tensors
and floats that come from sizes arrive as `Array`s, and integers that come from sizes as `Expr`s. It gives a result, or
a tuple in which a function stands for a result that is seldom used. The caller casts each result to the type that
eager PyTorch gives it, and never asks for one that is empty.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from aicomp.dialects.array import Array
from aicomp.dtypes import DType
from aicomp.errors import UnsupportedError
from aicomp.importer.sizes import Sizes
from aicomp.symbolic import Shape

Results = Sequence[Array | Callable[[], Array]]
type Converter = Callable[..., Array | Results]
CONVERTERS: dict[str, Converter] = {}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}


@dataclass(frozen=True)
class Call:
    """One use of an operator. `examples` and `results` are its arguments and its results, on fake tensors."""

    sizes: Sizes
    examples: Sequence[Any]
    results: Sequence[Any]

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self.results[0].shape)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.results[0].dtype)

    @property
    def is_cpu(self) -> bool:
        return bool(self.results[0].device.type == "cpu")

    @property
    def common_dtype(self) -> DType:
        """The type that the first two arguments are promoted to."""
        stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
        with _disable_current_modes():
            operands: list[Any] = [
                torch.empty([0] * min(item.dim(), 1), dtype=item.dtype, device="meta")
                if isinstance(item, torch.Tensor)
                else stand_ins.get(type(item), item)
                for item in self.examples[:2]
            ]
            return dtype_of(torch.result_type(*operands))


def converts[C: Converter](names: str) -> Callable[[C], C]:
    """The names are like "relu", "add.Tensor" or "prims::iota"."""

    def register(converter: C) -> C:
        for name in names.split():
            CONVERTERS[name if "::" in name else f"aten::{name}"] = converter
        return converter

    return register


def has_kernels(dtype: torch.dtype) -> bool:
    return dtype in _DTYPES


def dtype_of(dtype: torch.dtype) -> DType:
    require(has_kernels(dtype), f"there are no kernels for {dtype}")
    return _DTYPES[dtype]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)
