import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import aicomp
from aicomp.passes.cpu import skip_zeros
from aicomp.passes.cpu.costs.sparse_tiles import Tile


def mask(outputs, inputs, block, kept=0.1):
    blocks = torch.rand(outputs // block[0] + 1, inputs // block[1] + 1) < kept
    return blocks.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:outputs, :inputs]


def pruned(outputs=512, inputs=512, block=(16, 16)):
    layer = nn.Linear(inputs, outputs).eval()
    layer.weight *= mask(outputs, inputs, block)
    return layer


def is_sparse(fast):
    return any("own" in kernel.boundary for kernel in aicomp.explain(fast).kernels)


def same(fast, model, x):
    torch.testing.assert_close(fast(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "tile",
    [
        Tile("outputs", 1, 1, 1, 1, 4),
        Tile("outputs", 4, 3, 8, 2, 2),
        Tile("inputs", 4, 2, 2, 8),
        Tile("rows", 4, 8, 2, 4, 2),
        Tile("rows", 4, 4, 8, 1),
    ],
    ids=str,
)
def test_each_kind_of_tile_on_ragged_sizes_infinities_and_changed_weights(monkeypatch, tmp_path, tile):
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(skip_zeros, "ranked_tiles", lambda *_: [(0, tile)])
    layer, x = pruned(134, 131, (4, 4)), torch.randn(21, 131)
    torch._dynamo.mark_dynamic(x, 0)
    fast = aicomp.compile(layer, fallback=False)
    same(fast, layer, x)
    x[2, 7], x[9, 130], x[20, 0], x[20, 1] = torch.inf, torch.nan, -torch.inf, torch.inf
    same(fast, layer, x)
    same(fast, layer, x[:2])
    layer.weight[:60].normal_()
    layer.weight[100, 3] = torch.nan
    same(fast, layer, x)
    layer.weight.zero_()
    same(fast, layer, x)
    assert is_sparse(fast)
    assert aicomp.explain(fast).compilations == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("rows", "block"), [(1, (1, 16)), (100, (1, 1))])
def test_pruned_layers_are_found_even_if_a_dense_one_is_in_the_cache(rows, block):
    x = torch.randn(rows, 1024)
    for layer, expected in ((nn.Linear(1024, 1024).eval(), False), (pruned(1024, 1024, block), True)):
        same(fast := aicomp.compile(layer, fallback=False), layer, x)
        assert is_sparse(fast) == expected


def test_too_few_zeros_and_disabling_keep_the_dense_kernel():
    half, x = nn.Linear(512, 512).eval(), torch.randn(64, 512)
    half.weight *= mask(512, 512, (1, 1), 0.5)
    assert "sparse_matmul" not in aicomp.lower(half, (x,), stage="fused")
    assert "sparse_matmul" not in aicomp.lower(pruned(), (x,), stage="fused", disable=["skip-zeros"])


def test_transposed_16_bit_weights_and_pointwise_convolutions():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.matrix = (
                nn.Conv1d(512, 512, 1),
                nn.Parameter(pruned(block=(16, 1)).weight.T.contiguous().half()),
            )
            self.conv.weight *= mask(512, 512, (8, 8))[..., None]

        def forward(self, x):
            return self.conv(x), x.mT @ self.matrix.float()

    model = Model().eval()
    same(aicomp.compile(model, fallback=False), model, x := torch.randn(2, 512, 30))
    assert aicomp.lower(model, (x,), stage="fused").count("sparse_matmul") == 2


def test_masks_of_torch_prune():
    layer, x = nn.Linear(512, 512).eval(), torch.randn(32, 512)
    prune.custom_from_mask(layer, "weight", mask(512, 512, (16, 16)))
    fast = aicomp.compile(layer, fallback=False)
    for change in (
        lambda: None,
        lambda: layer.weight_orig.mul_(2),
        lambda: layer.weight_mask[:40].fill_(1),
        lambda: layer.weight.zero_(),
    ):
        change()
        actual, stored = fast(x), layer.weight
        torch.testing.assert_close((actual, stored), (layer(x), layer.weight), rtol=1e-4, atol=1e-4)
        fast(x)
    assert len(aicomp.explain(fast).kernels) == 1
    assert is_sparse(fast)
