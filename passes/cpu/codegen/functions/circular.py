"""The trigonometric functions and their inverses, in float32."""

import math

from aicomp.dialects.elementwise import maximum, minimum
from aicomp.dialects.scalar import Scalar, apply, fma, select
from aicomp.passes.cpu.codegen.functions.series import F32, I32, ROUNDER, polynomial, reduce_by, to_float32, with_sign

REACH = 1e5  # Three float32s of pi reduce an angle up to this size.


def _wave(x: Scalar, phase: float) -> Scalar:
    """+-sin(r), with |r| <= pi / 2."""
    rounded = fma(x, 1 / math.pi, phase) + ROUNDER
    high = to_float32(math.pi)
    middle = to_float32(math.pi - high)
    r = reduce_by(x, rounded - ROUNDER - phase, high, middle, math.pi - high - middle + math.sin(math.pi))
    sine = r * polynomial(r * r, (1, -0.166666597, 0.00833306648, -0.000198096022, 2.60578076e-06))
    signed = (sine.bitcast(I32) ^ (rounded.bitcast(I32) << 31)).bitcast(F32)
    return signed if phase else select(x.equals(0), x, signed)  # The reduction loses the sign of a zero.


def sin(x: Scalar) -> Scalar:
    return apply("seldom", abs(x) > REACH, apply("math.sin", x), _wave(x, 0))


def cos(x: Scalar) -> Scalar:
    return apply("seldom", abs(x) > REACH, apply("math.cos", x), _wave(x, 0.5))


def tan(x: Scalar) -> Scalar:
    return apply("seldom", abs(x) > REACH, apply("math.tan", x), _wave(x, 0) / _wave(x, 0.5))


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """From the angle in the first octant, z + z^3 * P(z^2)."""
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    z = select(large.equals(0), x.like(0), select(small.equals(large), x.like(1), small / large))
    low = (-0.33333324, 0.199987606, -0.142582609, 0.108728133)
    angle = fma(z * z * z, polynomial(z * z, (*low, -0.0802930906, 0.0491960751, -0.0202280502, 0.00392339858)), z)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, select(z.equals(1), x.like(math.pi / 4), angle))
    return with_sign(select(x.bitcast(I32) < 0, math.pi - angle, angle), y)


def atan(x: Scalar) -> Scalar:
    return atan2(x, x.like(1))


def _other_side(x: Scalar) -> Scalar:
    return apply("math.sqrt", (1 - x) * (1 + x))


def asin(x: Scalar) -> Scalar:
    return atan2(x, _other_side(x))


def acos(x: Scalar) -> Scalar:
    return atan2(_other_side(x), x)
