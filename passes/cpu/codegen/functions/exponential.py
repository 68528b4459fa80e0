"""Exponentials, logarithms, and the hyperbolic and error functions, in float32."""

import math
from collections.abc import Callable, Sequence

from aicomp.dialects.scalar import Scalar, apply, fma, select
from aicomp.passes.cpu.codegen.functions.series import (
    F32,
    F64,
    I32,
    ROUNDER,
    is_finite,
    logarithm_or_special,
    polynomial,
    reduce_by,
    to_float32,
    with_sign,
)

LN2 = math.log(2)


def _exp_parts(x: Scalar, base: float) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """r, P(r) and two halves of 2^n, where base^x = 2^n * (1 + r * P(r)) and |r| <= ln(2) / 2."""
    least, most = (-150, 129) if base == 2 else (-104, 89)
    vanishes = x < least
    x = select(vanishes, x.like(0), select(x > most, x.like(most), x))  # Underflowing is slow on some processors.
    rounded = fma(x, math.log2(base), ROUNDER + 254)
    n = rounded - (ROUNDER + 254)
    r = (x - n) * LN2 if base == 2 else reduce_by(x, n, to_float32(LN2), LN2 - to_float32(LN2))
    quotient = polynomial(r, (1, 0.49999994, 0.166665211, 0.041668389, 0.00836871564, 0.00138146023))
    # Each half has an exponent bias of 127, to reach subnormal numbers and infinity.
    half = rounded.bitcast(I32) >> 1 << 23
    rest = (rounded.bitcast(I32) << 23) - half
    return r, quotient, half.bitcast(F32), select(vanishes, x.like(0), rest.bitcast(F32))


def exp(x: Scalar, base: float = math.e) -> Scalar:
    r, quotient, half, rest = _exp_parts(x, base)
    return fma(quotient, r, 1) * half * rest


def exp2(x: Scalar) -> Scalar:
    return exp(x, 2)


def expm1(x: Scalar) -> Scalar:
    r, quotient, half, rest = _exp_parts(x, math.e)
    near = fma(quotient * r, half * rest, half * rest - 1)
    return select(x > 80, exp(x), select(x.equals(0), x, near))


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and log(1 + f), where x = 2^n * (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2)."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast(I32)
    n = (bits - 0x3F3504F3) >> 23
    f = (bits - (n << 23)).bitcast(F32) - 1
    low = (-0.499999881, 0.333333254, -0.250015825, 0.200019747, -0.166090816)
    tail = polynomial(f, (*low, 0.141818136, -0.132429853, 0.129044935, -0.0762185603))
    return n.to(F32) - select(subnormal, x.like(23), 0), fma(f * f, tail, f)


def log(x: Scalar) -> Scalar:
    n, rest = _log_parts(x)
    return logarithm_or_special(x, fma(n, LN2, rest))


def log2(x: Scalar) -> Scalar:
    n, rest = _log_parts(x)
    return logarithm_or_special(x, fma(rest, 1 / LN2, n))


def log10(x: Scalar) -> Scalar:
    """The parts are added in float64, so that a power of ten gives a whole number."""
    n, rest = (part.to(F64) for part in _log_parts(x))
    return logarithm_or_special(x, fma(n, math.log10(2), rest * math.log10(math.e)).to(F32))


def log1p(x: Scalar) -> Scalar:
    """What rounding 1 + x has lost is put back."""
    near = x + 1
    lost = select((near > 0) & is_finite(near), (x - (near - 1)) / near, 0)
    return select(x.equals(0), x, log(near) + lost)


def _sigmoid_shaped(limit: float, above: Sequence[float], below: Sequence[float]) -> Callable[[Scalar], Scalar]:
    """x * P(x^2) / Q(x^2) up to the limit, where the function has reached 1."""

    def compute(x: Scalar) -> Scalar:
        y = x * polynomial(x * x, above) / polynomial(x * x, below)
        return select((abs(x) >= limit) | (abs(y) > 1), with_sign(x.like(1), x), y)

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


def erfc(x: Scalar) -> Scalar:
    """t * P(t - 1/2) * exp(-x^2), with t = 2 / (2 + |x|), up to where it has reached 0."""
    size = select(abs(x) > 10.2, x.like(10.2), abs(x))
    t, square = 2 / (size + 2), size * size
    low = (0.510791357, 0.687160928, 0.558942964, 0.145743375, -0.172019142)
    scaled = t * polynomial(t - 0.5, (*low, -0.102960689, 0.0973234102, 0.0465093148, -0.067495027, 0.0116908099))
    tail = fma(scaled, fma(-size, size, square), scaled) * exp(-square)
    return select(x.equals(0), x.like(1), select(x < 0, 2 - tail, tail))


def sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    return apply("seldom", abs(x) > 88, apply("math.sinh", x), with_sign((grown + grown / (grown + 1)) * 0.5, x))


def cosh(x: Scalar) -> Scalar:
    grown = exp(abs(x))
    return apply("seldom", abs(x) > 88, apply("math.cosh", x), fma(grown, 0.5, 0.5 / grown))


def asinh(x: Scalar) -> Scalar:
    size = log1p(abs(x) + x * x / (1 + apply("math.sqrt", fma(x, x, 1))))
    return apply("seldom", abs(x) > 1e18, apply("math.asinh", x), with_sign(size, x))


def acosh(x: Scalar) -> Scalar:
    above = select(x < 1, x.like(math.nan), x - 1)
    return apply("seldom", x > 1e18, apply("math.acosh", x), log1p(above + apply("math.sqrt", above * (x + 1))))


def atanh(x: Scalar) -> Scalar:
    size = select(abs(x) > 1, x.like(math.nan), abs(x))
    return with_sign(log1p((size + size) / (1 - size)) * 0.5, x)
