"""Contractions of narrow elements, with the processor's dot products and without."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.target import parse_target
from compiler.random_graphs import TARGETS


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 2050)

    def forward(self, tokens):
        return F.linear(self.table(tokens), self.table.weight)


class Mixed(nn.Module):
    """Each result is one contraction, so it is rounded once."""

    def __init__(self):
        super().__init__()
        self.odd, self.even = nn.Linear(131, 67), nn.Linear(130, 40)
        self.stem, self.grouped = nn.Conv2d(3, 20, 3, 2, 1), nn.Conv2d(12, 18, 3, padding=1, groups=2)
        self.short = nn.Linear(2, 33)

    def forward(self, x, image):
        rows = self.odd(x), self.even(x[:, 1:]), self.even(x[0, :130]), self.short(x[:, :2]), x @ x.T
        return *rows, self.stem(image[:, :3]), self.grouped(image)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *[(torch.bfloat16, {"target": target}) for target in TARGETS],
        (torch.bfloat16, {"disable": ["dot-products"]}),
        (torch.float16, {}),
    ],
)
@pytest.mark.sampled(4)
def test_sums_are_in_float32(dtype, options):
    model, inputs = Mixed().to(dtype), (torch.randn(37, 131).to(dtype), torch.randn(2, 12, 9, 11).to(dtype))
    actual = aicomp.compile(model, fallback=False, **options)(*inputs)
    for result, exact in zip(actual, model.double()(*[x.double() for x in inputs]), strict=True):
        torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_an_odd_symbolic_depth_ends_in_zeros():
    fast = aicomp.compile(torch.matmul, fallback=False)
    for depth in (20, 33, 2, 7, 64):
        x, y = (torch.randint(-3, 4, shape).bfloat16() for shape in [(24, depth), (depth, 40)])
        x[3, -1], y[0, 5] = torch.inf, torch.nan
        torch.testing.assert_close(fast(x, y), (x.float() @ y.float()).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_small_products_keep_subnormal_numbers_as_eager_does():
    model, x = nn.Linear(16, 16, bias=False).bfloat16(), torch.full((16, 16), 2.0**-130).bfloat16()
    nn.init.constant_(model.weight, 2.0**100)
    assert aicomp.compile(model, fallback=False)(x).eq(2.0**-26).all()


def test_tied_weights_are_read_in_place():
    model, tokens = Tied().bfloat16(), torch.tensor([299])
    torch.testing.assert_close(aicomp.compile(model, fallback=False)(tokens), model(tokens))
    assert "@prepare" not in aicomp.lower(model, (tokens,), target="cpu:znver4")


@pytest.mark.parametrize(("processor", "is_used"), [("znver4", True), ("cascadelake", False), ("neoverse-n1", False)])
def test_bfloat16_instruction(processor, is_used):
    model, x = nn.Linear(64, 64).bfloat16(), torch.randn(16, 64).bfloat16()
    assert ("vdpbf16ps" in aicomp.lower(model, (x,), target=f"cpu:{processor}", stage="asm")) == is_used


def quantised_layers():
    return nn.Sequential(nn.Conv2d(10, 21, 3, padding=1), nn.Flatten(2), nn.Linear(63, 35)), torch.randn(2, 10, 7, 9)


# x86-64-v3 has only the 16-bit instruction.
@pytest.mark.parametrize("target", [*TARGETS, "cpu:x86-64-v3"])
@pytest.mark.sampled(4)
def test_integer_sums_are_exact(target):
    if not parse_target(target).runs_here:
        pytest.skip("needs AVX2")
    model, x = quantised_layers()
    options = {"fallback": False, "target": target, "activations": "int8", "calibration": [x]}
    plain = aicomp.compile(model, disable=["dot-products"], **options)(x)
    torch.testing.assert_close(aicomp.compile(model, **options)(x), plain)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("processor", "instruction"),
    [("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd"), ("haswell", "vpmaddwd"), ("neoverse-n1", "sdot")],
)
def test_integer_instruction(processor, instruction):
    model, x = quantised_layers()
    assert instruction in aicomp.lower(model, (x,), target=f"cpu:{processor}", stage="asm", activations="int8")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(2)
def test_groups_summed_first_match_weights_made_first(target):
    """One row takes the first way, and many rows the second."""
    model, x = nn.Linear(200, 77), torch.randn(9, 200)
    fast = aicomp.compile(lambda x: (model(x), model(x[4:5])), fallback=False, target=target, weights="int4")
    many, one = fast(x)
    torch.testing.assert_close(one, many[4:5])
    assert 0 < (many - model(x)).norm() < 0.15 * many.norm()
