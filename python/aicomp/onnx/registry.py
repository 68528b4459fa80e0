"""The table of ONNX operators, and ONNX's element types.

An operator is a function of its inputs, by position, and its attributes, by keyword; one that takes `opset`, `outputs`
or `first_dtype` is told the model's opset, its node's number of outputs or the type of its first input.
An attribute that a later opset made an input has the same name as that input, so one signature serves both.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from aicomp.errors import UnsupportedError
from onnx import TensorProto

Known = Annotated[Any, "known"]  # An input that decides shapes. It arrives as numbers in lists, which may be symbolic.
Condition = Annotated[Any, "condition"]  # As `Known` where it can be, and else a tensor.
Operand = Annotated[Any, "operand"]  # A tensor, or a Python number if it is a constant of rank 0.

DTYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    signature: inspect.Signature

    def kind_of(self, position: int) -> Any:
        """The annotation of an input."""
        parameters = list(self.signature.parameters.values())
        return parameters[position].annotation if position < len(parameters) else None


OPERATORS: dict[str, Operator] = {}


def defines[Function: Callable[..., Any]](names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names.split(), Operator(function, inspect.signature(function))))
        return function

    return register


def dtype_of(number: Any) -> torch.dtype:
    require(number in DTYPES, f"there are no kernels for the type {TensorProto.DataType.Name(number).lower()}")
    return DTYPES[number]


def lone(numbers: Any) -> Any:
    """The number in a known input of one element."""
    return lone(numbers[0]) if isinstance(numbers, list) else numbers


def widened(x: torch.Tensor) -> torch.Tensor:
    """In a type in which a sum of many of its elements is accurate."""
    return x.double() if x.dtype == torch.float64 or not x.is_floating_point() else x.float()


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)
