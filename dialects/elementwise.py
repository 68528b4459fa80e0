"""What each elementwise function and each reduction computes, with eager PyTorch's corner cases.

The operands of a function have one type, which is not a 16-bit float: those are widened first.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from aicomp.dialects.scalar import Scalar, apply, check, constant, is_nan, select
from aicomp.dtypes import DType
from aicomp.runtime.program import Status


class Function(NamedTuple):
    compute: Callable[..., Scalar]
    accepts: Callable[[DType], bool]


def _floats(dtype: DType) -> bool:
    return dtype.is_float


def _bits(dtype: DType) -> bool:
    return not dtype.is_float


def _numbers(dtype: DType) -> bool:
    return dtype != DType.bool


def _anything(dtype: DType) -> bool:
    return True


def _math(name: str) -> Callable[..., Scalar]:
    return partial(apply, f"math.{name}")


def _by_kind(on_floats: str, on_signed: str, on_unsigned: str) -> Callable[[Scalar, Scalar], Scalar]:
    def compute(x: Scalar, y: Scalar) -> Scalar:
        return apply(
            f"arith.{on_floats if x.dtype.is_float else on_signed if x.dtype.is_signed else on_unsigned}", x, y
        )

    return compute


maximum = _by_kind("maximumf", "maxsi", "maxui")
minimum = _by_kind("minimumf", "minsi", "minui")


def add(x: Scalar, y: Scalar) -> Scalar:
    return x | y if x.dtype == DType.bool else x + y


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("math.exp", -x))


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("math.erf", x * math.sqrt(0.5)))


def gelu_tanh(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("math.tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def _safe_divisor(y: Scalar) -> Scalar:
    """Hardware traps on division by 0, and on the least integer over -1, so neither reaches it."""
    traps = y.equals(0) | y.equals(-1) if y.dtype.is_signed else y.equals(0)
    return check(y.differs(0), select(traps, y.like(1), y), Status.DIVISION_BY_ZERO)


def trunc_divide(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype.is_float:
        return apply("math.trunc", x / y)
    if not x.dtype.is_signed:
        return apply("arith.divui", x, _safe_divisor(y))
    return apply("arith.divsi", select(y.equals(-1), -x, x), _safe_divisor(y))


def fmod(x: Scalar, y: Scalar) -> Scalar:
    return _by_kind("remf", "remsi", "remui")(x, y if x.dtype.is_float else _safe_divisor(y))


def _rounds_up(x: Scalar, y: Scalar) -> Scalar:
    """Whether truncating x / y moves it up."""
    return fmod(x, y).differs(0) & ((fmod(x, y) < 0) ^ (y < 0))


def remainder(x: Scalar, y: Scalar) -> Scalar:
    return select(_rounds_up(x, y), fmod(x, y) + y, fmod(x, y))


def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    if not x.dtype.is_float:
        return trunc_divide(x, y) - _rounds_up(x, y).to(x.dtype)
    nearly_whole = (x - fmod(x, y)) / y - _rounds_up(x, y).to(x.dtype)
    below = apply("math.floor", nearly_whole)
    whole = select(nearly_whole - below > 0.5, below + 1, below)
    signed = select(nearly_whole.equals(0), apply("math.copysign", x.like(0), x / y), whole)
    return select(y.equals(0), x / y, signed)


def power(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype.is_float:
        return apply("math.powf", x, y)
    result, square = x.like(1), x
    for bit in range(x.dtype.bits):
        result, square = select((y >> bit & 1).differs(0), result * square, result), square * square
    return select((y < 0) & abs(x).differs(1), x.like(0), result)


def _shift(x: Scalar, y: Scalar, is_left: bool) -> Scalar:
    """A count that is negative or too large shifts all the bits out, where hardware would wrap it."""
    last = x.dtype.bits - 1
    fits = (y >= 0) & (y <= last)
    count = select(fits, y, last)
    if is_left or not x.dtype.is_signed:
        return select(fits, x << count if is_left else x >> count, 0)
    return x >> count


_LIBRARY = (
    "exp exp2 expm1 log log2 log10 log1p erf erfc sqrt floor ceil trunc "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)

UNARY: dict[str, Function] = {
    **{name: Function(_math(name), _floats) for name in _LIBRARY.split()},
    "round": Function(_math("roundeven"), _floats),
    "rsqrt": Function(lambda x: 1 / apply("math.sqrt", x), _floats),
    "neg": Function(Scalar.__neg__, _numbers),
    "abs": Function(Scalar.__abs__, _anything),
    "not": Function(Scalar.__invert__, _bits),
    "is_nan": Function(is_nan, _anything),
    "relu": Function(lambda x: select(x < 0, x.like(0), x), _anything),
    "sigmoid": Function(sigmoid, _floats),
    "silu": Function(lambda x: x / (1 + apply("math.exp", -x)), _floats),
    "gelu": Function(gelu, _floats),
    "gelu_tanh": Function(gelu_tanh, _floats),
}

BINARY: dict[str, Function] = {
    "add": Function(add, _anything),
    "sub": Function(Scalar.__sub__, _numbers),
    "mul": Function(Scalar.__mul__, _anything),
    "div": Function(Scalar.__truediv__, _floats),
    "max": Function(maximum, _anything),
    "min": Function(minimum, _anything),
    "pow": Function(power, _numbers),
    "atan2": Function(_math("atan2"), _floats),
    "copysign": Function(_math("copysign"), _floats),
    "floor_divide": Function(floor_divide, _numbers),
    "trunc_divide": Function(trunc_divide, _numbers),
    "remainder": Function(remainder, _numbers),
    "fmod": Function(fmod, _numbers),
    "and": Function(Scalar.__and__, _bits),
    "or": Function(lambda x, y: x | y, _bits),
    "xor": Function(Scalar.__xor__, _bits),
    "shift_left": Function(partial(_shift, is_left=True), _bits),
    "shift_right": Function(partial(_shift, is_left=False), _bits),
    "eq": Function(Scalar.equals, _anything),
    "ne": Function(Scalar.differs, _anything),
    "lt": Function(Scalar.__lt__, _anything),
    "le": Function(Scalar.__le__, _anything),
    "gt": Function(Scalar.__gt__, _anything),
    "ge": Function(Scalar.__ge__, _anything),
}

COMBINERS = ("add", "mul", "max", "min")


def combine(combiner: str, *values: Scalar) -> Scalar:
    return reduce(BINARY[combiner].compute, values)


def identity(combiner: str, dtype: DType) -> Scalar:
    """The result of reducing nothing."""
    return constant({"add": 0, "mul": 1, "max": dtype.limits[0], "min": dtype.limits[1]}[combiner], dtype)
