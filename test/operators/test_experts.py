"""What routes tokens to a mixture of experts, and multiplies them there."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations import moe  # noqa: F401 (it defines the operator)

import aicomp

grouped = torch.ops.transformers.grouped_mm_fallback
ENDS = [[0, 0, 0, 0, 131], [1, 3, 6, 10, 131], [17, 17, 18, 18, 125], [0, 0, 0, 0, 0], [131] * 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (7, 3), (64, 96), (101, 77), (40, 600)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.sampled(7)
def test_rows_in_groups(matches, dtype, depth, width, transposed):
    x, weights = torch.randn(131, depth, dtype=dtype), torch.randn(5, depth, width, dtype=dtype) / depth**0.5
    weights = weights.mT.contiguous().mT if transposed else weights
    matches(lambda *operands: grouped(*operands), *[(x, weights, torch.tensor(ends)) for ends in ENDS])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:x86-64-v4"])
def test_any_number_of_rows_on_any_processor(target):
    weights = torch.randn(3, 70, 50)

    def function(x, ends):
        return grouped(grouped(x, weights, ends).relu(), weights.mT, ends)

    assert "llvm.func" in aicomp.lower(function, (torch.randn(4, 70), torch.tensor([1, 2, 4])), target, "llvm")
    if aicomp.target.parse_target(target).runs_here:
        fast = aicomp.compile(function, fallback=False, target=target)
        for rows in (4, 9, 2, 250):
            inputs = torch.randn(rows, 70) / 50, torch.tensor([rows // 3, rows - 1, rows], dtype=torch.int32)
            torch.testing.assert_close(fast(*inputs), function(*inputs))


def test_pytorchs_own_operator(matches):
    x, weights = torch.randn(131, 32, dtype=torch.bfloat16), torch.randn(5, 48, 32, dtype=torch.bfloat16) / 6
    matches(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends), (x, weights, torch.tensor(ENDS[1], dtype=torch.int32)))


@pytest.mark.parametrize("ends", [[5, 2, 8], [-3, 4, 8], [2, 4, 1 << 40]])
def test_ends_out_of_order_give_what_eager_does(ends):
    inputs = torch.randn(8, 16), torch.randn(3, 16, 16), torch.tensor(ends)
    with pytest.warns(aicomp.FallbackWarning, match="index out of range"):
        result = aicomp.compile(lambda *operands: grouped(*operands))(*inputs)
    torch.testing.assert_close(result, grouped(*inputs))


@pytest.mark.parametrize(("bins", "least", "greatest"), [(8, 0, 7), (60, 0, 59), (384, 0, 383), (10, -0.3, 2.7)])
def test_histogram(matches, bins, least, greatest):
    edges = torch.linspace(least, greatest, bins + 1)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    x = torch.cat([torch.arange(-2.0, 400), edges, edges.nextafter(odd[1]), edges.nextafter(odd[2]), odd])
    matches(lambda x: torch.histc(x, bins, least, greatest), (x,), exact=True)


def test_one_hot(matches):
    fast = matches(lambda x: F.one_hot(x, 5) * 2, (torch.randint(5, (3, 4)),), (torch.randint(5, (2, 7)),))
    for bad in (-1, 5):
        with pytest.raises(RuntimeError, match="Class values"):
            fast(torch.full((3, 4), bad))
    with pytest.raises(RuntimeError, match="LongTensor"):
        aicomp.compile(lambda x: F.one_hot(x, 5))(torch.ones(3, dtype=torch.int32))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.slow
def test_mixture_of_experts_is_one_program(matches, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 48, "head_dim": 16, "vocab_size": 99}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 6}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts, num_experts_per_tok=2, use_cache=False)
    model = transformers.AutoModel.from_config(config).eval()
    fast = matches(model, (torch.randint(99, (2, 9)),))
    assert len(aicomp.explain(fast).parts) == 1
