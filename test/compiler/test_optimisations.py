"""Any optimisation can be left out, and the ones that promise memory or kernels deliver them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.errors import CompileError
from aicomp.optimisations import OPTIMISATIONS


class Mixed(nn.Module):
    """A convolution with a shortcut, and attention over its pixels."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        tokens = (self.norm(self.convolution(x)).relu() + x * 1).flatten(2).mT
        return ((self.query(tokens) @ self.key(tokens).mT).softmax(-1) @ tokens).mT


@pytest.mark.parametrize("name", OPTIMISATIONS)
@pytest.mark.sampled(12)
def test_results_are_right_without(name):
    model, x = Mixed().eval(), torch.randn(1, 8, 4, 4)
    actual = aicomp.compile(model, fallback=False, disable=[name])(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-4, atol=1e-5)


def test_an_unknown_name_is_refused():
    with pytest.raises(CompileError, match=r"cannot disable 'fusion': the names are .*fuse-elementwise"):
        aicomp.compile(torch.relu, disable=["fusion"])


def by_hand(query, key, value):
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value


def built_in(query, key, value):
    return F.scaled_dot_product_attention(query, key, value)


@pytest.mark.parametrize("attend", [by_hand, built_in])
def test_the_workspace_of_attention_grows_no_faster_than_the_sequence(attend):
    def workspace(tokens):
        fast = aicomp.compile(attend, fallback=False, target="cpu:host-avx2")
        inputs = [torch.randn(1, 2, tokens, 32) for _ in range(3)]
        torch.testing.assert_close(fast(*inputs), built_in(*inputs), rtol=1e-4, atol=1e-5)
        return aicomp.explain(fast).workspace_bytes

    short, long = workspace(512), workspace(5120)
    assert long <= 10 * short
    assert long < 5120 * 5120  # An eighth of the scores.


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:znver4", "cpu:neoverse-v1"])
@pytest.mark.parametrize("attend", [built_in, causal])
def test_nothing_holds_a_long_sequence_squared(attend, target):
    inputs = [torch.empty(1, 4, 32768, 128)] * 3
    text = aicomp.lower(attend, inputs, target=target)
    assert "memref<1x4x32768x32768" not in text
    assert "memref<32768x32768" not in text


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(333, 333), (70, 301), (301, 70)])
def test_causal_attention_stops_at_the_diagonal(queries, keys, dtype):
    inputs = [torch.randn(1, heads, tokens, 24, dtype=dtype) for heads, tokens in ((4, queries), (2, keys), (2, keys))]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    actual = aicomp.compile(causal, fallback=False)(*inputs)
    torch.testing.assert_close(actual, causal(*inputs), rtol=tolerance, atol=tolerance)


def test_causal_attention_does_not_read_far_later_tokens():
    query, key, value = (torch.randn(1, 2, 1024, 16) for _ in range(3))
    expected = causal(query, key, value)[:, :, :256]
    key[:, :, -1] = value[:, :, -1] = torch.nan
    actual = aicomp.compile(causal, fallback=False)(query, key, value)
    torch.testing.assert_close(actual[:, :, :256], expected)
    assert actual[:, :, -1].isnan().all()


@pytest.mark.slow
def test_causal_attention_between_projections_at_any_length():
    projection, output = nn.Linear(64, 192), nn.Linear(64, 64)

    def block(x):
        heads = projection(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return output(causal(*heads).transpose(1, 2).flatten(2))

    fast = aicomp.compile(block, fallback=False)
    for batch, tokens in ((1, 100), (1, 128), (1, 2), (1, 7), (1, 33), (1, 257), (1, 700), (3, 90), (2, 301)):
        x = torch.randn(batch, tokens, 64)
        torch.testing.assert_close(fast(x), block(x))
