"""LSTM, GRU and RNN."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import aicomp


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 6, bias=False),
        lambda: nn.LSTM(5, 6, proj_size=3),
        lambda: nn.GRU(5, 6, bidirectional=True),
        lambda: nn.RNN(5, 6, nonlinearity="relu"),
    ],
)
def test_recurrent_layers(matches, layer):
    matches(layer().eval(), (torch.randn(3, 4, 5),))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.slow
def test_any_length_and_batch_take_two_compilations(matches, kind):
    calls = [(torch.randn(steps, batch, 5),) for steps, batch in ((9, 3), (20, 4), (300, 2), (2, 61))]
    fast = matches(kind(5, 21, 2, bidirectional=True).eval(), *calls)
    assert aicomp.explain(fast).compilations == 2


@pytest.mark.parametrize("target", ["cpu:host-avx512", "cpu:host-avx2", "cpu:host-neon"])
@pytest.mark.parametrize(("kind", "units", "batch"), [(nn.LSTM, 100, 1), (nn.GRU, 250, 7), (nn.RNN, 200, 1)])
@pytest.mark.sampled(4)
def test_threads_share_large_weights(kind, units, batch, target):
    layer, x, before = kind(3, units).eval(), torch.randn(12, batch, 3), torch.get_num_threads()
    fast = aicomp.compile(layer, fallback=False, target=target)
    try:
        for threads in (2, 1, 3, 20):
            torch.set_num_threads(threads)
            torch.testing.assert_close(fast(x), layer(x))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_given_state_and_no_batch(matches, dtype):
    state = torch.randn(2, 6, dtype=dtype), torch.randn(2, 6, dtype=dtype)
    matches(nn.LSTM(5, 6, 2, dtype=dtype).eval(), (torch.randn(4, 5, dtype=dtype), state))


def test_lstm_under_autocast():
    layer, x = nn.LSTM(5, 6, bidirectional=True).eval(), torch.randn(7, 2, 5)
    expected = tree_map(torch.Tensor.bfloat16, layer(x))  # Under autocast, eager fails on processors without AVX-512.
    with torch.autocast("cpu"):
        torch.testing.assert_close(aicomp.compile(layer)(x), expected, rtol=2e-2, atol=2e-2)


def test_nan_stays_in_its_own_sequence(matches):
    x = torch.randn(6, 3, 5)
    x[2, 1, 0] = torch.nan
    matches(nn.GRU(5, 6).eval(), (x,))


def test_a_frozen_layer_under_a_trained_one():
    frozen, head, x = nn.GRU(5, 6).requires_grad_(False), nn.Linear(6, 2), torch.randn(3, 2, 5)
    loss = lambda x: head(frozen(x)[0]).square().sum()
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(run(x), head.weight) for run in (aicomp.compile(loss), loss))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("compiler", [aicomp.compile, partial(torch.compile, backend="aicomp")])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.sampled(9)
def test_dropout_between_layers_follows_the_seed(kind, compiler, trains):
    layer, x = kind(3, 4, 2, dropout=0.5, batch_first=True), torch.randn(3, 2, 3)

    def outcome(run):
        torch.manual_seed(1)
        results = run(x)
        return results, torch.autograd.grad(results[0].sum(), layer.weight_ih_l0) if trains else ()

    with torch.set_grad_enabled(trains), torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(outcome(compiler(layer)), outcome(layer))
