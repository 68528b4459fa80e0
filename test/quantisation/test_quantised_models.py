"""Models that arrive quantised need no option, and match eager."""

import pytest
import torch
import torch.ao.quantization as flow
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

import aicomp
import onnx
from onnx import helper, numpy_helper

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
OPS = torch.ops.quantized_decomposed
SIGNED = (-128, 127, torch.int8)


def small_model():
    return nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(12 * 25, 7))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(error, integer_products, is_dynamic):
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    x, config = torch.randn(2, 8, 5, 5), x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    exported = torch.export.export(small_model().eval(), (x,)).module()
    observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    observed(x)
    model = convert_pt2e(observed)
    fast = aicomp.compile(model, fallback=False)
    assert error(fast(x), model(x)) < 1e-3
    assert integer_products(fast) == 2


@pytest.mark.parametrize("groups", [1, 2])
def test_signed_inputs_by_weights_with_zero_points(error, integer_products, groups):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Buffer(torch.randint(256, (6, 16 // groups, 3, 3), dtype=torch.uint8))
            self.scales, self.zeros = nn.Buffer(torch.rand(6)), nn.Buffer(torch.randint(256, (6,)))

        def forward(self, x):
            x = OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, 0.02, -9, *SIGNED), 0.02, -9, *SIGNED)
            weight = OPS.dequantize_per_channel(self.steps, self.scales, self.zeros, 0, 0, 255, torch.uint8)
            return F.conv2d(x, weight, None, 2, 1, 1, groups), F.linear(
                x.flatten(1)[:, : weight[0].numel()], weight.flatten(1)
            )

    model, x = Model().eval(), torch.randn(2, 16, 7, 7)
    fast = aicomp.compile(model, fallback=False)
    assert max(map(error, fast(x), model(x))) < 1e-5
    assert integer_products(fast) == 2


def test_each_operator_rounds_as_eager_does():
    def everything(x, scales, zeros):
        tensor, symmetric = (
            OPS.choose_qparams.tensor(x, -128, 127, 1e-4, torch.int8),
            OPS.choose_qparams_symmetric.tensor(x, 0, 255, 1e-4, torch.uint8),
        )
        token, grouped = (
            OPS.choose_qparams_per_token_asymmetric(x, torch.int8),
            (scales.view(4, 2), zeros.view(4, 2), -8, 7, torch.int8, 4),
        )
        return (
            OPS.dequantize_per_tensor.tensor(OPS.quantize_per_tensor.tensor(x, *tensor, *SIGNED), *tensor, *SIGNED),
            OPS.quantize_per_tensor(x, 0.5, 3, -(2**31), 2**31 - 1, torch.int32),
            OPS.quantize_per_tensor(x.bfloat16(), 0.5, 3, 0, 15, torch.uint8),
            OPS.quantize_per_channel(x, scales.double(), zeros, 1, *SIGNED),
            OPS.dequantize_per_token(OPS.quantize_per_token(x, *token, *SIGNED), *token, *SIGNED, torch.float32),
            OPS.dequantize_per_channel_group(OPS.quantize_per_channel_group(x, *grouped), *grouped, torch.float32),
            OPS.choose_qparams_per_token(x, torch.int8)[0].float(),
            symmetric,
            torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(x, 0.5, 3, 0, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1].int(), -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), 1, -8, 7),
            (x.round() + 3).clamp(-128, 127).to(torch.int8),
        )

    arguments = torch.arange(-16, 16).view(4, 8) * 0.25, 2.0 ** torch.randint(-3, 1, (8,)), torch.randint(-3, 4, (8,))
    torch.testing.assert_close(aicomp.compile(everything, fallback=False)(*arguments), everything(*arguments))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantisation_aware_training(error, integer_products, version):
    model, x = nn.Sequential(flow.QuantStub(), nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8)), torch.randn(5, 16)
    model.qconfig = flow.get_default_qat_qconfig("x86", version)
    flow.prepare_qat(model, inplace=True).apply(flow.disable_fake_quant)(x)
    fast = aicomp.compile(model.apply(flow.disable_observer).eval(), fallback=False)
    assert error(fast(x), model(x)) < 1e-5
    model.apply(flow.enable_fake_quant)
    assert error(fast(x), model(x)) < 1e-5
    assert integer_products(fast) >= 1
    model[0].activation_post_process.activation_post_process.max_val *= 3
    assert error(fast(x), model(x)) < 1e-5
    assert aicomp.explain(fast).compilations == 2


def test_onnx_pairs(tmp_path, error, integer_products):
    values = {"scale": torch.tensor(0.03), "zero": torch.tensor(-5, dtype=torch.int8), "scales": torch.rand(6)}
    values["steps"] = torch.randint(-128, 128, (20, 6), dtype=torch.int8)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["bytes"]),
        helper.make_node("DequantizeLinear", ["bytes", "scale", "zero"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["steps", "scales"], ["weight"]),
        helper.make_node("MatMul", ["rounded", "weight"], ["y"]),
    ]
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, n])] for name, n in (("x", 20), ("y", 6))]
    constants = [numpy_helper.from_array(value.numpy(), name) for name, value in values.items()]
    onnx.save(model := helper.make_model(helper.make_graph(nodes, "pairs", *ports, constants)), tmp_path / "pairs.onnx")
    fast, x = aicomp.compile(tmp_path / "pairs.onnx"), torch.randn(4, 20) * 2
    assert error(fast(x), torch.tensor(ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0])) < 1e-5
    assert integer_products(fast) == 1


def test_products_of_bytes_are_exact(integer_products):
    def products(a, b):
        return torch._int_mm(a, b), (a.int() - 7) @ b.to(torch.uint8).int(), (a.int() - 300) @ b.int()

    arguments = torch.full((17, 2000), -128, dtype=torch.int8), torch.randint(-128, 0, (2000, 8), dtype=torch.int8)
    fast = aicomp.compile(products, fallback=False)
    torch.testing.assert_close(fast(*arguments), products(*arguments))
    assert integer_products(fast) == 2


def test_a_model_s_own_int8_weights_keep_infinities():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.scales = (
                nn.Buffer(torch.randint(-128, 128, (9, 32), dtype=torch.int8)),
                nn.Buffer(torch.rand(9, 1)),
            )

        def forward(self, x):
            return F.linear(x, self.steps.float() * self.scales), F.linear(x, (self.steps.float() - 5) * self.scales)

    model, x = Model().eval(), torch.randn(3, 32)
    x[1, 4] = torch.inf
    torch.testing.assert_close(aicomp.compile(model, fallback=False)(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-3)
