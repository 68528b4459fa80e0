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
