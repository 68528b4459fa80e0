"""float32 results against float64."""

import math

import pytest
import torch

import aicomp

FLOAT32 = torch.finfo(torch.float32)
SUBNORMAL = 2.0**-149
# The greatest error, in units of float32's last place.
LIMITS = {"exp": 2, "log": 2, "tanh": 6, "erf": 6, "sin": 3, "cos": 3}
LIMITS |= {"exp2": 2, "expm1": 3, "log2": 3, "log10": 2, "log1p": 3, "erfc": 7, "tan": 6}
LIMITS |= dict.fromkeys(["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"], 4)
SPECIAL = [
    0.0,
    SUBNORMAL,
    FLOAT32.tiny,
    1.0,
    3.9,
    9.0,
    88.72,
    88.73,
    103.9,
    104.1,
    1e5,
    FLOAT32.max,
    math.inf,
    math.nan,
]


def arguments():
    every_exponent = torch.arange(0, 0x7F800000, 10007, dtype=torch.int32).view(torch.float32)
    near_roots = (torch.arange(1, 60_000, dtype=torch.float64) * (math.pi / 2)).float()
    values = [every_exponent, near_roots, torch.linspace(0, 12, 100_001), torch.linspace(80, 110, 10_001)]
    positive = torch.cat([*values, torch.tensor(SPECIAL)])
    return torch.cat([positive, -positive])


@pytest.mark.parametrize("name", LIMITS)
def test_functions_are_good_to_a_few_units_in_the_last_place(name):
    check(getattr(torch, name), LIMITS[name], arguments())


@pytest.mark.parametrize(("name", "limit"), [("pow", 0.51), ("fmod", 0), ("atan2", 3)])
def test_functions_of_two_arguments(name, limit):
    ordinary = torch.cat([torch.arange(-12, 12.5, 0.5), torch.randn(150) * 8, torch.randn(100).mul(30).exp()])
    values = torch.cat([ordinary, torch.tensor(SPECIAL), -torch.tensor(SPECIAL)])
    check(getattr(torch, name), limit, *torch.cartesian_prod(values, values).T.contiguous())


def test_whole_logarithms_are_exact():
    twos, tens = torch.arange(-149.0, 128), torch.arange(0.0, 11)
    fast = aicomp.compile(lambda a, b: (a.exp2().log2(), (10**b).log10()), fallback=False)
    torch.testing.assert_close(fast(twos, tens), (twos, tens), rtol=0, atol=0)


@pytest.mark.parametrize("function", [torch.exp, torch.log])
def test_float64_functions(function):
    extremes = torch.tensor([5e-324, 1e-310, 1e308, 709.7, 709.9, -744.0, -745.1, -750.0], dtype=torch.float64)
    x = torch.cat([arguments().double() * 1.1, 1 + torch.randn(999, dtype=torch.float64) * 1e-9, extremes])
    actual = aicomp.compile(lambda x: function(x), fallback=False)(x)
    torch.testing.assert_close(actual, function(x), rtol=4e-16, atol=5e-324, equal_nan=True)


def check(function, limit, *inputs):
    actual = aicomp.compile(lambda *inputs: function(*inputs), fallback=False)(*inputs)
    exact, x = function(*[x.double() for x in inputs]), inputs[0]
    rounded = exact.float()
    special = ~rounded.isfinite() | ~x.isfinite() | (x == 0)
    torch.testing.assert_close(actual[special], rounded[special], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])

    unit = (torch.exp2(exact.abs().log2().floor()) * FLOAT32.eps).clamp(min=SUBNORMAL)
    error, worst = ((actual - exact).abs() / unit)[~special].max(0)
    assert error <= limit, [x[~special][worst].item() for x in inputs]


SUMS = {
    "all": (lambda x: x.sum(), (3_000_001,), 0),
    "rows": (lambda x: x.sum(1), (3, 1_000_003), 1),
    "columns": (lambda x: x.sum(0), (200_003, 17), 0),
    "many columns": (lambda x: x.mean(0), (20_011, 300), 0),
    "dot": (lambda x: x[None] @ x[:, None], (3_000_001,), 0),
}


@pytest.mark.parametrize("compiled_for", ["this size", "any size"])
@pytest.mark.parametrize("name", SUMS)
def test_long_sums_stay_accurate(name, compiled_for):
    """Equal terms round the same way each time: added one by one, these would be off by 1e-4 or more."""
    function, shape, axis = SUMS[name]
    fast, x = aicomp.compile(function, fallback=False), torch.full(shape, 0.1)
    if compiled_for == "any size":  # The schedule is then one for a short sum.
        torch._dynamo.mark_dynamic(short := x.narrow(axis, 0, 40).clone(), axis)
        fast(short)
    torch.testing.assert_close(fast(x).double(), function(x.double()), rtol=2e-5, atol=0)
    assert aicomp.explain(fast).compilations == 1


def test_a_large_mean_does_not_cancel_the_variance():
    model, x = torch.nn.LayerNorm(500, elementwise_affine=False), torch.randn(7, 500) + 1000
    torch.testing.assert_close(aicomp.compile(model, fallback=False)(x).double(), model(x.double()), rtol=0, atol=1e-3)
