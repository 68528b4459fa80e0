"""Winograd's algorithm gives way where its rounding would swamp a small result."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend import backoff
from aicomp.frontend.launch import Launcher


@pytest.fixture
def reruns(monkeypatch):
    """The statuses of the calls that had to run again."""
    statuses, recover = [], Launcher.recover
    monkeypatch.setattr(Launcher, "recover", lambda self, *args: statuses.append(args[0]) or recover(self, *args))
    return statuses


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    """Each call faces the test, however many have failed it."""
    monkeypatch.setattr(backoff, "PATIENCE", 1000)


def with_winograd(model, x):
    assert "NOT_FINITE" in aicomp.lower(model, (x,), stage="fused", winograd=True), "these sizes gain too little by it"
    return aicomp.compile(model, fallback=False, winograd=True)


def assert_each_pixel_matches(actual, expected):
    """As a normalisation over the channels would see it."""
    torch.testing.assert_close(*(F.normalize(y, dim=1, eps=1e-30) for y in (actual, expected)), rtol=0, atol=2e-5)


def assert_each_channel_matches(actual, expected):
    size = expected.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(actual / size, expected / size, rtol=0, atol=5e-5)


@pytest.mark.sampled(2)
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


def test_even_images_and_zero_padding_run_once(reruns):
    layer, x = nn.Conv1d(64, 64, 7, bias=False).requires_grad_(False), torch.randn(2, 64, 400)
    fast, padded = with_winograd(layer, x), F.pad(x[..., :201], (0, 199))
    for image in (x, x * 100, x * 1e-8, padded, x * 0):
        assert_each_pixel_matches(fast(image), layer(image))
    assert not fast(padded)[..., 201:].any()
    assert not reruns
    assert_each_pixel_matches(fast(x * 1e8), layer(x * 1e8))
    layer.weight[3, 5, 2] = math.inf
    for image in (x, x * 0):
        torch.testing.assert_close(fast(image), layer(image), equal_nan=True)


def test_only_zeros_count_as_padding():
    layer, x = nn.Conv1d(64, 64, 7, bias=False), torch.randn(1, 64, 400)
    fast = with_winograd(layer, x)
    for loud in (1, 1e-24):
        image = torch.cat([x[..., :201] * 1e-30, x[..., 201:] * loud], -1)
        assert_each_pixel_matches(fast(image) * 1e15, layer(image) * 1e15)


def test_a_small_input_beside_large_biases_runs_once(reruns):
    model = nn.Sequential(nn.Conv1d(64, 64, 7, bias=False), nn.BatchNorm1d(64)).eval().requires_grad_(False)
    model[1].bias.uniform_(0.5, 1)
    x = torch.randn(2, 64, 400)
    x[..., 201:] *= 1e-4
    fast = with_winograd(model, x)
    assert_each_pixel_matches(fast(x), model(x))
    assert not reruns
    model[1].bias[7] = 0
    assert_each_channel_matches(fast(x)[..., 201:], model(x)[..., 201:])
    assert len(reruns) == 1


def hide_behind_a_bias(layer, x, step):
    layer.bias[:32] = step
    x[..., 201:] *= step


def hide_behind_channels(layer, x, step):
    layer.weight[32:, :32] = 0
    x[:, :32] *= step
    x[:, 32:, 201:] *= step


def hide_behind_one_channel_from_one_filter(layer, x, step):
    layer.weight[40, 0] = 0
    x[:, 0] *= 10 * step
    x[:, 1:, 201:] *= step


def hide_behind_large_filters(layer, x, step):
    layer.weight[:32, :32] *= step
    x[:, 32:, 201:] *= step


def hide_under_masked_taps(layer, x, step):
    layer.weight[..., 3:] = 0
    x[..., 4:] *= step
    return 2


@pytest.mark.parametrize(
    "hide",
    [
        hide_behind_a_bias,
        hide_behind_channels,
        hide_behind_one_channel_from_one_filter,
        hide_behind_large_filters,
        hide_under_masked_taps,
    ],
)
def test_nothing_hides_a_step_from_any_filter(hide):
    layer, x = nn.Conv1d(64, 64, 7).requires_grad_(False), torch.randn(1, 64, 400)
    fast = with_winograd(layer, x)
    for step, scale in itertools.product((30, 100, 300, 1e3, 1e6), (1, 1e-6)):
        layer.reset_parameters()
        x.normal_()
        quiet = hide(layer, x, step) or 195
        layer.bias *= scale
        x *= scale
        assert_each_channel_matches(fast(x)[..., :quiet], layer(x)[..., :quiet])


@pytest.mark.parametrize(("window", "sizes"), [(3, (28, 28)), (11, (400,))], ids=str)
def test_a_large_channel_that_is_read_at_some_taps_spoils_no_border(window, sizes):
    layer = getattr(nn, f"Conv{len(sizes)}d")(64, 64, window, padding=window // 2, bias=False).requires_grad_(False)
    x = torch.randn(1, 64, *sizes)
    fast, left, right = with_winograd(layer, x), slice(window // 2 + 1), slice(window // 2, None)
    cases = itertools.product((1, 64), (0, 1e-4), (1e3, 1e6), (1, 1e-6), [(right, 0), (left, -1)])
    for filters, weak, loud, scale, (taps, border) in cases:
        layer.reset_parameters()
        layer.weight[:filters, 0, ..., taps] *= weak
        image = x * scale
        image[:, 0] *= loud
        results = fast(image), layer(image)
        assert_each_channel_matches(*results)
        actual, expected = (result[:, :filters, ..., border] for result in results)
        torch.testing.assert_close(actual / scale, expected / scale, rtol=1e-4, atol=5e-5)


def test_one_missing_weight_spoils_no_corner():
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False), torch.randn(1, 64, 28, 28) * 1e-6
    layer.weight[5, 0, 2, 2] = 0
    x[:, 0, 13:, 13:] = 1  # The first result of a tile reads this with its last tap alone.
    torch.testing.assert_close(with_winograd(layer, x)(x)[0, 5, 12, 12], layer(x)[0, 5, 12, 12], rtol=0, atol=1e-11)


def weaken_one_weight(layer, x, victim, weak, loud):
    """Each window then holds one large input, and every ninth result of the victim gives it the weak weight."""
    layer.weight.normal_()[victim, 0, 0, 0] = weak
    x.normal_()[:, 0, ::3, ::3] = loud
    x /= loud


@pytest.mark.parametrize(
    ("filters", "victims"), [(64, [5]), pytest.param(163, [0, 54, 55, 108, 109, 162], marks=pytest.mark.slow)]
)
def test_a_weight_that_is_tiny_by_chance_spoils_no_result(filters, victims, reruns):
    layer, x = nn.Conv2d(64, filters, 3, padding=1, bias=False).requires_grad_(False), torch.randn(1, 64, 28, 28)
    fast = with_winograd(layer, x)
    fast(x)
    assert not reruns
    for victim, weak, loud in itertools.product(victims, (1e-2, 1e-3, 3e-4, 2e-4), (1e3, 1e4, 1e5, 1e6)):
        weaken_one_weight(layer, x, victim, weak, loud)
        terms = F.conv2d(x.abs(), layer.weight.abs(), padding=1)
        assert ((fast(x) - layer(x)).abs() / terms).max() < 5e-4


def test_terms_of_one_sign_are_held_to_a_tighter_limit(reruns):
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False), torch.full((1, 64, 28, 28), 1e-7)
    layer.weight.fill_(1)[5, :32, 0, 0] = 8e-4
    x[:, :32, ::3, ::3] = 1
    fast, signs = with_winograd(layer, x), torch.tensor([1, -1] * 32)[:, None, None]
    fast(x * signs)
    assert not reruns
    torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=0)
    assert len(reruns) == 1


def test_rounded_weights_are_held_to_the_same_limits(reruns):
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False), torch.randn(1, 64, 28, 28)
    fast = aicomp.compile(layer, weights="int8")
    fast(x * 100)
    assert not reruns
    fast(x * 1e4)
    assert len(reruns) == 1


def test_masks_that_filters_share_and_weights_that_we_round_run_once(reruns):
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False), torch.randn(1, 64, 28, 28)
    assert "NOT_FINITE" in aicomp.lower(layer, (x,), stage="fused", weights="int8")
    torch.testing.assert_close(aicomp.compile(layer, weights="int8")(x), layer(x), rtol=0, atol=0.02)
    layer.weight[..., 0, 0] = 0
    assert_each_pixel_matches(with_winograd(layer, x)(x), layer(x))
    assert not reruns


def test_random_mixtures_of_steps_and_uneven_weights(reruns):
    layer, chance = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False), random.Random(0)
    x, weight, bias = torch.randn(1, 64, 28, 28), layer.weight, layer.bias
    fast = with_winograd(layer, x)
    for _ in range(200):
        for tensor in (x, weight, bias):
            tensor.normal_()
        some, others = (torch.rand(64) < chance.choice([0.03, 0.5, 0.97]) for _ in range(2))
        right = torch.arange(28) > chance.randrange(27)
        filters, channels = some[:, None, None, None], others[:, None, None]
        parts = [(x, right), (x, channels), (x, right & ~channels), (bias, some), (bias, torch.tensor(True))]
        parts += [(weight, filters), (weight, filters & channels), (weight, filters & (torch.arange(3) > 0))]
        for tensor, part in chance.sample(parts, 3):
            tensor *= torch.where(part, 10 ** chance.uniform(-4, 4), 1)
        terms = F.conv2d(x * x, weight * weight, bias * bias, padding=1).sqrt()
        errors = (fast(x) - layer(x)) / terms
        assert errors.abs().max() < 1e-3
        assert errors.square().mean(1).sqrt().max() < 1e-4
    assert 0 < len(reruns) < 150


def test_an_addend_with_more_axes_is_no_bias():
    layer, x, shifts = nn.Conv1d(64, 64, 7), torch.randn(1, 64, 400), torch.randn(3, 1, 64, 1)
    shifted = lambda x: layer(x) + shifts
    torch.testing.assert_close(with_winograd(shifted, x)(x), shifted(x), rtol=1e-5, atol=2e-5)


@pytest.mark.slow
def test_a_first_layer_without_a_bias_leaves_the_algorithm_to_the_others(reruns):
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.Sigmoid(), nn.Conv2d(64, 64, 3))
    x = F.pad(torch.randn(1, 3, 96, 50), (0, 46))
    assert_each_pixel_matches(with_winograd(model, x)(x), model(x))
    assert not reruns


def test_sound_without_a_bias_gives_up_a_small_gain():
    x = torch.randn(1, 512, 2047)
    texts = [
        aicomp.lower(nn.Conv1d(512, 512, 3, 2, bias=bias), (x,), stage="fused", winograd=True) for bias in (True, False)
    ]
    assert ["NOT_FINITE" in text for text in texts] == [True, False]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("stride", "padding"), [(1, 2), (2, 1)])
def test_masked_inputs_stay_out_of_the_filters_gradient(stride, padding):
    layer, x = nn.Conv2d(64, 64, 3, stride, padding, bias=False), torch.randn(4, 64, 31, 31)
    fast, gradient = aicomp.compile(layer, fallback=False, winograd=True), torch.randn_like(layer(x))
    for edge, faint, others in itertools.product(range(6, 10), (0, 1e-9), (1, 1e9)):
        image, masked = x.clone(), gradient.clone()
        image[:, :32] *= others
        image[:, 32:, :, edge * stride + 2 - padding :], masked[..., edge:] = 1e9, masked[..., edge:] * faint
        with torch.enable_grad():
            found = [torch.autograd.grad(model(image), layer.weight, masked)[0][:, 32:] for model in (fast, layer)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_each_filters_gradient_sees_only_the_part_of_each_channel_that_it_meets():
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.randn(4, 64, 28, 28)
    gradient = torch.randn_like(x)
    x[:, :32, :, 14:] *= 1e6
    x[:, 32:, :, :14] *= 1e6
    x[:, 0, :, :14] = gradient[:, :32, :, 14:] = 0
    with torch.enable_grad():
        models = aicomp.compile(layer, fallback=False, winograd=True), layer
        found = [torch.autograd.grad(model(x), layer.weight, gradient)[0][:32, :32, :, :2] for model in models]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    assert not found[0][:, 0].any()


@pytest.mark.slow
def test_uneven_and_masked_gradients_run_once_and_a_mask_is_exact(reruns):
    layer, x = nn.Conv2d(48, 48, 3, bias=False), torch.randn(2, 48, 18, 18, requires_grad=True)
    fast, gradient = aicomp.compile(layer, fallback=False, winograd=True), torch.randn(2, 48, 16, 16)
    for scale in (0.05, 0):
        gradient[..., 9:] *= scale
        with torch.enable_grad():
            found = [torch.autograd.grad(model(x), [x, layer.weight], gradient) for model in (fast, layer)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    assert not found[0][0][..., 11:].any()
    assert not reruns
