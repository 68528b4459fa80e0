"""Products, convolution, pooling, resizing, attention and whole layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aicomp

quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
ranks = st.integers(1, 3)


def each_axis(data, rank, least, most):
    return data.draw(st.tuples(*[st.integers(least, most)] * rank))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_products(matches, dtype):
    def products(a, b, v):
        return a @ b, a[0] @ v, v @ b, v @ v, torch.addmm(b[0, 0], a[0], b[1], beta=2, alpha=3), v.outer(v)

    matches(products, tuple(torch.randint(-9, 9, shape).to(dtype) for shape in [(2, 5, 3), (2, 3, 4), (3,)]))


def test_a_factor_of_zero_drops_nan(matches):
    matches(lambda x: torch.addmm(x * torch.nan, x, x, beta=0), (torch.randn(4, 4),))


@quick
@given(ranks, st.booleans(), st.sampled_from([(1, 3, 5), (2, 4, 6), (4, 4, 4), (3, 3, 6)]), st.data())
def test_any_convolution(matches, rank, is_transposed, channels, data):
    groups, inputs, outputs = channels
    window, stride, dilation = (each_axis(data, rank, 1, most) for most in (4, 3, 2))
    options = {"stride": stride, "padding": each_axis(data, rank, 0, 2), "dilation": dilation, "groups": groups}
    if is_transposed:
        options["output_padding"] = tuple(data.draw(st.integers(0, step - 1)) for step in stride)
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(inputs, outputs, window, **options)
    matches(layer, (torch.randn(2, inputs, *each_axis(data, rank, 7, 10)),))


@pytest.mark.slow
def test_convolutions_of_images_of_any_size(matches):
    model = nn.Sequential(
        nn.Conv2d(2, 3, (5, 3), padding="same", dilation=(1, 4)),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(3, 4, (4, 3), 2, 1),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 4)),
    )
    fast = matches(model, *[(torch.randn(1, 2, *size),) for size in [(7, 10), (12, 9), (17, 22)]])
    assert aicomp.explain(fast).compilations == 2


@pytest.mark.slow
@quick
@given(ranks, st.booleans(), st.booleans(), st.data())
def test_any_pooling(matches, rank, rounds_up, counts_padding, data):
    window, stride, dilation = each_axis(data, rank, 2, 3), each_axis(data, rank, 1, 3), each_axis(data, rank, 1, 2)
    padding, sizes = each_axis(data, rank, 0, 1), each_axis(data, rank, 1, 7)
    names = "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool"
    largest, average, adaptive_average, adaptive_largest = (getattr(F, f"{name}{rank}d") for name in names)

    def pools(x):
        fixed = largest(x, window, stride, padding, dilation, ceil_mode=rounds_up, return_indices=True)
        mean = average(x, window, stride, padding, rounds_up, counts_padding)
        return fixed, mean, adaptive_average(x, sizes), adaptive_largest(x, sizes, return_indices=True)

    x = -torch.randint(1, 6, (2, 3, *each_axis(data, rank, 5, 8))).float()
    x[0, 0, 2], x[1, 1] = torch.nan, -torch.inf
    matches(pools, (x,))


def test_explicit_padding_is_data_to_a_pool(matches):
    def pools(x):
        padded = F.pad(x, (1, 1, 1, 1))
        return F.max_pool2d(padded, 3, 2), F.avg_pool2d(padded, 3, 2, count_include_pad=False)

    matches(pools, (-1 - torch.rand(1, 2, 7, 7),))


@pytest.mark.parametrize("shape", [(1, 2, 4), (1, 2, 4, 5), (1, 2, 4, 90), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.sampled(9)
def test_nearest_picks_the_same_pixels(matches, shape, mode):
    def resized(x):
        by_scale = [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (0.6, 1.2, 1.7, 2, 2.2, 3)]
        return by_scale, F.interpolate(x, size=7, mode=mode)

    matches(resized, (torch.randn(shape),), exact=True)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
@pytest.mark.sampled(4)
def test_interpolation(matches, mode, rank):
    def resized(x):
        options = [{"scale_factor": 1.7}, {"scale_factor": 1.1}, {"size": 3}, {"size": 9, "align_corners": True}]
        return [F.interpolate(x, mode=mode, **option) for option in options]

    matches(resized, (torch.randn(2, 3, *[4, 6, 5][:rank]),))


def test_attention_with_each_kind_of_mask(matches):
    def attend(q, k, v, shown):
        attention = F.scaled_dot_product_attention
        masked = (
            attention(q, k, v, shown),
            attention(q, k, v, shown * 2.0, scale=0.3),
            attention(q, k, v, is_causal=True),
        )
        return masked, attention(q, k[:, :2], v[:, :2], enable_gqa=True), attention(q[0], k[0], v[0], shown[0])

    shown = torch.rand(2, 1, 5, 7) > 0.4
    shown[0, 0, 1] = False
    matches(attend, (torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 8), shown))


def test_chains_that_only_look_like_attention(matches):
    def chains(q, k, v):
        return (q @ k.mT * 0.9).softmax(-2) @ v, (q @ k.permute(0, 3, 1, 2) / 2).softmax(-1) @ v

    matches(chains, tuple(torch.randn(3, 1, 4, 4, 4)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_layers(matches, norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, norm_first=norm_first).eval()
    padding, future = torch.arange(6) >= torch.tensor([[6], [4]]), torch.ones(6, 6).triu(1).bool()

    def layers(x, padding, future):
        attention = layer.self_attn(x, x, x, padding), layer.self_attn(x, x, x, attn_mask=future, need_weights=False)
        return layer(x), layer(x, future, padding), attention

    matches(layers, (torch.randn(2, 6, 16), padding, future))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_equal_size(matches, mode):
    layer, bags = nn.EmbeddingBag(50, 20, mode=mode), torch.randint(0, 50, (7, 5))
    fast = matches(layer, (bags, None, torch.randn(7, 5) if mode == "sum" else None), (bags.int(),))
    with pytest.raises(RuntimeError):
        fast(bags.int().fill_(50))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.slow
def test_grid_sample(matches, mode, padding):
    def warp(image, grid):
        return [F.grid_sample(image, grid, mode, padding, align_corners=aligns) for aligns in (False, True)]

    image, grid = torch.randn(2, 19, 5, 7), torch.randn(2, 4, 6, 2) * 1.5
    matches(warp, (image, grid), (image[:, :3, :1, :4], grid[:, :2]))


def test_grid_sample_reads_no_pixel_for_places_outside(matches):
    image, grid = torch.randn(1, 2, 3, 3), torch.tensor([[[[5.0, 5.0], [torch.inf, 0.0], [torch.nan, 0.0]]]])
    image[..., 0, 0] = torch.inf
    matches(lambda image, grid: F.grid_sample(image, grid, align_corners=False), (image, grid))


def test_margin_losses_skip_margins_that_are_nan(matches):
    def losses(x, labels):
        return F.multi_margin_loss(x, labels[:, 0]), F.multilabel_margin_loss(x, labels)

    matches(losses, (torch.tensor([[torch.nan, 1, 0.5], [0.2, 0.1, 0.4]]), torch.tensor([[1, -1, 0], [2, 0, -1]])))
