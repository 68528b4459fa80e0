"""Winograd's algorithm gives way where its rounding would swamp a small result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend.launch import Launcher


@pytest.fixture
def reruns(monkeypatch):
    """The statuses of the calls that had to run again."""
    statuses, recover = [], Launcher.recover
    monkeypatch.setattr(Launcher, "recover", lambda self, *args: statuses.append(args[0]) or recover(self, *args))
    return statuses


def with_winograd(model, x):
    assert "NOT_FINITE" in aicomp.lower(model, (x,), stage="fused"), "these sizes no longer use Winograd's algorithm"
    return aicomp.compile(model, fallback=False)


def assert_each_pixel_matches(actual, expected):
    """As a normalisation over the channels would see it."""
    torch.testing.assert_close(*(F.normalize(y, dim=1, eps=1e-30) for y in (actual, expected)), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("layer", "sizes", "is_symbolic"),
    [
        (nn.Conv1d(64, 96, 3, padding=1), (200,), True),
        (nn.Conv1d(64, 64, 11, dilation=3, bias=False), (400,), False),
        (nn.Conv1d(64, 64, 10, stride=3), (900,), False),
        (nn.Conv2d(64, 64, 3, padding=1, bias=False), (24, 40), False),
    ],
    ids=str,
)
def test_small_results_beside_large_ones(layer, sizes, is_symbolic):
    x = torch.randn(2, 64, *sizes)
    fast = with_winograd(layer, x)
    if is_symbolic:
        fast(torch.randn(3, 64, 150))
    for edge in range(sizes[-1] // 2, sizes[-1] // 2 + 12):
        for quiet, loud in [(0, 300), (1, 20), (1, 1000), (1e-6, 1e-2), (1e9, 1), (1, 1e30)]:
            image = torch.cat([x[..., :edge] * quiet, x[..., edge:] * loud], -1)
            assert_each_pixel_matches(fast(image), layer(image))


def test_each_group_is_judged_alone():
    layer, x = nn.Conv1d(128, 128, 7, groups=2, bias=False), torch.randn(1, 128, 400)
    x[:, :64] *= 1e6
    x[:, 64:, 201:] *= 1e4
    assert_each_pixel_matches(with_winograd(layer, x)(x)[:, 64:], layer(x)[:, 64:])


def test_a_large_channel_with_small_weights_hides_nothing():
    layer, x = nn.Conv1d(64, 64, 7, bias=False).requires_grad_(False), torch.randn(1, 64, 400)
    layer.weight[:, 0] *= 1e-8
    x[:, 0] *= 1e8
    x[:, 1:, 201:] *= 1e4
    assert_each_pixel_matches(with_winograd(layer, x)(x), layer(x))


def test_even_images_and_padding_beside_a_bias_run_once(reruns):
    model = nn.Sequential(nn.Conv1d(64, 64, 7, bias=False), nn.BatchNorm1d(64)).eval().requires_grad_(False)
    model[1].bias.normal_()
    x = torch.randn(2, 64, 400)
    fast, padded = with_winograd(model, x), F.pad(x[..., :201], (0, 199))
    for image in (x, x * 100, padded, x * 0):
        assert_each_pixel_matches(fast(image), model(image))
    assert not reruns
    model[1].bias.zero_()
    assert_each_pixel_matches(fast(padded), model(padded))
    assert len(reruns) == 1
    assert_each_pixel_matches(fast(x * 1e8), model(x * 1e8))
    model[0].weight[3, 5, 2] = math.inf
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("hider", ["bias", "channels"])
def test_a_huge_channel_hides_no_huge_step_in_the_others(hider):
    layer, x = nn.Conv1d(64, 64, 7).requires_grad_(False), torch.randn(1, 64, 400)
    x[:, 32:, 201:] *= 1e6
    if hider == "bias":
        layer.bias[0] = 1e6
    else:
        layer.weight[32:, :32] = 0
        x[:, :32] *= 1e6
    assert_each_pixel_matches(with_winograd(layer, x)(x)[:, 32:], layer(x)[:, 32:])


def test_an_addend_with_more_axes_is_no_bias():
    layer, x, shifts = nn.Conv1d(64, 64, 7), torch.randn(1, 64, 400), torch.randn(3, 1, 64, 1)
    shifted = lambda x: layer(x) + shifts
    torch.testing.assert_close(with_winograd(shifted, x)(x), shifted(x), rtol=1e-5, atol=2e-5)


def test_a_first_layer_without_a_bias_leaves_the_algorithm_to_the_others(reruns):
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.Sigmoid(), nn.Conv2d(64, 64, 3))
    x = F.pad(torch.randn(1, 3, 96, 50), (0, 46))
    assert_each_pixel_matches(with_winograd(model, x)(x), model(x))
    assert not reruns


def test_sound_without_a_bias_gives_up_a_small_gain():
    x = torch.randn(1, 512, 2047)
    texts = [aicomp.lower(nn.Conv1d(512, 512, 3, 2, bias=bias), (x,), stage="fused") for bias in (True, False)]
    assert ["NOT_FINITE" in text for text in texts] == [True, False]


def test_masked_inputs_stay_out_of_the_filters_gradient():
    layer, x = nn.Conv2d(48, 48, 3, bias=False), torch.randn(2, 48, 18, 18)
    fast, gradient = aicomp.compile(layer, fallback=False), torch.randn(2, 48, 16, 16)
    x[..., 11:], gradient[..., 9:] = 1e9, 0
    with torch.enable_grad():
        found = [torch.autograd.grad(model(x), layer.weight, gradient) for model in (fast, layer)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_gradients_may_vary_more_than_activations_but_a_mask_is_exact(reruns):
    layer, x = nn.Conv2d(48, 48, 3, bias=False), torch.randn(2, 48, 18, 18, requires_grad=True)
    fast, gradient = aicomp.compile(layer, fallback=False), torch.randn(2, 48, 16, 16)
    for scale, expected_reruns in [(0.05, 0), (0, 1)]:
        gradient[..., 9:] *= scale
        with torch.enable_grad():
            found = [torch.autograd.grad(model(x), [x, layer.weight], gradient) for model in (fast, layer)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
        assert len(reruns) == expected_reruns
    assert not found[0][0][..., 11:].any()
