"""Elementwise operators, casts and quantisation."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aicomp.onnx.registry import Known, Operand, defines, require

_SAME_NAMES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round "
    "Sigmoid Sin Sinh Sqrt Tan Tanh IsNaN"
)
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAMES.split()},
    "Not": torch.logical_not,
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Identity": lambda x: x,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": lambda x, y: x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc"),
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}


def _plain(name: str, function: Callable[..., Any]) -> None:
    defines(name)(lambda *operands: function(*operands))


for _name, _function in (_UNARY | _BINARY).items():
    _plain(_name, _function)

defines("Where")(lambda condition, x, y: torch.where(condition, x, y))
defines("Max")(lambda *operands: reduce(torch.maximum, operands))
defines("Min")(lambda *operands: reduce(torch.minimum, operands))
defines("Sum")(lambda *operands: reduce(torch.add, operands))
defines("Mean")(lambda *operands: reduce(torch.add, operands) / len(operands))
defines("Mod")(lambda x, y, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y))
defines("BitShift")(lambda x, y, direction: x << y if direction == "LEFT" else x >> y)
defines("Elu")(lambda x, alpha=1.0: F.elu(x, alpha))
defines("Celu")(lambda x, alpha=1.0: F.celu(x, alpha))
defines("Selu")(lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: F.elu(x, alpha) * gamma)
defines("Gelu")(lambda x, approximate="none": F.gelu(x, approximate=approximate))
defines("LeakyRelu")(lambda x, alpha=0.01: F.leaky_relu(x, alpha))
defines("ThresholdedRelu")(lambda x, alpha=1.0: torch.where(x > alpha, x, 0))
defines("Shrink")(lambda x, bias=0.0, lambd=0.5: torch.where(x.abs() > lambd, x - x.sign() * bias, 0).to(x.dtype))
defines("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1))
# The other attributes are about 8-bit floats.
defines("Cast")(lambda x, to, saturate=1, round_mode="up": x.to(to))
defines("CastLike")(lambda x, model, saturate=1, round_mode="up": x.to(model.dtype))


@defines("Pow")
def power(x: Tensor, exponent: Operand) -> Tensor:
    if isinstance(exponent, Tensor) and exponent.dtype != x.dtype:
        return (x.double() ** exponent.double()).to(x.dtype)
    return (x**exponent).to(x.dtype)


@defines("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@defines("IsInf")
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@defines("Dropout")
def dropout(x: Tensor, ratio: Any = None, training_mode: Known = None, seed: int = 0) -> tuple[Tensor, Tensor]:
    require(not training_mode, "it draws random numbers")
    return x, torch.ones_like(x, dtype=torch.bool)


def along(x: Tensor, parameter: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each position on an axis, or for each block of positions."""
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return (
        parameter.reshape(())
        if parameter.numel() == 1
        else parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    )


@defines("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    saturate: int = 1,
) -> Tensor:
    dtype = (output_dtype or torch.uint8) if zero is None else zero.dtype
    steps = (x / along(x, scale, axis, block_size)).round().float()
    steps = steps if zero is None else steps + along(x, zero, axis, block_size)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def centered(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.int() if zero is None else x.int() - along(x, zero, axis, block_size).int()


@defines("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0, output_dtype: Any = None
) -> Tensor:
    values = centered(x, zero, axis, block_size).float() * along(x, scale, axis, block_size).float()
    return values.to(output_dtype or scale.dtype)
