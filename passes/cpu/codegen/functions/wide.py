"""exp and log in float64, and the float32 functions that need its precision on the way."""

import math

from aicomp.dialects.scalar import Scalar, apply, fma, select
from aicomp.passes.cpu.codegen.functions.series import (
    F32,
    F64,
    I64,
    is_finite,
    logarithm_or_special,
    polynomial,
    reduce_by,
    with_sign,
)

ROUNDER = 1.5 * 2**52
LN2 = (math.log(2), 2.3190468138462996e-17)  # Their sum.


def exp(x: Scalar, terms: int = 14) -> Scalar:
    """2^n times Taylor's series for e^r, with |r| <= ln(2) / 2."""
    vanishes = x < -746
    x = select(vanishes, x.like(0), select(x > 710, x.like(710), x))
    rounded = fma(x, math.log2(math.e), ROUNDER + 2046)
    power = polynomial(reduce_by(x, rounded - (ROUNDER + 2046), *LN2), [1 / math.factorial(n) for n in range(terms)])
    half = rounded.bitcast(I64) >> 1 << 52
    rest = (rounded.bitcast(I64) << 52) - half
    return select(vanishes, x.like(0), power * half.bitcast(F64) * rest.bitcast(F64))


def log(x: Scalar, terms: int = 10) -> Scalar:
    """n * ln(2) + 2 * atanh(s), where x = 2^n * (1 + f), sqrt(1/2) <= 1 + f < sqrt(2) and s = f / (2 + f)."""
    subnormal = x < 2.0**-1022
    bits = select(subnormal, x * 2.0**52, x).bitcast(I64)
    n = (bits - 0x3FE6A09E667F3BCD) >> 52
    f = (bits - (n << 52)).bitcast(F64) - 1
    s = f / (f + 2)
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    whole = (n + x.like(ROUNDER).bitcast(I64)).bitcast(F64) - select(subnormal, x.like(ROUNDER + 52), ROUNDER)
    return logarithm_or_special(x, fma(whole, LN2[0], fma(whole, LN2[1], fma(s, tail - f, f))))


def power(x: Scalar, y: Scalar) -> Scalar:
    """Of float32s. It is exact wherever float32 can hold the result."""
    size = exp(y.to(F64) * log(abs(x).to(F64), terms=6), terms=10).to(F32)
    is_whole = apply("math.floor", y).equals(y)
    is_odd = is_whole & apply("math.floor", y * 0.5).differs(y * 0.5)
    signed = select(is_odd, with_sign(size, x), select((x < 0) & ~is_whole, x.like(math.nan), size))
    is_special = ~(is_finite(x) & is_finite(y)) | (x.equals(0) & y.equals(0))
    return apply("seldom", is_special, apply("math.powf", x, y), signed)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """Of float32s, with the sign of x. It is exact while the quotient times y fits a float64."""
    quotient = apply("math.trunc", x.to(F64) / y.to(F64))
    left = with_sign(fma(-quotient, y.to(F64), x.to(F64)).to(F32), x)
    return apply("seldom", ~((abs(quotient) < 2.0**26) & is_finite(y)), apply("arith.remf", x, y), left)
