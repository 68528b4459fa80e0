import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp

INT8 = {"activations": "int8", "fallback": False}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20)
        self.first, self.second = nn.Conv2d(20, 20, 3, padding=1), nn.Conv2d(20, 20, 3, padding=2, dilation=2, groups=2)
        self.last = nn.Conv2d(20, 8, 1, 2)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.stem(x)).relu(), 3, 2, 1)
        return self.last(x + self.second(self.first(x)))


def test_each_row_has_its_own_range(error, integer_products):
    layer = nn.Linear(70, 33, bias=False).eval()
    fast = aicomp.compile(layer, **INT8)
    for rows in (5, 7):
        x = (torch.randn(rows, 70) + 1) * 100.0 ** torch.arange(-2, rows - 2)[:, None]
        x[0], x[1, 5] = 0, torch.nan
        actual = fast(x)
        assert not actual[0].any()
        assert actual[1].isnan().all()
        assert all(1e-3 < error(*pair) < 0.03 for pair in zip(actual[2:], layer(x)[2:], strict=True))
    assert integer_products(fast) == 1


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_padding_is_the_zero_point(error, integer_products, is_calibrated):
    layer, x = nn.Conv1d(9, 5, 3, stride=2, padding=4).eval(), torch.randn(2, 9, 6) - 1
    fast = aicomp.compile(layer, calibration=[x] if is_calibrated else None, **INT8)
    actual = fast(x)
    assert error(actual, layer(x)) < 0.02
    torch.testing.assert_close(actual[..., 0], layer.bias.expand(2, 5))
    assert integer_products(fast) == 1


def test_calibrated_tensors_stay_bytes(error, integer_products):
    model, samples = Residual(), [torch.randn(3, 3, 14, 14) for _ in range(4)]
    fast = aicomp.compile(model, calibration=iter(samples), disable=["fuse-reductions"], **INT8)
    assert model.training
    assert not model.norm.num_batches_tracked
    x = torch.randn(2, 3, 12, 12)
    assert 1e-3 < error(fast.eval()(x), model(x)) < 0.03
    assert integer_products(fast) == 3
    between = [kernel.results for kernel in aicomp.explain(fast).kernels if "[2, 20," in kernel.results]
    assert len(between) >= 3
    assert not any("float32" in results for results in between)


def test_calibration_fixes_the_range_and_survives_copies(error):
    layer, x = nn.Linear(32, 8, bias=False).eval(), torch.rand(6, 32)
    fast = aicomp.compile(layer, calibration=[(x,), {"input": x / 2}], **INT8)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert error(each(x * 2), layer((x * 2).clamp(max=1))) < 0.02
    wider = aicomp.compile(layer, calibration=x * 2, **INT8)
    assert error(wider(x * 2), layer(x * 2)) < 0.02


def test_layers_that_share_code_between_graph_breaks_share_no_range(error):
    class Block(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x) * 100

    model, x = nn.Sequential(Block(16, 16), Block(16, 16)).eval(), torch.randn(4, 16)
    assert error(aicomp.compile(model, activations="int8", calibration=[x])(x), model(x)) < 0.03


def test_a_sum_that_could_overflow_stays_float(error):
    layer, x = nn.Linear(70_000, 2, bias=False).eval(), torch.ones(1, 70_000)
    layer.weight.fill_(1)
    assert error(aicomp.compile(layer, **INT8)(x), layer(x)) < 1e-3


def test_computed_bytes_are_compared_without_a_sign():
    def extremes(x):
        return (x + 3).amax(1), (x + 3).amin(-1), F.max_pool2d(x, 3, 2, 1)

    x = torch.randint(256, (2, 20, 6, 6), dtype=torch.uint8)
    torch.testing.assert_close(aicomp.compile(extremes, fallback=False)(x), extremes(x))


def test_calibrating_in_inference_mode_and_layers_in_a_branch(error):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            x = self.first(x) * 50
            return torch.cond(x.abs().sum() > 0, self.second, torch.neg, (x,))

    model, x = Model().eval(), torch.randn(4, 16)
    with torch.inference_mode():
        fast = aicomp.compile(model, calibration=[x], **INT8)
    assert 1e-3 < error(fast(x), model(x)) < 0.03
    assert aicomp.explain(fast).quantisation.layers[0].form.endswith("calibrated uint8")
