"""An error that depends on tensor values is raised, caught and left behind as in eager PyTorch."""

import contextlib
import copy
import random
import warnings

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend import codegen
from aicomp.frontend.backend import backend

GOOD, BAD = torch.tensor([1, 2, 3]), torch.tensor([1, 0, 9])


def unused_index(x, ids):
    x[ids]
    return x + 1


def unused_scatter(x, ids):
    x.index_add(0, ids, x[:3])
    return x + 1


def unused_division(x, ids):
    ids % ids
    return x + 1


def nothing_else(x, ids):
    x[ids]
    return x


def first_row(x, ids):
    return x[ids][0] * 2


def first_quotient(x, ids):
    return (7 // ids)[:1] + 1


def unused_loss(x, ids):
    nn.functional.cross_entropy(x[:3], ids)
    return x + 1


def only_its_shape(x, ids):
    return x.sum() + torch.ones_like(x[ids + torch.tensor([0, 0, 1])])


def through_torch_compile(model, **options):
    torch._dynamo.reset()
    return torch.compile(model, backend=backend, options=options)


@pytest.mark.parametrize("how", ["whole", "trained", "backend"])
@pytest.mark.parametrize(
    "function",
    [
        unused_index,
        unused_scatter,
        unused_division,
        unused_loss,
        only_its_shape,
        nothing_else,
        first_row,
        first_quotient,
    ],
)
def test_what_is_not_needed_still_fails(same, function, how):
    fast = (through_torch_compile if how == "backend" else aicomp.compile)(function, fallback=False)
    x = torch.randn(5, 4, requires_grad=how == "trained")
    with torch.set_grad_enabled(how == "trained"):
        same(result := fast(x, GOOD), function(x, GOOD))
        if result.requires_grad:  # From now on it is compiled for training.
            same(*(torch.autograd.grad(run(x, GOOD).sum(), x) for run in (fast, function)))
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, BAD)
        with pytest.raises(expected.type) as actual:
            fast(x, BAD)
    assert str(actual.value) == str(expected.value)


def test_a_result_that_is_needed_in_full_has_no_check_of_its_own():
    assert "aicomp.discarded" not in aicomp.lower(lambda x, ids: x[ids].sum(0), (torch.ones(5, 4), GOOD), stage="graph")
    assert "aicomp.discarded" in aicomp.lower(first_row, (torch.ones(5, 4), GOOD), stage="graph")


@torch.library.custom_op("failures::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


class Eventful(nn.Module):
    def __init__(self, catches, has_break, is_irreversible):
        super().__init__()
        self.catches, self.has_break, self.is_irreversible = catches, has_break, is_irreversible
        self.table, self.calls = nn.Embedding(5, 4), 0
        self.before, self.after = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def look_up(self, ids):
        if not self.catches:
            return self.table(ids)
        try:
            return self.table(ids)
        except IndexError:
            return torch.zeros(3, 4)

    def forward(self, x, ids):
        if self.has_break:
            torch._dynamo.graph_break()
        self.before += 1
        self.calls += 1
        x.add_(torch.rand(4))
        if self.is_irreversible:
            halve(x)
        with torch.autocast("cpu"):
            rows = self.look_up(ids)
        self.after += 1
        return rows + x + torch.rand(4)


def outcome(model, ids):
    torch.manual_seed(0)
    x = torch.ones(4)
    try:
        result = model(x, ids)
    except IndexError:
        result = None
    assert not torch.is_autocast_enabled("cpu")
    return result, x, [buffer.clone() for buffer in model.buffers()], torch.rand(2), model.calls


@pytest.mark.parametrize("catches", [False, True], ids=["raises", "catches"])
@pytest.mark.parametrize("how", ["whole", "break", "trained", "irreversible", "backend"])
@pytest.mark.sampled(3)
def test_a_failed_call_leaves_what_eager_leaves(same, catches, how):
    model = Eventful(catches, how == "break", how == "irreversible")
    fast = (through_torch_compile if how == "backend" else aicomp.compile)(copy.deepcopy(model))
    with torch.set_grad_enabled(how == "trained"), warnings.catch_warnings():
        warnings.simplefilter("ignore", aicomp.FallbackWarning)
        for ids in (GOOD, BAD, GOOD):
            same(outcome(fast, ids), outcome(model, ids))
    if how != "backend":
        report = aicomp.explain(fast)
        assert report.kernels
        assert how == "irreversible" or all(
            "aten.rand" in it.operation or "Python" in it.operation for it in report.fallbacks
        )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("compile_it", [aicomp.compile, through_torch_compile])
@pytest.mark.parametrize("is_trained", [False, True])
def test_python_goes_on_from_a_graph_break_as_in_eager(same, compile_it, is_trained):
    def make():
        log, count = [], 0

        def look_up(x, /, *rest, scale=2, **named):
            nonlocal count
            log.append("before")
            y = x * random.uniform(1, 2)
            torch._dynamo.graph_break()
            count += 1
            y = y + random.uniform(1, 2) + torch.rand(4)
            log.append("between")
            with contextlib.suppress(IndexError):
                y = y[rest[0]]
                log.append("found")
            return [y.sum() * scale + x[named["ids"]] for _ in range(1)], count

        return look_up, log

    def run(function, first, second):
        random.seed(0), torch.manual_seed(0)
        try:
            result = function(x, first, ids=second)
        except IndexError:
            result = None
        return result, random.random(), torch.rand(1)

    (eager, expected), (function, actual), x = make(), make(), torch.randn(5, 4, requires_grad=is_trained)
    fast = compile_it(function)
    with torch.set_grad_enabled(is_trained), warnings.catch_warnings():
        warnings.simplefilter("ignore", aicomp.FallbackWarning)
        for ids in [(GOOD, GOOD), (BAD, GOOD), (GOOD, BAD), (GOOD, GOOD)]:
            same(run(fast, *ids), run(eager, *ids))
            assert actual == expected


def test_a_graph_that_cannot_be_compiled_fails_as_in_eager():
    def look_up(x, ids):
        log.append(len(log))
        with torch.no_grad():
            return x.clone().mT.contiguous().set_(x)[ids]

    log, fast = [], aicomp.compile(look_up)
    with torch.enable_grad(), pytest.warns(aicomp.FallbackWarning):
        assert fast(torch.ones(5, 4), GOOD).tolist() == [[1.0] * 4] * 3
        with pytest.raises(IndexError):
            fast(torch.ones(5, 4), BAD)
        assert torch.is_grad_enabled()
    assert log == [0, 1]


def test_a_failure_among_inputs_that_share_memory_keeps_pythons_effects(same):
    def bump(x, y, ids, log):
        log.append(1)
        x.add_(1)
        return y[ids]

    outcomes = []
    for function in (bump, aicomp.compile(bump), through_torch_compile(bump)):
        x, log = torch.zeros(6), []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", aicomp.FallbackWarning)
            result = function(x[1:], x[:5], GOOD, log)
            with pytest.raises(IndexError):
                function(x[1:], x[:5], BAD, log)
        outcomes.append((result, x, log))
    same(outcomes[1:], outcomes[:1] * 2)


def test_an_error_from_pytorch_is_caught_and_reported(same):
    log = []

    def factor(x):
        log.append("start")
        try:
            return torch.linalg.cholesky(x * 2)
        except torch.linalg.LinAlgError:
            return torch.eye(2)
        finally:
            log.append("end")

    fast = aicomp.compile(factor)
    same(fast(torch.eye(2) * 2), torch.eye(2) * 2)
    with pytest.warns(aicomp.FallbackWarning, match="LinAlgError"):
        log.clear()
        same(fast(-torch.eye(2)), torch.eye(2))
    assert log == ["start", "end"]
    assert "positive-definite" in str(aicomp.explain(fast))


def test_backend_keeps_weights_that_freezing_put_in_the_graph(same, monkeypatch):
    from torch._inductor import config

    texts, generate = [], codegen.generate
    monkeypatch.setattr(codegen, "generate", lambda text, *rest: (texts.append(text), generate(text, *rest))[1])
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(1, 4, 5, 5)
    with config.patch(freezing=True):
        fast = torch.compile(lambda x: model(x), backend=backend)
        same(fast(x), model(x))
        model[0].weight.mul_(2)
        same(fast(x), model(x))
    assert [text.count("aicomp.weight") for text in texts] == [6]
