"""Elementwise operators, on the values and types that compilers get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F

import aicomp

NAN, INF = math.nan, math.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-3, 7, -11, 46, -89, 130, 1e4])


def extremes(dtype):
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 63, 64, limits.max]).to(dtype)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_special_values(matches, dtype):
    names = (
        "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf erfc sin cos tan asin acos atan "
        "tanh asinh acosh atanh floor ceil trunc round frac sign signbit isnan isinf isfinite nan_to_num sigmoid relu"
    )
    functions = [getattr(torch, name) for name in names.split()]
    matches(lambda x: [function(x) for function in functions], (SPECIAL.to(dtype),))


@pytest.mark.parametrize("dtype", FLOATS)
def test_sinh_up_to_the_edge_of_overflow(dtype):
    """Eager's vector code overflows at 89, where its scalar code does not."""
    x = SPECIAL.to(dtype)
    expected = torch.stack([element.sinh() for element in x])
    torch.testing.assert_close(aicomp.compile(torch.sinh, fallback=False)(x), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_activations_saturate_and_keep_nan(matches, dtype):
    names = (
        "gelu silu mish softplus elu selu celu leaky_relu hardtanh relu6 hardsigmoid hardswish logsigmoid hardshrink"
    )
    functions = [*(getattr(F, name) for name in names.split()), lambda x: F.gelu(x, approximate="tanh")]
    x = torch.cat([SPECIAL[~SPECIAL.isinf()], torch.tensor([1e9, -1e9])]).to(dtype)
    matches(lambda x: [function(x) for function in functions], (x,))


def test_sine_and_cosine_of_large_angles(matches):
    x = torch.tensor([3e3, 131071.0, 2.5e6, 4e7, 3e9, 7e15, 3e38])
    matches(lambda x: (x.sin(), x.cos()), (torch.cat([x, -x, x / 3]),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_pair_of_special_values(matches, dtype):
    names = "add sub mul div maximum minimum fmax fmin atan2 copysign hypot pow fmod remainder floor_divide lt ge eq ne"
    functions = [getattr(torch, name) for name in names.split()]
    x = SPECIAL.to(dtype)
    matches(lambda x, y: [function(x, y) for function in functions], (x[:, None], x))


def test_clamp_keeps_nan_from_any_operand(matches):
    def clamps(x, low, high):
        return x.clamp(-1, 1), x.clamp(min=NAN), x.clamp(low, high), x.clamp(2, -2), x.clamp_max(high)

    matches(clamps, (SPECIAL[:, None, None], SPECIAL[:6, None], SPECIAL[:7]))


def test_constant_powers(matches):
    matches(lambda x: [x**n for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)] + [2**x], (SPECIAL[:-3],))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_round_as_in_eager(matches, dtype):
    def arithmetic(x, y, divisor):
        divisions = x // divisor, x % divisor, x.fmod(divisor), x.div(divisor, rounding_mode="trunc"), x / y
        return x + y, x - y, x * y, -x, x.abs(), x.sign(), x << y, x >> y, x ^ y, ~x, x < y, x**y, x**5, divisions

    x = extremes(dtype)
    matches(arithmetic, (x[:, None], x, x[(x != 0) & (x != -1)]))


def test_least_integer_over_minus_one_does_not_trap(matches):
    least = torch.tensor([-(2**31), 6], dtype=torch.int32)
    fast = matches(lambda x, y: (x // y, x % y), (least, torch.tensor([2, 4], dtype=torch.int32)))
    assert [result.tolist() for result in fast(least, torch.full_like(least, -1))] == [[-(2**31), -6], [0, 0]]


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(matches, divide):
    x = torch.arange(1, 40)
    fast = matches(divide, (x, x.flip(0)))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, x - 39)


def test_casts_between_all_types(matches):
    dtypes = [torch.bool, *INTEGERS, *FLOATS]
    sources = tuple(torch.tensor([0, 0.4, 1, 2.9, 100.6, 127]).to(dtype) for dtype in dtypes)
    matches(lambda *xs: [torch.stack([x.to(dtype) for x in xs]) for dtype in dtypes], sources, exact=True)


def test_narrowing_rounds_to_even_and_is_kept(matches):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 65520.0, 1e-7, 3e-8, 3.4e38])
    x = torch.cat([torch.randn(33) * 900, ties, SPECIAL])
    matches(lambda x: (x - x.bfloat16().float(), x - x.half().float(), x.bfloat16(), x.half()), (x,), exact=True)


def test_each_16_bit_operator_rounds(matches):
    x, y = torch.randn(2, 50).bfloat16()
    matches(lambda x, y: ((x + y) * y - x / 3, (x * 90).div(y, rounding_mode="trunc")), (x, y), exact=True)


def test_promotion(matches):
    def mixed(flag, byte, long, half, single, double):
        by_kind = flag + flag, flag * 2, flag + 0.5, byte + long, byte * 2.5, long / 2, long.sqrt(), long + half
        by_rank = half * double, byte + long[0], single + double, half + single, torch.where(flag, byte, half)
        return by_kind, by_rank, long < 1.5, half == 0.1, byte > -1, byte == 300, torch.cat([flag, long, half])

    values = torch.tensor([0, 0.1, 2, 44, 200])
    dtypes = torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32
    matches(mixed, (*[values.to(dtype) for dtype in dtypes], torch.tensor(0.3, dtype=torch.float64)))


def test_a_fill_value_takes_the_type_of_the_tensor(matches):
    matches(lambda x, value: x.masked_fill(x < 0, value), (torch.tensor([-1, 2**60 + 1]), torch.tensor(2.5)))


def test_true_is_one(matches):
    def counted(x):
        return (x < 0.3).float() * x, (x > 0).int() + 2, (x > 0).sum(), (x > 0).logical_xor(x), (x > 0) > (x > 1)

    matches(counted, (torch.randn(43),))


def test_numbers_that_come_from_sizes(matches):
    def scaled(n):
        return n * (2 / n.shape[0]), n + n.shape[0] // 2, n / math.sqrt(n.shape[0]), n.clamp(max=n.shape[0] - 2)

    matches(scaled, *[(torch.arange(size),) for size in (3, 5, 8)])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_no_axes_or_no_elements(matches, shape):
    matches(lambda x: (x.exp() + 1, x > 0, x.sum(), x.softmax(0), x.cumsum(0), x.flip(0)), (torch.randn(shape),))
