"""The tiles of each family of processors, with their tails, against eager."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn

import aicomp
from aicomp.passes.cpu import choose_lanes
from compiler.random_graphs import TARGETS

pytestmark = pytest.mark.parametrize("target", TARGETS)

# Each example is a compilation, so there are few, and a failing one is not shrunk.
seeded = settings(
    max_examples=4, deadline=None, derandomize=True, database=None, phases=[Phase.explicit, Phase.generate]
)
sizes = st.integers(1, 100)


def assert_matches(actual, expected):
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=3e-5 * scale, equal_nan=True)


def check(model, target, *calls, **options):
    fast = aicomp.compile(model, fallback=False, target=target, **options)
    for arguments in calls:
        actual, expected = fast(*arguments), model(*arguments)
        for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
            assert_matches(*pair)
    return fast


@pytest.mark.sampled(2)
@seeded
@given(rows=sizes, columns=sizes, depth=sizes, batch=st.integers(1, 3), transposed=st.booleans())
@example(rows=67, columns=131, depth=259, batch=1, transposed=False)
def test_matmul(target, rows, columns, depth, batch, transposed):
    right = torch.randn(columns, depth).T if transposed else torch.randn(depth, columns)
    check(
        lambda x, y, bias: (x @ y + bias).relu(), target, (torch.randn(batch, rows, depth), right, torch.randn(columns))
    )


def test_one_program_takes_every_remainder_of_its_tiles(target):
    calls = [(torch.randn(rows, 19), torch.randn(19, 72 - rows)) for rows in range(2, 71)]
    torch._dynamo.mark_dynamic(calls[40][0], 0)
    torch._dynamo.mark_dynamic(calls[40][1], 1)
    fast = check(lambda x, y: (x @ y).softmax(1), target, calls[40], *calls)
    assert aicomp.explain(fast).compilations == 1


@pytest.mark.sampled(2)
@seeded
@given(
    channels=st.integers(1, 20),
    filters=st.integers(1, 40),
    image=st.tuples(st.integers(5, 23), st.integers(5, 23)),
    window=st.sampled_from([1, 2, 3]),
    stride=st.integers(1, 2),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 1, 3]),
)
@example(channels=1, filters=1, image=(13, 19), window=3, stride=2, padding=1, dilation=1, groups=35)
def test_convolution(target, channels, filters, image, window, stride, padding, dilation, groups):
    model = nn.Conv2d(channels * groups, filters * groups, window, stride, padding, dilation, groups)
    check(model, target, (torch.randn(2, channels * groups, *image),))


@pytest.mark.sampled(3)
def test_winograd_keeps_infinities_and_nans_where_eager_has_them(target):
    model, x = nn.Sequential(nn.Conv2d(67, 70, 3, padding=1), nn.ReLU()), torch.randn(1, 67, 27, 30)
    assert "NOT_FINITE" in aicomp.lower(model, (x,), target, "fused", winograd=True), "these sizes gain too little"
    spoilt = [x.clone() for _ in range(3)]
    spoilt[0][0, 5, 9, 13], spoilt[1][0, 66, 26, 29], spoilt[2][0, 0, 0, 0] = math.inf, math.nan, -math.inf
    check(model, target, (x,), *[(image,) for image in spoilt], (x,), winograd=True)


@pytest.mark.parametrize(
    ("layer", "sizes"), [(nn.Conv1d(64, 64, 7), (400,)), (nn.Conv2d(64, 64, 3), (40, 40))], ids=["1d", "2d"]
)
@pytest.mark.sampled(10)
def test_winograd_keeps_a_huge_value_from_its_neighbours(target, layer, sizes):
    x, half = torch.randn(1, 64, *sizes), sizes[-1] // 2
    assert "NOT_FINITE" in aicomp.lower(layer, (x,), target, "fused", winograd=True), "these sizes gain too little"
    fast = aicomp.compile(layer, fallback=False, target=target, winograd=True)
    clear = half + 1 - layer.kernel_size[-1]
    for mask in (-9999, 1e9, 1e30):
        x[..., half:] = mask
        torch.testing.assert_close(fast(x)[..., :clear], layer(x)[..., :clear], rtol=1e-5, atol=1e-5)


@seeded
@given(shape=st.tuples(sizes, st.integers(1, 9), sizes), axes=st.sets(st.integers(0, 2), min_size=1).map(sorted))
@example(shape=(3, 5, 259), axes=[2])
def test_reductions(target, shape, axes):
    """The lanes past a tail's end must not count: zeros would spoil these maxima and minima."""
    check(lambda x: (x.sum(axes), x.amin(axes), (-x).amax(axes)), target, (torch.rand(shape) + 1,))


def test_tails_of_narrow_and_wide_types(target):
    def double(*tensors):
        return [x + x for x in tensors]

    tensors = [torch.randint(-100, 100, (3, 37)).to(d) for d in (torch.int8, torch.bfloat16, torch.half, torch.double)]
    actual = aicomp.compile(double, fallback=False, target=target)(*tensors)
    torch.testing.assert_close(actual, double(*tensors), rtol=0, atol=0)


@pytest.mark.sampled(2)
def test_attention_with_tails(target):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    check(attend, target, [torch.randn(1, 3, 45, 20) for _ in range(3)])


@pytest.mark.sampled(3)
def test_residuals_that_are_updated_in_place(target):
    """An element that a tail computed twice would get its residual twice."""

    def blocks(x, weights):
        for weight in weights:
            x = x + (x @ weight).tanh() @ weight
        return x

    arguments = torch.randn(67, 75), [torch.randn(75, 75) / 9 for _ in range(4)]
    options = {"target": target, "disable": ["fuse-reductions"]}
    assert re.search(r"call @\w+\(.*(%alloc\w*), (.*, )?\1\)", aicomp.lower(blocks, arguments, **options))
    assert_matches(aicomp.compile(blocks, fallback=False, **options)(*arguments), blocks(*arguments))


@pytest.mark.sampled(2)
def test_lanes_that_lie_close_together(target):
    def patterns(x, image):
        doubled = x.repeat_interleave(2, 1)
        padded = F.pad(x[:, ::3], (5, 2)), F.pad(doubled, (3, 4))
        return (
            x[:, 1::2] * 2,
            x[:, ::4].sum(0),
            x.flip(1) + 1,
            doubled + 1,
            *padded,
            image.permute(0, 3, 1, 2).exp() + 1,
        )

    check(patterns, target, *[(torch.randn(3, width), torch.randn(1, 5, width, 3)) for width in (77, 50, 131, 7)])


@pytest.mark.parametrize("group", [2, 4, 6, 16])
@pytest.mark.sampled(10)
def test_groups_of_few_channels(target, group):
    model = nn.Sequential(
        nn.Conv2d(48, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48 // group), nn.Conv2d(48, 32, 1)
    )
    check(model, target, (torch.randn(1, 48, 9, 13),))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_large_model_never_holds_a_matrix_twice(target, rows, monkeypatch):
    """This one is stored as GPT-2 stores them, so few rows cross its lines, and many pack it a panel at a time."""
    monkeypatch.setattr(choose_lanes, "PACKING_LIMIT", 0)
    model, x = nn.Linear(700, 650), torch.randn(rows, 700)
    model.weight.data = model.weight.T.contiguous().T
    check(model, target, (x,))
    assert "@prepare" not in aicomp.lower(model, (x,), target=target)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_padding_that_fills_half_of_a_vector(target, dtype):
    pad = lambda *images: tuple(F.pad(x, (0, more, 1, 1)) * 2 for x in images for more in (1, x.shape[2]))
    images = [torch.arange(1, 1 + 27 * width).view(3, 9, width).to(dtype) for width in (4, 8)]
    torch.testing.assert_close(aicomp.compile(pad, fallback=False, target=target)(*images), pad(*images))


@pytest.mark.parametrize("widths", [(16, 32, 16, 48), (1, 2, 37, 3, 16, 5, 1, 40, 9), (21, 22)])
@pytest.mark.sampled(12)
def test_concatenation_of_parts_that_start_anywhere_in_a_vector(target, widths):
    def joined(*parts):
        whole = torch.cat(parts, 1)
        return whole.relu(), whole.flip(1) * 2, F.pad(whole, (3, 2)), whole[:, 1::3] + 1, whole.amax(1)

    check(joined, target, *[[torch.randn(5, width + more) for width in widths] for more in (0, 3, 8)])


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.sampled(4)
def test_short_rows_are_interleaved(target, count):
    def interleaved(x):
        return x.movedim(0, -1).contiguous(), (x.movedim(0, -1) * 9).char().contiguous(), x.repeat_interleave(count, -1)

    check(interleaved, target, *[(torch.randn(count, 3, length),) for length in (75, 32, 21)])
