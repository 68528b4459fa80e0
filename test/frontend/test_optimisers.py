"""A compiled `optimizer.step` does what the optimiser's own does."""

import copy

import pytest
import torch
from torch import nn, optim

import aicomp


def weights(dtype=torch.float32):
    torch.manual_seed(0)
    image = torch.randn(3, 4, 2, 2, dtype=dtype).contiguous(memory_format=torch.channels_last)
    return [*map(nn.Parameter, [image, *(torch.randn(shape, dtype=dtype) for shape in ((), (0,), (300_001,)))])]


def follow(kind, options, steps, dtype=torch.float32, **compiling):
    """Gives the compiled step, and what it and the optimiser's own arrive at."""
    found = []
    for is_compiled in (False, True):
        first, *others = tensors = weights(dtype)
        optimiser = kind([{"params": [first], "lr": 0.03}, {"params": others}], lr=0.01, **options)
        schedule = optim.lr_scheduler.OneCycleLR(optimiser, 0.05, steps, cycle_momentum=bool(options))
        step = aicomp.compile(optimiser.step, **compiling) if is_compiled else optimiser.step
        for number in range(steps):
            for tensor in tensors:
                tensor.grad = None if number == 0 and tensor is first else torch.randn(tensor.shape, dtype=dtype)
            step()
            schedule.step()
        found.append((tensors, optimiser.state_dict()["state"]))
    return step, found[::-1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (optim.Adam, {}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        (optim.AdamW, {"weight_decay": 0.1, "foreach": True}),
    ],
)
def test_follows_a_schedule_with_one_compilation(same, kind, options):
    step, found = follow(kind, options, 6, fallback=False)
    same(*found)
    report = aicomp.explain(step)
    assert report.compilations == 1
    assert 1 <= len(report.kernels) <= 4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 5e-2)])
def test_other_types(dtype, tolerance):
    torch.testing.assert_close(*follow(optim.AdamW, {}, 4, dtype)[1], rtol=tolerance, atol=tolerance)


def test_closure_hooks_and_later_inference(same):
    model, x, calls = nn.Conv1d(8, 8, 3), torch.randn(2, 8, 9), []
    twin, fast = copy.deepcopy(model), aicomp.compile(model)
    fast(x)  # This packs the weights.
    optimiser = optim.SGD(model.parameters(), 0.1)
    optimiser.register_step_post_hook(lambda *_: calls.append(None))

    def closure(model):
        (loss := model(x).square().mean()).backward()
        return loss

    same(
        aicomp.compile(optimiser.step)(lambda: closure(model)),
        optim.SGD(twin.parameters(), 0.1).step(lambda: closure(twin)),
    )
    same(fast(x), twin(x))
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore::aicomp.FallbackWarning")
@pytest.mark.parametrize(("kind", "is_sparse"), [(optim.SGD, True), (optim.RMSprop, False)])
def test_steps_without_a_rule_are_traced(same, kind, is_sparse):
    tables = [nn.Parameter(torch.ones(3, 2)) for _ in range(2)]
    for table, wrap in zip(tables, (aicomp.compile, lambda step: step), strict=True):
        step = wrap(kind([table], 0.1, momentum=0.9).step)
        for _ in range(2):
            table.grad = torch.eye(3, 2).to_sparse() if is_sparse else torch.eye(3, 2)
            step()
    same(*tables)
