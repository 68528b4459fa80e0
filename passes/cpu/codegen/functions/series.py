"""What the approximations share."""

import math
import struct
from collections.abc import Sequence

from aicomp.dialects.scalar import Scalar, apply, fma, select
from aicomp.dtypes import DType

F32, F64, I32, I64 = DType.float32, DType.float64, DType.int32, DType.int64
ROUNDER = 1.5 * 2**23  # Adding this rounds a float32 to an integer, which is then in its low bits.


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def to_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def reduce_by(x: Scalar, multiple: Scalar, *period: float) -> Scalar:
    """x - multiple * sum(period), with more precision than one number has."""
    for part in period:
        x = fma(multiple, -part, x)
    return x


def with_sign(magnitude: Scalar, sign: Scalar) -> Scalar:
    return apply("math.copysign", magnitude, sign)


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < math.inf


def logarithm_or_special(x: Scalar, finite: Scalar) -> Scalar:
    special = select(x.equals(0), x.like(-math.inf), select(x < 0, x.like(math.nan), x))
    return select((x > 0) & (x < math.inf), finite, special)
