"""`compile`, `explain` and `lower`, and the compiled module as a stand-in for the original."""

import copy
import dataclasses
import inspect
import io
import pickle
import platform
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend.backend import backend

FOREIGN = "cpu:neoverse-n1" if platform.machine() == "x86_64" else "cpu:haswell"


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()


def test_import_is_lazy():
    code = "import sys, aicomp; assert not {'torch', 'mlir'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclasses.dataclass
class Output:
    pair: Pair
    extras: dict


def test_arguments_and_results_keep_their_structure(same, cold_calls):
    def function(x, /, table, *rest, scale=2, self=None, **others):
        return Output(Pair(x * scale + table["a"][0], None), {"count": len(rest), "others": [*others.values()]})

    fast, x = aicomp.compile(function, fallback=False), torch.randn(3)
    for args, kwargs in [((x, {"a": [x + 1]}), {}), ((x,), {"table": {"a": (x - 1,)}, "scale": 3, "self": 1, "k": x})]:
        for _ in range(2):
            actual, expected = fast(*args, **kwargs), function(*args, **kwargs)
            assert (type(actual), type(actual.pair)) == (Output, Pair)
            same(vars(actual), vars(expected))
    assert len(cold_calls) == 2
    with pytest.raises(TypeError, match="table"):
        fast(x)


def test_callables_of_other_kinds(same):
    x, layer = torch.randn(3, 4), nn.Linear(4, 2)
    for function in (torch.tanh, layer.forward, lambda x: x, lambda x: x.shape[0], torch.fx.symbolic_trace(layer)):
        same(aicomp.compile(function, fallback=False)(x), function(x))


@aicomp.compile
def decorated(x, scale=2):
    """Scales."""
    return x * scale


def test_as_a_decorator(same):
    class Model(nn.Linear):
        @aicomp.compile
        def forward(self, x):
            return super().forward(x).relu()

    x = torch.randn(3, 4)
    for model in (Model(4, 2), Model(4, 2)):
        same(model(x), nn.Linear.forward(model, x).relu())
    assert aicomp.explain(model.forward).compilations == 1
    assert (decorated.__doc__, str(inspect.signature(decorated))) == ("Scales.", "(x, scale=2)")
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_acts_as_the_module(same):
    model, x = mlp(), torch.randn(3, 4)
    fast = aicomp.compile(model)
    assert isinstance(fast, nn.Sequential)
    assert (list(fast.state_dict()), repr(fast), len(fast)) == (list(model.state_dict()), repr(model), 3)
    assert fast[0] is model[0]
    same(fast[:2](x), model[:2](x))
    fast.note = "shared"
    assert model.note == "shared"
    assert fast.train() is fast
    assert model.training
    assert fast.to(torch.float64) is fast
    same(fast(x.double()), model(x.double()))
    fast.register_forward_hook(lambda layer, args, out: -out)
    same(fast(x.double()), -fast.forward(x.double()))
    assert aicomp.explain(fast).kernels


def test_methods_call_compiled_code():
    class Model(nn.Linear):
        def predict(self, x):
            return self(x).argmax()

    fast = aicomp.compile(Model(4, 2))
    fast.predict(torch.randn(4))
    assert aicomp.explain(fast).kernels


def saved_and_loaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_compiled_and_independent(same, duplicate):
    fast, x = aicomp.compile(mlp(), fallback=False), torch.randn(3, 4)
    expected = fast(x)
    other = duplicate(fast)
    fast[0].weight.zero_()
    same(other(x), expected)
    assert aicomp.explain(other).kernels


@pytest.mark.parametrize("outer", [aicomp.compile, lambda model: torch.compile(model, backend="eager", fullgraph=True)])
def test_inside_another_compiled_model(same, outer):
    inner, x = mlp(), torch.randn(3, 4)
    same(outer(nn.Sequential(aicomp.compile(aicomp.compile(inner)), nn.Tanh()))(x), inner(x).tanh())


def test_backend_for_torch_compile(same, code_requests):
    model = mlp()
    fast = torch.compile(lambda x, t: model(x) * t, backend=backend, options={"fallback": False})
    for rows, t in [(3, 0.5), (4, 1.5), (5, 2.5)]:
        x = torch.randn(rows, 4)
        same(fast(x, t), model(x) * t)
    assert len(code_requests) == 2


def test_explain():
    fast = aicomp.compile(mlp())
    assert "call the model first" in str(aicomp.explain(fast))
    fast(torch.randn(3, 4))
    report = aicomp.explain(fast)
    assert report.kernels
    assert report.fallbacks == []
    assert "linear.py" in report.kernels[0].sources[0]
    assert "first call" in str(report)
    assert "float32[3, 4]" in str(report)


def test_lower_runs_nothing():
    def function(x):
        return torch.linalg.matrix_exp(x.add_(1)).relu()

    x = torch.zeros(3, 3)
    text = aicomp.lower(function, (x,), stage="graph")
    assert text.count("func.func @main") == 2
    assert "// In PyTorch: aten.linalg_matrix_exp" in text
    assert not x.any()
    assert "linalg." in aicomp.lower(aicomp.compile(mlp()), (torch.randn(3, 4),))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: aicomp.compile(3), "nn.Module or a function"),
        (lambda: aicomp.compile(nn.Linear), "the class Linear"),
        (lambda: aicomp.compile(mlp(), target="tpu"), "unknown target"),
        (lambda: aicomp.compile(mlp(), fallback="no"), "True or False"),
        (lambda: aicomp.compile(mlp(), winograd="no"), "winograd must be True, False or None"),
        (lambda: aicomp.compile(mlp(), disable=["speed"]), "speed"),
        (lambda: aicomp.compile(mlp(), target="cuda")(torch.ones(4)), "on cpu"),
        (lambda: aicomp.compile(mlp(), target=FOREIGN)(torch.ones(4)), "cannot run"),
        (lambda: aicomp.compile(mlp(), tune=-1), "number of seconds"),
        (lambda: aicomp.compile(mlp(), tune=1, schedule={}), "only one"),
        (lambda: aicomp.compile(mlp(), schedule=__file__), "not JSON"),
        (lambda: aicomp.explain(mlp()), "what aicomp.compile returned"),
        (lambda: aicomp.lower(mlp(), torch.ones(4)), "tuple"),
        (lambda: aicomp.lower(mlp(), (torch.ones(4),), stage="bytes"), "bytes"),
        (lambda: aicomp.lower(lambda x: x if x.sum() > 0 else -x, (torch.ones(4),)), "one graph"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError, aicomp.CompileError), match=message):
        mistake()


def test_tracing_leaves_later_exports_working():
    from aicomp.frontend.capture import fakes

    fakes._composite_operators.cache_clear()
    with fakes.eager_definitions():
        fakes._composite_operators()
    assert torch.ops.aten._upsample_nearest_exact1d.default in fakes._composite_operators()
