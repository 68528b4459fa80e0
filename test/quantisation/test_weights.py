import copy

import numpy as np
import pytest
import torch
from torch import nn

import aicomp
import onnx
from aicomp.frontend.backend import backend

INT8, INT4 = {"weights": "int8"}, {"weights": "int4"}


def on_a_grid(outputs, inputs, bits, group):
    """Weights that quantising keeps: each group spans all the steps, with a scale and a zero point of its own."""
    groups, top = -(-inputs // group), 2**bits - 1
    steps = torch.randint(top + 1, (outputs, groups, group))
    steps[..., 0], steps[..., 1] = 0, top
    weights = (steps - torch.randint(top + 1, (outputs, groups, 1))) * 2.0 ** torch.randint(
        -9, -4, (outputs, groups, 1)
    )
    return weights.flatten(1)[:, :inputs].contiguous()


class Tied(nn.Module):
    def __init__(self, words=300, width=70):
        super().__init__()
        self.table, self.middle = nn.Embedding(words, width), nn.Linear(width, width)

    def forward(self, ids):
        return self.middle(self.table(ids)).relu() @ self.table.weight.T


def prepared_bytes(fast):
    return sum(part.program.prepared_bytes for part in aicomp.explain(fast).parts)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("bits", "group", "inputs", "limit"),
    [(8, "channel", 77, 1e-5), (4, "channel", 77, 1e-5), (4, 16, 77, 0.01), (8, 12, 50, 0.01)],
)
def test_each_group_has_its_own_scale_and_zero_point(error, bits, group, inputs, limit):
    layer = nn.Linear(inputs, 19).eval()
    layer.weight.copy_(on_a_grid(19, inputs, bits, inputs if group == "channel" else group))
    fast = aicomp.compile(layer, fallback=False, weights=f"int{bits}", group_size=group)
    for rows in (1, 5, 9):
        x = torch.randn(rows, inputs) + 1
        assert error(fast(x), layer(x)) < limit


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("options", "least", "most"), [(INT8, 1e-3, 0.02), (INT4, 0.03, 0.15)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits(error, dtype, options, least, most):
    model, ids = Tied().to(dtype).eval(), torch.randint(300, (2, 3))
    result = aicomp.compile(model, fallback=False, **options)(ids)
    assert result.dtype == dtype
    assert least < error(result, model.float()(ids)) < most


def test_tied_weights_are_prepared_as_bytes(error):
    model, ids = Tied(4096, 64).eval(), torch.randint(4096, (1, 1))
    fast = aicomp.compile(model, fallback=False, **INT8)
    assert 1e-3 < error(fast(ids), model(ids)) < 0.02
    assert 4096 * 64 < prepared_bytes(fast) < 1.4 * 4096 * 64
    with pytest.raises(IndexError):
        fast(ids + 4096)


def test_int4_is_stored_in_five_bits_and_never_as_floats():
    layers = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(12)]).eval()
    fast = aicomp.compile(layers, fallback=False, **INT4)
    fast(torch.randn(1, 512))
    assert prepared_bytes(fast) < 12 * 512 * 512 * 0.8
    assert aicomp.explain(fast).workspace_bytes < 512 * 512


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("options", "most"), [(INT8, 0.02), ({**INT4, "group_size": 8}, 0.15)])
def test_convolutions_and_weights_on_either_side(error, options, most):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.grouped, self.transposed = nn.Conv2d(20, 12, 3, padding=1, groups=2), nn.ConvTranspose2d(20, 6, 2, 2)
            self.left, self.experts = nn.Parameter(torch.randn(7, 9)), nn.Parameter(torch.randn(20, 9, 5))

        def forward(self, x):
            return self.grouped(x), self.transposed(x), self.left @ x, x[0] @ self.experts, x.mT @ self.left[:, :].T

    model, x = Model().eval(), torch.randn(2, 20, 9, 9)
    for actual, expected in zip(aicomp.compile(model, fallback=False, **options)(x), model(x), strict=True):
        assert 1e-3 < error(actual, expected) < most


def test_shallow_layers_and_products_of_activations_stay_float(error):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16)).eval()
    function, x = lambda x: (y := model(x)) @ y, torch.randn(1, 3, 12, 12)
    assert error(aicomp.compile(function, activations="int8")(x), function(x)) < 1e-5


@pytest.mark.parametrize("options", [INT8, INT4])
def test_changed_zero_huge_and_non_finite_weights(error, options):
    layer, x = nn.Linear(64, 8, bias=False).eval(), torch.rand(3, 64) / 64
    fast = aicomp.compile(layer, fallback=False, **options)
    fast(x)
    layer.weight[0], layer.weight[1, 3], layer.weight[2, 40] = 0, torch.nan, torch.inf
    layer.weight[3] *= 1e-30
    layer.weight[4] = torch.linspace(-1, 1, 64).abs() * 1e36
    layer.weight[5] = 0.25
    actual, expected = fast(x), layer(x)
    assert not actual[:, 0].any()
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert max(error(actual[:, column], expected[:, column]) for column in (3, 4, 5)) < 0.3
    assert aicomp.explain(fast).compilations == 1


def test_training_is_not_quantised(error):
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    twin, fast = copy.deepcopy(layer), aicomp.compile(layer, **INT4)
    with torch.enable_grad():
        actual, expected = fast(x), twin(x)
        (actual.square().sum() + expected.square().sum()).backward()
    assert max(error(actual, expected), error(layer.weight.grad, twin.weight.grad)) < 1e-5
    assert error(fast(x), expected) > 0.01


def test_every_way_in_gives_the_same_numbers(tmp_path, error):
    layer, x = nn.Linear(40, 8, bias=False).eval(), torch.randn(4, 40)
    fast = aicomp.compile(layer, **INT4)
    expected = fast(x)
    assert error(expected, layer(x)) > 0.01
    aicomp.save(fast, tmp_path / "layer.aicomp")
    ports = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, n])] for name, n in (("x", 40), ("y", 8))
    ]
    weight = onnx.numpy_helper.from_array(layer.weight.T.contiguous().numpy(), "w")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "layer", *ports, [weight])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "layer.onnx")
    others = (
        torch.compile(layer, backend=backend, options=INT4)(x),
        aicomp.load(tmp_path / "layer.aicomp")(x.numpy()),
        aicomp.compile(tmp_path / "layer.onnx", **INT4)(x),
    )
    assert max(error(torch.tensor(np.asarray(other)), expected) for other in others) < 1e-5
    assert "xi32" in aicomp.lower(layer, (x,), **INT4)


def test_explain_gives_the_error_of_each_layer_and_of_the_result(error):
    model, ids = Tied().eval(), torch.randint(300, (2, 3))
    fast = aicomp.compile(model, **INT4)
    actual = error(fast(ids), model(ids))
    found = aicomp.explain(fast).quantisation
    assert found.outputs == pytest.approx([actual], rel=1e-3)
    assert [(layer.weight, layer.form) for layer in found.layers] == [
        ("table.weight", "int8 per channel"),
        ("middle.weight", "int4 in groups of 32"),
        ("table.weight", "int8 per channel"),
    ]
    assert found.layers[0].error == pytest.approx(
        error(aicomp.compile(model.table, **INT4)(ids), model.table(ids)), rel=1e-3
    )
    assert f"{actual:.2%}  in the result" in str(aicomp.explain(fast))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be"),
        ({"weights": torch.int8}, "weights must be"),
        ({"group_size": 32}, "needs weights"),
        ({**INT8, "group_size": 0}, "positive integer"),
        ({**INT4, "group_size": 12}, "multiple of 8"),
        ({"activations": "int4"}, "activations must be"),
        ({**INT4, "activations": "int8"}, "only with int8 weights"),
        ({**INT8, "calibration": [torch.ones(8)]}, "needs activations"),
        ({"activations": "int8", "calibration": []}, "no samples"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        aicomp.compile(nn.Linear(8, 8), **options)
