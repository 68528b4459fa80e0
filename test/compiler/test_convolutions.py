"""Each algorithm for a convolution, asked for by a schedule."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(5, 19, 3, 2, 1), nn.Conv2d(19, 19, (2, 3), padding="same", dilation=2)
        self.deep = nn.Conv3d(1, 3, 2)

    def forward(self, x):
        skip = self.first(x).relu()
        y = self.second(skip) + skip
        return y, F.max_pool2d(y, 2), self.deep(x[:, None])


def schedule_for(algorithm, model, x, **options):
    text = aicomp.lower(model, (x,), stage="fused", schedule={}, **options)
    return dict.fromkeys(
        re.findall(rf'"(algorithm [^"]+)" = \[(?:"[^"]*", )*"{re.escape(algorithm)}"', text), algorithm
    )


@pytest.mark.parametrize("algorithm", ["indirect", "im2col"])
def test_matches_eager(algorithm):
    model, x = Block(), torch.randn(3, 5, 21, 13)
    schedule = schedule_for(algorithm, model, x)
    assert len(schedule) == 3
    fast = aicomp.compile(model, fallback=False, schedule=schedule)
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize(("window", "sizes"), [(3, (28, 28)), (7, (400,))], ids=str)
def test_by_default_a_small_result_is_as_accurate_as_a_large_one(window, sizes):
    """Each window holds one large input, which some results give a weak weight. All other terms round the same way."""
    layer = getattr(nn, f"Conv{len(sizes)}d")(64, 64, window, padding=window // 2, bias=False).requires_grad_(False)
    fast, x = aicomp.compile(layer, fallback=False), torch.empty(1, 64, *sizes)
    for weak, quiet in itertools.product((4e-3, 2e-3, 1e-3), (1e-4, 1e-5, 3e-6, 1e-6, 1e-7)):
        layer.weight.fill_(1)[5, 0, *[0] * len(sizes)] = weak
        x.fill_(quiet)[0, 0, *[slice(None, None, window)] * len(sizes)] = 1
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=0)


def test_winograd_has_to_be_allowed():
    layer, x = nn.Conv1d(64, 64, 7), torch.randn(1, 64, 400)

    def is_used(**options):
        return "NOT_FINITE" in aicomp.lower(layer, (x,), stage="fused", **options)

    assert is_used(winograd=True)
    assert not is_used()
    assert not is_used(winograd=True, disable=["winograd"])
    assert not is_used(weights="int8", winograd=False)
    assert not is_used(schedule=schedule_for("F(4,4)", layer, x, winograd=True))


def test_many_channels_are_transposed_for_the_vectors_to_run_along_the_filters():
    layer, x = nn.Conv2d(256, 256, 3), torch.randn(1, 256, 34, 34)
    text = aicomp.lower(layer, (x,), "cpu:skylake-avx512", "fused")
    (product,) = re.findall(r"aicomp\.lanes = (\d).*aicomp\.tile = array<i64: (?:\d+, ){6}\d+>", text)
    assert product == "1"
    assert re.search(r"tensor<1x256x34x34xf32>\) attrs = .*aicomp\.lanes = 1 ", text)
    torch.testing.assert_close(aicomp.compile(layer, fallback=False)(x), layer(x), rtol=1e-5, atol=2e-5)


def test_im2col_never_holds_the_whole_matrix():
    model, x = nn.Conv2d(8, 4, 5), torch.randn(1, 8, 204, 204)
    fast = aicomp.compile(model, fallback=False, schedule=schedule_for("im2col", model, x))
    torch.testing.assert_close(fast(x), model(x))
    assert 0 < aicomp.explain(fast).workspace_bytes < 8 * 25 * 200 * 200 * 4 / 10


@pytest.mark.parametrize(
    ("layer", "sizes", "algorithm"),
    [
        (nn.Conv1d(8, 12, 5, padding=2), (37,), "F(4,5)"),
        (nn.Conv1d(8, 12, 11, padding=15, dilation=3), (50,), "F(4,4)"),
        (nn.Conv1d(8, 12, 10, stride=3, padding=1), (61,), "F(2,6)"),
        (nn.Conv1d(32, 32, 7, groups=2), (30,), "F(2,7)"),
        (nn.Conv2d(8, 12, 3, stride=2, padding=1), (13, 18), "F(2,3)"),
        (nn.Conv2d(8, 12, 3, stride=2, padding=1), (13, 18), "F(4,3) along [0]"),
        (nn.Conv2d(8, 12, (5, 3), padding=(2, 0), dilation=(1, 2)), (9, 15), "F(2,5) F(2,3)"),
        (nn.Conv2d(8, 12, (1, 7), stride=(2, 1), padding=(0, 3)), (5, 17), "F(4,4) along [1]"),
        (nn.Conv3d(8, 12, 3, stride=(2, 1, 1), padding=2, dilation=(2, 1, 1)), (5, 6, 7), "F(4,3) along [1, 2]"),
    ],
    ids=str,
)
@pytest.mark.sampled(6)
def test_winograd_with_any_window(layer, sizes, algorithm):
    x = torch.randn(2, layer.in_channels, *sizes)
    schedule = schedule_for(algorithm, layer, x, winograd=True)
    assert len(schedule) == 1
    fast = aicomp.compile(layer, fallback=False, schedule=schedule, winograd=True)
    torch.testing.assert_close(fast(x), layer(x), rtol=1e-5, atol=1e-5)
