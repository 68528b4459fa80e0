"""Rewrites a nest's arithmetic into operations that vector units have.

The polynomials are minimax fits of the relative error on the stated ranges, lowest power first, and are good to a few
units in float32's last place. float64 and the rarer functions stay as they are, and become calls to the C library.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar, apply, fma, is_nan, select
from aicomp.dtypes import DType
from aicomp.symbolic import CACHE_SIZE

F32, I32 = DType.float32, DType.int32
ROUNDER = 1.5 * 2**23  # Adding this rounds a float32 to an integer, which is then in its low bits.


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _reduce(x: Scalar, multiple: Scalar, *period: float) -> Scalar:
    """x - multiple * sum(period), with more precision than one float32 has."""
    for part in period:
        x = fma(multiple, -part, x)
    return x


def exp(x: Scalar) -> Scalar:
    """2^n * e^r, with |r| <= ln(2) / 2."""
    vanishes = x < -104
    x = select(vanishes, x.like(0), select(x > 89, x.like(89), x))  # Underflowing for real is slow on some processors.
    rounded = fma(x, math.log2(math.e), ROUNDER + 254)
    high = _float32(math.log(2))
    r = _reduce(x, rounded - (ROUNDER + 254), high, math.log(2) - high)
    power = _polynomial(r, (1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836871564, 0.00138146023))
    # 2^n is applied in halves, each with an exponent bias of 127, to reach subnormal numbers and infinity.
    half = rounded.bitcast(I32) >> 1 << 23
    rest = (rounded.bitcast(I32) << 23) - half
    return select(vanishes, x.like(0), power * half.bitcast(F32) * rest.bitcast(F32))


def log(x: Scalar) -> Scalar:
    """n * ln(2) + log(1 + f), with sqrt(1/2) <= 1 + f < sqrt(2)."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast(I32)
    n = (bits - 0x3F3504F3) >> 23
    f = (bits - (n << 23)).bitcast(F32) - 1
    tail = (
        -0.499999881,
        0.333333254,
        -0.250015825,
        0.200019747,
        -0.166090816,
        0.141818136,
        -0.132429853,
        0.129044935,
        -0.0762185603,
    )
    finite = fma(n.to(F32) - select(subnormal, x.like(23), 0), math.log(2), fma(f * f, _polynomial(f, tail), f))
    special = select(x.equals(0), x.like(-math.inf), select(x < 0, x.like(math.nan), x))
    return select((x > 0) & (x < math.inf), finite, special)


def _sigmoid_shaped(limit: float, above: Sequence[float], below: Sequence[float]) -> Callable[[Scalar], Scalar]:
    """x * P(x^2) / Q(x^2) up to the limit, where the function has reached 1."""

    def compute(x: Scalar) -> Scalar:
        y = x * _polynomial(x * x, above) / _polynomial(x * x, below)
        return select((abs(x) >= limit) | (abs(y) > 1), apply("math.copysign", x.like(1), x), y)

    return compute


erf = _sigmoid_shaped(
    3.9,
    (1.12837911, 0.189667553, 0.052668184, 0.00373837864, 0.000285063114, 2.06646996e-06),
    (1, 0.501421273, 0.113819264, 0.0149143422, 0.00115738437, 3.82700346e-05),
)
tanh = _sigmoid_shaped(
    9.0,
    (1, 0.133810267, 0.00349558936, 2.06091026e-05, 1.33546889e-08),
    (1, 0.467143416, 0.0258769877, 0.000328563707, 7.77656965e-07),
)


def _wave(name: str, phase: float) -> Callable[[Scalar], Scalar]:
    """+-sin(r), with |r| <= pi / 2. Three float32s of pi do not reach huge arguments, which go to the C library."""

    def compute(x: Scalar) -> Scalar:
        rounded = fma(x, 1 / math.pi, phase) + ROUNDER
        high = _float32(math.pi)
        middle = _float32(math.pi - high)
        r = _reduce(x, rounded - ROUNDER - phase, high, middle, math.pi - high - middle + math.sin(math.pi))
        sine = r * _polynomial(r * r, (1, -0.166666597, 0.00833306648, -0.000198096022, 2.60578076e-06))
        signed = (sine.bitcast(I32) ^ (rounded.bitcast(I32) << 31)).bitcast(F32)
        signed = signed if phase else select(x.equals(0), x, signed)  # The reduction loses the sign of a zero.
        return apply("seldom", abs(x) > 1e5, apply(name, x), signed)

    return compute


_FLOAT32 = {
    "exp": exp,
    "log": log,
    "erf": erf,
    "tanh": tanh,
    "sin": _wave("math.sin", 0),
    "cos": _wave("math.cos", 0.5),
}


def storage_dtype(dtype: DType) -> DType:
    """LLVM would call a library that we cannot link even to move a bfloat16, so those are held as their bits."""
    return DType.int16 if dtype == DType.bfloat16 else dtype


def _to_bfloat16(x: Scalar) -> Scalar:
    bits = x.bitcast(I32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return select(is_nan(x), bits.like(0x7FC0), rounded).to(DType.int16)


def _expand(node: Scalar) -> Scalar | None:
    if node.op == "arith.extf" and node.args[0].dtype == DType.int16:
        return (node.args[0].to(I32) << 16).bitcast(F32)
    if node.dtype == DType.bfloat16:
        if node.op == "constant":
            return _to_bfloat16(scalar.constant(node.data, F32))
        return (
            _to_bfloat16(*node.args)
            if node.op == "arith.truncf"
            else Scalar(node.op, DType.int16, node.args, node.data)
        )
    if node.dtype == F32 and (function := _FLOAT32.get(node.op.removeprefix("math."))):
        return function(*node.args)
    return None


@lru_cache(CACHE_SIZE)
def approximate(nest: Nest) -> Nest:
    return nest.transform(_expand)
