"""What cannot be compiled runs in PyTorch, between compiled parts."""

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend import codegen
from aicomp.frontend.backend import backend


@torch.library.custom_op("aicomp_test::transposed_double", mutates_args=())
def transposed_double(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()


transposed_double.register_fake(lambda x: x.new_empty(x.shape))  # Its strides are not the real ones.


@torch.library.custom_op("aicomp_test::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("aicomp_test::too_short", mutates_args=())
def too_short(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


too_short.register_fake(torch.empty_like)


def around_a_custom_op(x):
    return transposed_double(x.relu()) + 1


def test_custom_op_between_kernels(same):
    fast, x = aicomp.compile(around_a_custom_op), torch.randn(3, 4)
    same(fast(x), around_a_custom_op(x))
    report = aicomp.explain(fast)
    (fallback,) = report.fallbacks
    assert len(report.kernels) == 2
    assert "transposed_double" in fallback.operation
    assert fallback.source == f"{__file__}:{around_a_custom_op.__code__.co_firstlineno + 1}"
    assert "transposed_double" in str(report)


def test_without_fallback_the_error_names_the_op_and_line():
    line = around_a_custom_op.__code__.co_firstlineno + 1
    with pytest.raises(aicomp.UnsupportedError, match=rf"transposed_double.*float32\[3, 4\].*test_fallbacks.py:{line}"):
        aicomp.compile(around_a_custom_op, fallback=False)(torch.randn(3, 4))


def test_custom_op_that_writes(agree):
    def function(x):
        out = x * 2
        before = out + 0
        increment(out[1])
        x.neg_()
        increment(x)
        return before, out * x

    agree(function, lambda: (torch.randn(3, 4),), fallback=True)


def test_custom_op_with_a_wrong_fake_runs_in_pytorch(same):
    x = torch.randn(4096)
    with pytest.warns(aicomp.FallbackWarning, match="fake implementation"):
        same(aicomp.compile(lambda x: too_short(x) + 1)(x), too_short(x) + 1)


def test_complex_numbers(agree):
    agree(lambda x: torch.fft.rfft(x * 2).abs().log1p(), lambda: (torch.randn(3, 8),), fallback=True)


def branches_on_data(x):
    x = x.sin() * 2
    if x.sum() > 0:
        return x[x > 0].exp()
    return x + x.max().item()


def test_data_dependent_python(same):
    fast = aicomp.compile(branches_on_data)
    for x in [torch.rand(5), -torch.rand(5), torch.rand(7), -torch.rand(5), -torch.rand(5)]:
        same(fast(x), branches_on_data(x))
    report = aicomp.explain(fast)
    assert report.kernels
    assert any(fallback.source.startswith(__file__) for fallback in report.fallbacks)


def test_without_fallback_a_graph_break_is_an_error():
    with pytest.raises(
        aicomp.UnsupportedError, match=rf"test_fallbacks.py:{branches_on_data.__code__.co_firstlineno + 2}"
    ):
        aicomp.compile(branches_on_data, fallback=False)(torch.rand(5))


class Noisy(nn.Module):
    def forward(self, x):
        print("here")
        return x + 1


def test_layers_around_a_break_in_a_loop_are_compiled(same, capsys):
    model = nn.Sequential(nn.Linear(4, 4), Noisy(), nn.Conv1d(3, 3, 1))
    fast, x = aicomp.compile(model), torch.randn(2, 3, 4)
    results = fast(x), fast(x)
    assert capsys.readouterr().out == "here\n" * 2
    same(results, (model(x),) * 2)
    assert len(aicomp.explain(fast).kernels) >= 3


def broken_model():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv1d(2, 2, 2)

        def scale(self, x):
            return x * 2

        def forward(self, x):
            x = x + 1
            torch._dynamo.graph_break()
            return self.scale(self.layer(x))

    return Broken()


@pytest.mark.parametrize(
    "wrap", [aicomp.compile, lambda model: torch.compile(model, backend=backend)], ids=["ours", "torch"]
)
def test_changes_take_effect_across_a_break(same, wrap):
    model, x = broken_model(), torch.randn(1, 2, 3)
    fast, weight = wrap(model), model.layer.weight
    for change in [
        lambda: None,
        lambda: weight.data.add_(1),
        lambda: setattr(weight, "data", weight.data.transpose(0, 1)),
        lambda: setattr(type(model), "scale", lambda self, x: x * 3),
        lambda: model.layer.register_forward_hook(lambda layer, args, out: -out),
    ]:
        change()
        same(fast(x), model(x))


def test_the_models_own_error_after_a_break(capfd):
    def function(x):
        torch._dynamo.graph_break()
        return x[7]

    with pytest.raises(IndexError, match="out of bounds"):
        aicomp.compile(function)(torch.randn(3))
    assert capfd.readouterr().err == ""


def test_models_with_breaks_share_no_limit(same):
    def model(number):
        def function(x):
            torch._dynamo.graph_break()
            return x * int(number)

        return function

    x = torch.randn(3)
    for number in range(torch._dynamo.config.recompile_limit + 2):
        fast = aicomp.compile(model(str(number + 2)))
        same(fast(x), x * (number + 2))
        assert aicomp.explain(fast).kernels


def test_cond_and_while_loop(same):
    def function(x, limit):
        x = torch.cond(x.sum() > 0, lambda x: x.cos().t() * 2, lambda x: x.sin().t() + 1, (x,))
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, x * 2), (count, x))[1] + 1

    fast = aicomp.compile(function, fallback=False)
    for x, limit in [(torch.rand(3, 4), 3), (-torch.rand(3, 4), 0)]:
        branch = x.cos().t() * 2 if x.sum() > 0 else x.sin().t() + 1
        same(fast(x, torch.tensor(limit)), branch * 2**limit + 1)
    assert aicomp.explain(fast).compilations == 1


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(agree, layer):
    agree(layer(3, 4, batch_first=True).eval(), lambda: (torch.randn(2, 3, 3),))


def test_a_fault_in_the_compiler_does_not_stop_the_model(same, monkeypatch):
    def fail(*_):
        raise aicomp.CompileError("out of registers")

    monkeypatch.setattr(codegen, "generate", fail)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(2, 5, 3)
    with pytest.warns(aicomp.FallbackWarning, match="out of registers"):
        same(aicomp.compile(model)(x), model(x))
    with pytest.raises(aicomp.CompileError, match="out of registers"):
        aicomp.compile(model, fallback=False)(x)
