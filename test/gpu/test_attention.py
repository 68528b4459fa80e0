import pytest
import torch
import torch.nn.functional as F

import aicomp


def heads(batch, count, tokens, features, dtype=torch.bfloat16):
    return torch.randn(batch, tokens, count, features).to(dtype).transpose(1, 2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "features"), [(16, 16, 64), (70, 197, 32), (150, 150, 72), (1, 37, 20)])
def test_is_one_kernel(matches, is_causal, queries, keys, features):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)

    inputs = heads(2, 4, queries, features), heads(2, 2, keys, features), heads(2, 2, keys, features)
    schedules = matches(attend, inputs)
    if features % 8 == 0 or not torch.cuda.is_available():  # Or else PyTorch pads the heads, or decomposes attention.
        assert [schedule.split()[0] for schedule in schedules] == ["attention"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_masks_with_a_row_that_sees_nothing(matches, dtype):
    mask = torch.rand(2, 1, 33, 140) > 0.4
    mask[:, :, 5], mask[:, :, 6, :100] = False, False
    if dtype == torch.float16 and torch.cuda.is_available():  # For cuDNN, PyTorch turns False into a finite number.
        mask = mask.to(dtype).log()
    inputs = heads(2, 2, 33, 16, dtype), heads(2, 2, 140, 16, dtype), heads(2, 2, 140, 48, dtype), mask
    matches(lambda *inputs: F.scaled_dot_product_attention(*inputs), inputs, chip="sm_80")


def test_widest_heads_fit_a_small_shared_memory(matches):
    inputs = tuple(heads(1, 1, 70, 256) for _ in range(3))
    matches(lambda *inputs: F.scaled_dot_product_attention(*inputs), inputs, chip="sm_86")


def test_takes_in_a_rotation_of_few_queries(matches):
    def attend(query, key, value, sine):
        query, key = (x + torch.cat([-x[..., 16:], x[..., :16]], -1) * sine for x in (query, key))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    assert len(matches(attend, (*[heads(1, 3, 16, 32) for _ in range(3)], heads(1, 1, 16, 32)), rounding=2**-7)) == 1


def test_sizes_that_change(matches):
    calls = [tuple(heads(1, 2, tokens, 32) for _ in range(3)) for tokens in (20, 90, 7, 200)]
    matches(lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=True), *calls)


def test_flash_attentions_unused_random_state_is_no_obstacle():
    def attend(*inputs):
        return torch.ops.aten._scaled_dot_product_flash_attention(*inputs)[0]

    assert "graph.attention" in aicomp.lower(attend, [heads(1, 2, 16, 32) for _ in range(3)], "cuda", "graph")
