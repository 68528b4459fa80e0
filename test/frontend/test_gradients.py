"""Gradients through a compiled model are eager's."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import aicomp

pytestmark = pytest.mark.usefixtures("with_gradients")


@pytest.fixture
def agree_on(same):
    """Runs `step(model)` on a model and its compiled copy, and compares results, gradients and state."""

    def check(model, step, steps=2, **options):
        fast = aicomp.compile(copy.deepcopy(model), **options)
        for seed in range(steps):
            found = []
            for candidate in (fast, model):
                torch.manual_seed(seed)
                found.append((step(candidate), [w.grad for w in candidate.parameters()], candidate.state_dict()))
            same(*found)
        return fast

    return check


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def classify(model, *shape):
    x = torch.randn(5, *shape or [4], requires_grad=True)
    loss = F.cross_entropy(model(x), torch.randint(3, (5,)))
    loss.backward()
    return loss, x.grad


def test_training_follows_eager(agree_on):
    def step(model):
        model.zero_grad()
        result = classify(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
        return result

    fast = agree_on(mlp(), step, steps=20, fallback=False)
    assert aicomp.explain(fast).compilations == 1


def test_batch_norm_dropout_frozen_weights_and_accumulation(agree_on):
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.5)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))
    model[0].bias.requires_grad_(False)
    agree_on(model, lambda model: classify(model, 2, 6, 6))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.Conv1d(4, 4, 3, padding=1, groups=4, bias=False),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.Conv2d(4, 3, 3, stride=2, padding=1),
        nn.Conv2d(4, 3, 1, stride=2),
        nn.ConvTranspose1d(4, 2, 2, dilation=3, output_padding=2),
    ],
    ids=str,
)
def test_convolutions(agree_on, layer):
    def step(model):
        x = torch.randn(2, 4, *(8, 7)[: len(layer.stride)], requires_grad=True)
        model(x).sin().sum().backward()
        return x.grad

    agree_on(layer, step, steps=1, fallback=False)


@pytest.mark.slow
def test_winograd_for_the_inputs_gradient_and_with_an_infinity():
    layer, x = nn.Conv2d(48, 48, 3, padding=(1, 0), bias=False), torch.randn(2, 48, 15, 18, requires_grad=True)
    fast, gradient = aicomp.compile(layer, fallback=False, winograd=True), torch.randn(2, 48, 15, 16)
    for first in (1, math.inf):
        gradient[0, 0, 5, 5] = first
        found = [torch.autograd.grad(model(x), [x, layer.weight], gradient) for model in (fast, layer)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3, equal_nan=True)
    assert sum("6x6" in kernel.schedule for kernel in aicomp.explain(fast).kernels) >= 2


@pytest.mark.slow
def test_pooling(same):
    def pool(x):
        maxima = F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, (2, 3), 1, dilation=2), F.adaptive_max_pool2d(x, 3)
        return *maxima, F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (3, 11))

    x = torch.randn(2, 3, 8, 7).round().requires_grad_()  # With ties.
    gradients = [torch.randn_like(result) for result in pool(x)]
    same(*[torch.autograd.grad(function(x), x, gradients) for function in (aicomp.compile(pool, fallback=False), pool)])


def test_heads_that_share_keys(same):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True).sin().sum()

    operands = [torch.randn(2, heads, 3, 4, requires_grad=True) for heads in (4, 2, 2)]
    same(
        *[
            torch.autograd.grad(function(*operands), operands)
            for function in (aicomp.compile(attend, fallback=False), attend)
        ]
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(agree_on, is_causal):
    mask = None if is_causal else torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()

    class Model(nn.Embedding):
        def forward(self, ids):
            return F.scaled_dot_product_attention(*super().forward(ids).chunk(3, -1), mask, is_causal=is_causal)

    agree_on(Model(9, 12), lambda model: model(torch.randint(9, (2, 2, 3))).sin().sum().backward(), fallback=False)


@pytest.mark.slow
def test_several_forwards_of_several_sizes_and_a_retained_graph(agree_on):
    def step(model):
        loss = sum(model(torch.randn(rows, 4)).t().sin().sum() for rows in (2, 3, 5))
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    agree_on(mlp(), step, steps=1)


@pytest.mark.slow
def test_checkpointing(agree_on):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    class Attend(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]

    fast = agree_on(Model(nn.Dropout(), Attend(), *mlp(), nn.Dropout()), classify)
    result = fast(torch.randn(5, 4, requires_grad=True))
    assert not [tensor for tensor in result.grad_fn.saved_tensors if tensor.shape == (5, 8)]


def test_each_dropout_draws_its_own_numbers_in_order(agree_on):
    class Model(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return F.dropout(y) + F.dropout(y) * torch.rand_like(y) + F.dropout(y.mT).mT + F.dropout2d(y)

    agree_on(Model(2, 3, 1), lambda model: model(torch.randn(2, 2, 4, 5)).sin().sum().backward())


def test_hooks(agree_on):
    def step(model):
        seen, x = [], torch.randn(5, 4, requires_grad=True)
        handles = [
            model[0].weight.register_hook(lambda gradient: gradient * 2),
            model[3].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone())),
            model[1].register_full_backward_hook(lambda _, given, __: (given[0] * 3,)),
            model[2].register_forward_hook(lambda _, __, y: y.register_hook(torch.neg) and None),
        ]
        model(x).sin().sum().backward()
        for handle in handles:
            handle.remove()
        return x.grad, seen

    agree_on(mlp(), step, steps=1)


def test_buffer_that_forward_overwrites_is_not_read_again(agree_on):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * (self.scale + 1)
            self.scale.add_(1)
            return y

    model = Model(4, 3)
    model.register_buffer("scale", torch.ones(5, 3))
    agree_on(model, lambda model: (model(torch.randn(5, 4)) + model(torch.randn(5, 4))).sin().sum().backward())


def test_input_that_eager_does_not_save_may_be_reused(agree_on):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x * 2)

    def step(model):
        loss = model(x := torch.randn(5, 4)).sum()
        x.add_(1)
        loss.backward()

    agree_on(Model(4, 3), step, steps=1)


@pytest.mark.slow
def test_recurrent_layer(agree_on):
    def step(model, length=2):
        model(torch.randn(length, 2, 3))[0].sin().sum().backward()

    agree_on(nn.LSTM(3, 4), step, steps=1, fallback=False)
    with pytest.warns(aicomp.FallbackWarning, match="recurrent layer"):
        agree_on(nn.LSTM(3, 5), lambda model: step(model, 100), steps=1)


def test_resizing_images_of_several_sizes(same):
    fast = aicomp.compile(resize := lambda x: F.interpolate(x.sin(), scale_factor=2).square().sum(), fallback=False)
    for side in (4, 5):
        x = torch.randn(1, 2, side, side, requires_grad=True)
        same(*[torch.autograd.grad(function(x), x) for function in (fast, resize)])


def test_weight_that_changes_before_backward_is_an_error():
    model = mlp()
    loss = aicomp.compile(model)(torch.randn(5, 4)).sum()
    with torch.no_grad():
        model[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast():
    model, x = mlp(), torch.randn(5, 4)
    gradients = []
    for candidate in (aicomp.compile(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            result = candidate(x)
        assert result.dtype == torch.bfloat16
        gradients.append(torch.autograd.grad(result.float().square().mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=5e-2, atol=2e-2)


def test_a_second_derivative_without_fallback_is_a_clear_error():
    x = torch.randn(5, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(aicomp.compile(mlp(), fallback=False)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_eval_mode_runs_inference_code(same, cold_calls):
    model, x = mlp().eval(), torch.randn(5, 4)
    fast = aicomp.compile(model, fallback=False)
    result = fast(x)
    same(fast(x).mul_(2), 2 * model(x))
    assert result.requires_grad
    assert len(cold_calls) == 1
    kernels = aicomp.explain(fast).kernels
    with torch.no_grad():
        fast(x)
    assert aicomp.explain(fast).kernels == kernels


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fallback", [True, False])
def test_eval_mode_gives_gradients_and_then_expects_them(agree_on, fallback):
    fast = agree_on(mlp().eval(), classify, steps=3, fallback=fallback)
    assert "Recomputed" not in fast(torch.randn(5, 4, requires_grad=True)).grad_fn.name()


def test_eval_mode_comes_from_the_cache_with_its_gradients(agree_on):
    aicomp.compile(mlp().eval())(torch.randn(5, 4, requires_grad=True))
    fast = agree_on(mlp().eval(), classify)
    assert aicomp.explain(fast).history[0].from_cache


def test_eval_mode_runs_hooks_once_and_has_second_derivatives(agree_on):
    def step(model):
        x = torch.randn(5, 4, requires_grad=True)
        x.register_hook(lambda gradient: gradient * 2)
        (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return gradient, x.grad

    agree_on(mlp().eval(), step, steps=1)


def test_function_that_turns_gradients_off(same):
    weight = nn.Parameter(torch.ones(3))

    def step(gradient):
        with torch.no_grad():
            weight.sub_(gradient)
            return torch.linalg.matrix_exp(weight.diag())

    result = aicomp.compile(step)(torch.ones(3))
    same(result, torch.eye(3))
    assert not result.requires_grad
