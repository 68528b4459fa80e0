"""Gradients through a compiled model are eager's."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import aicomp


@pytest.fixture(autouse=True)
def _with_gradients(_isolated):
    with torch.enable_grad():
        yield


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


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.Conv1d(4, 4, 3, padding=1, groups=4, bias=False),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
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


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(agree_on, is_causal):
    mask = None if is_causal else torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()

    class Model(nn.Embedding):
        def forward(self, ids):
            return F.scaled_dot_product_attention(*super().forward(ids).chunk(3, -1), mask, is_causal=is_causal)

    agree_on(Model(9, 12), lambda model: model(torch.randint(9, (2, 2, 3))).sin().sum().backward(), fallback=False)


def test_several_forwards_of_several_sizes_and_a_retained_graph(agree_on):
    def step(model):
        loss = sum(model(torch.randn(rows, 4)).t().sin().sum() for rows in (2, 3, 5))
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    agree_on(mlp(), step, steps=1)


def test_checkpointing(agree_on):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    agree_on(Model(*mlp()), classify)


def test_autocast():
    model, x = mlp(), torch.randn(5, 4)
    gradients = []
    for candidate in (aicomp.compile(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            result = candidate(x)
        assert result.dtype == torch.bfloat16
        gradients.append(torch.autograd.grad(result.float().square().mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=5e-2, atol=2e-2)


def test_double_backward_in_training_is_a_clear_error():
    x = torch.randn(5, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(aicomp.compile(mlp())(x).sum(), x, create_graph=True)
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


def test_optimiser_step(agree_on):
    steps = {}

    def step(model):
        if id(model) not in steps:
            optimiser = torch.optim.Adam(model.parameters(), 0.01)
            steps[id(model)] = optimiser.step if type(model) is nn.Sequential else aicomp.compile(optimiser.step)
        classify(model)
        steps[id(model)]()

    agree_on(mlp(), step, steps=4)


def _train_a_shard(rank, meeting):
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(6, 4)
    shard = nn.parallel.DistributedDataParallel(aicomp.compile(copy.deepcopy(model), fallback=False))
    shard(x.chunk(2)[rank]).square().mean().backward()
    model(x).square().mean().backward()
    torch.testing.assert_close(*[[weight.grad for weight in each.parameters()] for each in (shard, model)])


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['_train_a_shard'](int(sys.argv[2]), sys.argv[3])"
    command, meeting = [sys.executable, "-c", code, __file__], f"file://{tmp_path}/meeting"
    ranks = [subprocess.Popen([*command, rank, meeting]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
