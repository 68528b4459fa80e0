"""Reductions, scans, sorting and normalisation."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aicomp

NAN, INF = math.nan, math.inf
quick = settings(max_examples=6, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.sampled_from([1, 2, 3, 7, 16, 17, 33, 65]), min_size=1, max_size=3)


def awkward_rows(width):
    """With ties, NaNs, and a row of nothing but -inf."""
    x = (torch.arange(5 * width).reshape(5, width) * 7 % 5).float()
    x[0, width // 3] = x[0, -1] = x[1, -1] = NAN
    x[2], x[3, 1] = -INF, INF
    return x


@pytest.mark.slow
@quick
@given(shapes, st.data())
def test_any_axes_of_any_shape(matches, shape, data):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))

    def reductions(x):
        whole = (
            x.mean(axes),
            x.amax(axes, keepdim=True),
            x.var(axes, correction=0),
            x.logsumexp(axes),
            (x > 1).any(axes),
        )
        return whole, x.argmin(axes[0]), x.cumsum(axes[0]), x.log_softmax(axes[0]), x.softmax(axes[-1])

    matches(reductions, (torch.randn(shape) - 2,))


@pytest.mark.parametrize("width", [3, 67])
def test_positions_take_the_first_tie_or_nan(matches, width):
    def extremes(x):
        return x.argmax(1), x.argmin(1), x.argmax(0), x[2:].argmax(), x.max(1), x.min(1), x.amax(1), x.logsumexp(1)

    matches(extremes, (awkward_rows(width),))


def test_flat_position_follows_the_view(matches):
    matches(lambda x: (x * 2).permute(2, 0, 1).argmax(), (torch.randn(3, 4, 6),))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float64])
@pytest.mark.sampled(2)
def test_types(matches, dtype):
    x = (torch.arange(3 * 65).reshape(3, 65) * 11 % 200 * (torch.rand(65) > 0.2)).to(dtype)
    matches(lambda x: (x.sum(1), x.prod(0), x.max(0), x.min(1), x.all(1), x.any(), x.cumsum(0), x.cummax(1)), (x,))


def test_reducing_nothing(matches):
    matches(
        lambda x: (x.sum(1), x.prod(1), x.mean(1), x.all(1), x.any(1), x.logsumexp(1), x @ x.T), (torch.ones(3, 0),)
    )


def test_long_sums_do_not_drift(matches):
    matches(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.view(-1, 2).sum(0), x.var()), (torch.full((1 << 21,), 0.1),))


def test_a_large_mean_does_not_cancel_the_spread(matches):
    x = 16384.0 + torch.tensor([-3.0, 1.0, 3.0, -1.0]).repeat(2, 8)
    matches(lambda x: (F.layer_norm(x, (32,)), x.var(1), x.std(1)), (x,))


def test_softmax_of_huge_and_hidden_logits(matches):
    x = torch.randn(4, 19)
    x[0], x[1, 3:] = -INF, -INF
    matches(lambda x, s: ((x * s).softmax(-1), (x / 3e-7).softmax(-1), x.log_softmax(1)), (x, torch.tensor(7.3e11)))


@pytest.mark.parametrize("order", [0, 1, 2, 3, INF, -INF])
def test_norms(matches, order):
    matches(lambda x: (torch.linalg.vector_norm(x, order, 1), F.normalize(x, order)), (torch.randn(5, 21).relu() + 1,))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm((5, 7)),
        nn.RMSNorm(7),
        nn.GroupNorm(2, 6),
        nn.InstanceNorm2d(6, affine=True),
        nn.BatchNorm2d(6).eval(),
        nn.BatchNorm2d(6, track_running_stats=False).eval(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_norm_layers(matches, layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    matches(layer, (torch.randn(3, 6, 5, 7) + 1,))


def test_running_extremes(matches):
    matches(lambda x: (x.cummax(1), x.cummin(1), x.cummax(0), x[3:].cumprod(1)), (awkward_rows(9),))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", "float32 float64 bfloat16 int64 int32 int16 int8 uint8 bool".split())
def test_sorting_long_lines_of_each_type(matches, dtype):
    dtype = getattr(torch, dtype)
    x = torch.randint(-(2**63), 2**63 - 1, (3, 1001)).to(dtype) if dtype != torch.bool else torch.rand(3, 1001) < 0.5
    if dtype.is_floating_point:
        x[0, ::9] = x.new_tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-38, -1e-38]).repeat(14)
        x[1] = x[1].sort().values

    def orders(x):
        few = () if dtype == torch.bool else (x.topk(7).values, x.T.topk(7, 0, largest=False).values)
        return x.argsort(stable=True), x.T.contiguous().argsort(dim=0, stable=True, descending=True), few

    matches(orders, (x,))


@pytest.mark.parametrize("width", [7, 90])
def test_sorting_is_stable_and_puts_nan_last(matches, width):
    def orders(x):
        both = x.sort(stable=True), x.sort(stable=True, descending=True), x.T.long().argsort(dim=0, stable=True)
        return both, x.topk(3).values, x.topk(2, largest=False).values, x.median(1).values, x.nanmedian(1).values

    matches(orders, (awkward_rows(width),))


def test_top_k_of_a_vocabulary_of_any_size(matches):
    calls = [(torch.randperm(3 * size).reshape(3, size).float(),) for size in (50_000, 900, 41)]
    fast = matches(lambda x: (x.topk(40), x.kthvalue(5), x.sort(1)), *calls)
    assert aicomp.explain(fast).compilations == 2


def test_binary_search(matches):
    def search(row, keys):
        return torch.searchsorted(row, keys), torch.bucketize(keys, row, right=True), torch.searchsorted(row, 2)

    row = torch.tensor([-1, 0, 0, 2, 2, 2, 3.5])
    matches(search, *[(row[:size], awkward_rows(6)) for size in (3, 5, 7)])
