"""Elementwise operators."""

import math
from collections.abc import Callable

from aicomp.dialects.array import Array, Operand, full, number, where
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, converts, require

_UNARY = (
    "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh relu sigmoid silu"
)
_BINARY = {
    "mul": "mul.Tensor mul.Scalar prims::mul",
    "max": "maximum clamp_min clamp_min.Tensor",
    "min": "minimum clamp_max clamp_max.Tensor",
    "atan2": "atan2",
    "copysign": "copysign.Tensor copysign.Scalar",
    "floor_divide": "floor_divide floor_divide.Scalar",
    "remainder": "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    "fmod": "fmod.Tensor fmod.Scalar",
    **{fn: f"bitwise_{fn}.Tensor bitwise_{fn}.Scalar bitwise_{fn}.Scalar_Tensor" for fn in ("and", "or", "xor")},
    **{
        f"shift_{side}": f"bitwise_{side}_shift.Tensor bitwise_{side}_shift.Tensor_Scalar "
        f"bitwise_{side}_shift.Scalar_Tensor __{side[0]}shift__.Tensor __{side[0]}shift__.Scalar"
        for side in ("left", "right")
    },
}


def promote(call: Call, value: Operand) -> Array:
    """An operand in the type of the arithmetic. As in eager, a lone number is not rounded to 16 bits first."""
    if isinstance(value, Array) and value.rank:
        value = value.to(call.dtype)
    return number(value, call.dtype.widened)


def _formula(names: str, function: Callable[..., Array]) -> None:
    """For operators whose arguments are all operands."""
    converts(names)(lambda call, *operands: function(*[promote(call, operand) for operand in operands]))


def _function(names: str, fn: str) -> None:
    _formula(names, lambda x, *other: x.apply(fn, *other))


def _rounding(name: str) -> None:
    _formula(name, lambda x: x.apply(name) if x.dtype.is_float else x)


def _comparison(fn: str) -> None:
    @converts(f"{fn}.Tensor {fn}.Scalar")
    def compare(call: Call, x: Array, y: Operand) -> Array:
        dtype = call.common_dtype
        return number(x, dtype).apply(fn, number(y, dtype))


def _logical(fn: str) -> None:
    converts(f"logical_{fn}")(lambda call, x, y: x.to(DType.bool).apply(fn, y.to(DType.bool)))


for _name in _UNARY.split():
    _function(f"{_name} prims::{_name}", _name)
for _name, _operators in _BINARY.items():
    _function(_operators, _name)
for _name in ("floor", "ceil", "trunc", "round"):
    _rounding(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
for _name in ("and", "or", "xor"):
    _logical(_name)

_function("bitwise_not", "not")
_formula("reciprocal", lambda x: 1 / x)
_formula("frac", lambda x: x - x.apply("trunc"))
_formula("hardtanh", Array.clamp)
_formula("hardsigmoid", lambda x: (x + 3).clamp(0, 6) / 6)
_formula("hardswish", lambda x: x * (x + 3).clamp(0, 6) / 6)
_formula("leaky_relu _prelu_kernel", lambda x, slope: where(x > 0, x, x * slope))
_formula("threshold", lambda x, limit, value: where(x <= limit, value, x))
_formula("softplus", lambda x, beta, limit: where(x * beta > limit, x, (x * beta).apply("exp").apply("log1p") / beta))
_formula("mish", lambda x: x * x.apply("exp").apply("log1p").apply("tanh"))
_formula("elu", lambda x, alpha, scale, inner: where(x > 0, x * scale, (x * inner).apply("expm1") * (alpha * scale)))
_formula("hardshrink", lambda x, limit: where(abs(x) <= limit, 0, x))
_formula("softshrink", lambda x, limit: where(x > limit, x - limit, where(x < -limit, x + limit, x * 0)))
_formula("fmax", lambda x, y: where(x.apply("is_nan") | (y > x), y, x))
_formula("fmin", lambda x, y: where(x.apply("is_nan") | (y < x), y, x))
_formula("angle", lambda x: where(x.apply("is_nan"), x, where(x < 0, x.like(math.pi), 0)))
_formula("sign sgn", lambda x: x if x.dtype == DType.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))


@converts("add.Tensor add.Scalar prims::add")
def add(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    return promote(call, x) + _times(call, y, alpha)


@converts("sub.Tensor sub.Scalar prims::sub")
def subtract(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    return promote(call, x) - _times(call, y, alpha)


@converts("rsub.Tensor rsub.Scalar")
def subtract_from(call: Call, x: Array, y: Operand, alpha: Operand) -> Array:
    return subtract(call, y, x, alpha)


def _times(call: Call, value: Operand, factor: Operand) -> Array:
    return promote(call, value).scaled(promote(call, factor) if isinstance(factor, Array) else factor)


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(call: Call, x: Operand, y: Operand, rounding: str | None = None) -> Array:
    if rounding == "trunc" and call.dtype != call.dtype.widened and isinstance(y, Array) and y.size != 1:
        return divide(call, x, y).to(call.dtype).apply("trunc")  # Eager rounds this quotient to 16 bits first.
    return promote(call, x).apply(f"{rounding}_divide" if rounding else "div", promote(call, y))


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(call: Call, base: Operand, exponent: Operand) -> Array:
    x = promote(call, base)
    require(x.dtype != DType.bool, "there is no kernel for powers of bools")
    if isinstance(exponent, int | float):
        require(x.dtype.is_float or exponent >= 0, "an integer has no negative powers")
        # Eager PyTorch has the same special cases.
        cases: dict[float, Callable[[], Array]] = {
            0: lambda: full(1, x.shape, x.dtype),
            1: lambda: x,
            2: lambda: x * x,
            3: lambda: x * x * x,
            0.5: lambda: x.apply("sqrt"),
            -0.5: lambda: x.apply("rsqrt"),
            -1: lambda: 1 / x,
            -2: lambda: 1 / (x * x),
        }
        if exponent in cases:
            return cases[exponent]()
    return x.apply("pow", promote(call, exponent))


@converts("clamp clamp.Tensor")
def clamp(call: Call, x: Array, least: Operand | None, greatest: Operand | None) -> Array:
    x = promote(call, x)
    for fn, bound in (("max", least), ("min", greatest)):
        if isinstance(bound, int) and not x.dtype.is_float:
            require(x.dtype.limits[0] <= bound <= x.dtype.limits[1], f"the bound {bound} does not fit {x.dtype!r}")
        x = x if bound is None else x.apply(fn, promote(call, bound))
    return x


@converts("gelu")
def gelu(call: Call, x: Array, approximate: str) -> Array:
    return x.apply("gelu_tanh" if approximate == "tanh" else "gelu")


@converts("log_sigmoid_forward")
def log_sigmoid(call: Call, x: Array) -> tuple[Array, Array]:
    saved = (-abs(x)).apply("exp")
    return x.minimum(0) - saved.apply("log1p"), saved


@converts("where.self")
def choose(call: Call, condition: Array, x: Array, y: Array) -> Array:
    return where(condition.to(DType.bool), x.to(call.dtype), y.to(call.dtype))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: Array, mask: Array, value: Operand) -> Array:
    return where(mask, number(value, x.dtype), x)


@converts("logical_not")
def logical_not(call: Call, x: Array) -> Array:
    return ~x.to(DType.bool)


@converts("isnan")
def is_nan(call: Call, x: Array) -> Array:
    return x.apply("is_nan")


@converts("isinf")
def is_infinite(call: Call, x: Array) -> Array:
    return abs(x).equals(math.inf) if x.dtype.is_float else full(False, x.shape, DType.bool)


@converts("signbit")
def sign_bit(call: Call, x: Array) -> Array:
    return (x.like(1).apply("copysign", x) if x.dtype.is_float else x) < 0


@converts("round.decimals")
def round_to_decimals(call: Call, x: Array, decimals: int) -> Array:
    require(x.dtype.is_float, "it rounds an integer")
    scale = 10.0 ** abs(decimals)
    return (x * scale).apply("round") / scale if decimals >= 0 else (x / scale).apply("round") * scale


@converts("hypot")
def hypotenuse(call: Call, x: Array, y: Array) -> Array:
    """By way of the ratio of the sides, whose square cannot overflow."""
    x, y = abs(promote(call, x)), abs(promote(call, y))
    longer = x.maximum(y)
    ratio = where(longer.equals(0), 0, x.minimum(y) / longer)
    return where(x.equals(math.inf) | y.equals(math.inf), math.inf, longer * (1 + ratio * ratio).apply("sqrt"))
