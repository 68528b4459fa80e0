"""Gradient operators that PyTorch has no decomposition for, in terms of operators that have kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """The shares are computed again, from the logarithms of their totals."""
    if dropout or key.shape[1] != query.shape[1]:
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    gradient, query, key, value, result = (x.to(log_totals.dtype) for x in (gradient, query, key, value, result))
    scores = query @ key.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    shares = (scores - log_totals[..., None]).exp()
    for_scores = shares * (gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    return for_scores @ key, for_scores.mT @ query, shares.mT @ gradient


RULES: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention,
}
