"""Sizes and numbers become run-time values once they vary."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend import dispatch


def test_batch_and_length(same):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    fast = aicomp.compile(layer, fallback=False)
    for shape in [(2, 5), (5, 5), (3, 3), (2, 9), (7, 2), (4, 33)]:
        x = torch.randn(*shape, 8)
        same(fast(x), layer(x))
    reasons = [compilation.reason for compilation in aicomp.explain(fast).history]
    assert reasons == [
        "first call",
        "args[0] changed from size [2, 5, 8] to size [5, 5, 8]",
        "args[0] changed from size [any, 5, 8] to size [any, 3, 8]",
    ]


def test_image_sizes(same):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, stride=2), nn.Upsample(scale_factor=2), nn.MaxPool2d(2)).eval()
    fast = aicomp.compile(model, fallback=False)
    for height, width in [(8, 9), (11, 13), (12, 10), (17, 21)]:
        x = torch.randn(1, 2, height, width)
        same(fast(x), model(x))
    assert aicomp.explain(fast).compilations == 2


def test_sizes_of_zero_and_one_and_a_branch_on_size(same):
    def function(x):
        return (x.sum(0) if x.shape[0] < 6 else x.amax(0)) * (2 / (x.shape[0] + 1))

    fast = aicomp.compile(function, fallback=False)
    for rows in (3, 4, 1, 0, 7, 5, 9):
        x = torch.randn(rows, 4)
        same(fast(x), function(x))
    assert "args[0].size(0)" in aicomp.explain(fast).history[-1].reason


@pytest.mark.sampled(2)
@pytest.mark.parametrize("has_break", [False, True])
def test_size_that_the_compiler_fixes_is_guarded(same, has_break):
    def function(x, width):
        if has_break:
            torch._dynamo.graph_break()
        return F.adaptive_max_pool1d(x, 3), F.avg_pool1d(x, width)  # Both need to know their windows.

    fast = aicomp.compile(function)
    for length, width in [(5, 2), (7, 3), (9, 3), (9, 4)]:
        x = torch.randn(2, length)
        same(fast(x, width), function(x, width))


def test_operator_that_asks_for_plain_sizes(same):
    fast = aicomp.compile(F.cross_entropy, fallback=False)
    for rows in (3, 4, 5):
        args = torch.randn(rows, 6), torch.randint(6, (rows,))
        same(fast(*args), F.cross_entropy(*args))


def test_integer_argument(same):
    fast, x = aicomp.compile(lambda x, n: (x * n, n + 1), fallback=False), torch.randn(3)
    for number in (2, 3, 4, 0, -7, 1, 100):
        same(fast(x, number), (x * number, number + 1))
    assert aicomp.explain(fast).compilations <= 4


def test_float_argument_in_arithmetic(same):
    def function(x, counts, t):
        return (x / t + (1 - t)).clamp(min=-t), x > t, counts * t, torch.full((2,), t), t * 2

    fast, x, counts = aicomp.compile(function, fallback=False), torch.randn(9), torch.arange(3)
    for t in (0.1, 0.4, 0.9, -1.6, 0.1 + 0.2):
        same(fast(x, counts, t), function(x, counts, t))
    assert aicomp.explain(fast).compilations == 2
    for t in (float("inf"), float("nan"), 0.0, -0.0, 3):
        same(fast(x, counts, t), function(x, counts, t))


def test_float_argument_that_is_compiled_in(same):
    fast, x = aicomp.compile(lambda x, t: F.layer_norm(x, (8,), eps=t) * t, fallback=False), torch.randn(3, 8)
    for t in (0.1, 0.1 + 0.2, 0.9, 0.1 + 0.2):
        same(fast(x, t), F.layer_norm(x, (8,), eps=t) * t)
    assert aicomp.explain(fast).compilations == 3


def test_past_the_limit_it_runs_in_pytorch(same, monkeypatch):
    monkeypatch.setattr(dispatch, "COMPILATION_LIMIT", 2)
    fast, x = aicomp.compile(lambda x, word: x * len(word)), torch.randn(3)
    fast(x, "a"), fast(x, "ab")
    with pytest.warns(aicomp.FallbackWarning, match="compiled 2 times"):
        same(fast(x, "abc"), x * 3)
    same(fast(x, "ab"), x * 2)
    assert aicomp.explain(fast).kernels


def test_image_sizes_on_both_sides_of_eagers_choice_of_library(same):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1)).eval()
    fast = aicomp.compile(model, fallback=False)
    for size in (20, 24, 100, 300):
        x = torch.randn(1, 3, size, size + 1)
        same(fast(x), model(x))
    assert aicomp.explain(fast).compilations == 2
