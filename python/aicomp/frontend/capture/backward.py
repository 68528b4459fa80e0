"""Gradient operators that PyTorch has no decomposition for, in terms of operators that have kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend.capture import fakes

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
    if dropout:
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    gradient, query, key, value, result = (x.to(log_totals.dtype) for x in (gradient, query, key, value, result))
    heads = key.shape[1], query.shape[1] // key.shape[1]  # Several heads may share one key.
    if heads[1] != 1:
        key, value = (x[:, :, None].expand(-1, *heads, -1, -1).flatten(1, 2) for x in (key, value))
    scores = query @ key.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    shares = (scores - log_totals[..., None]).exp()
    for_scores = shares * (gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    shared = for_scores.mT @ query, shares.mT @ gradient
    return for_scores @ key, *[x.unflatten(1, heads).sum(2) if heads[1] != 1 else x for x in shared]


def _flash_attention(*arguments: Any, scale: float | None = None) -> Any:
    """This and the next two are a GPU's."""
    gradient, query, key, value, result, totals, *_, dropout, is_causal, _, _ = arguments
    if is_causal and query.shape[2] != key.shape[2]:  # Its mask would start from the last token.
        return NotImplemented
    return _attention(gradient, query, key, value, result, totals, dropout, is_causal, scale=scale)


def _efficient_attention(*arguments: Any, scale: float | None = None) -> Any:
    gradient, query, key, value, mask, result, totals, _, _, dropout, wanted, *is_causal = arguments
    if wanted[3]:
        return NotImplemented
    tensors = gradient, query, key, value, result, totals[..., : query.shape[2]]
    found = _attention(*tensors, dropout, any(is_causal), attn_mask=mask, scale=scale)
    return found if found is NotImplemented else (*found, None)


def _cudnn_attention(*arguments: Any, scale: float | None = None) -> Any:
    gradient, query, key, value, result, totals, _, _, mask, *_, dropout, is_causal = arguments
    tensors = gradient, query, key, value, result, totals.flatten(2)
    return _attention(*tensors, dropout, is_causal, attn_mask=mask, scale=scale)


def _trilinear(*arguments: Any) -> Any:
    """The gradients of `nn.Bilinear`, whose forward has a converter."""
    factors, new_axes, summed = list(arguments[:3]), arguments[3:6], arguments[6]
    if list(summed) == [2, 3]:
        return NotImplemented
    for number, axes in enumerate(new_axes):
        for axis in sorted(axes):
            factors[number] = factors[number].unsqueeze(axis)
    terms = factors[0] * factors[1] * factors[2]
    return terms.sum(summed) if summed else terms


def _nearest(gradient: Tensor, sizes: Sequence[int], shape: Sequence[int], *scales: float | None) -> Any:
    """Other ratios are rounded, and the rounding picks the pixel."""
    for ratio in (2, 4, 8):
        if fakes.same_sizes(sizes, [size * ratio for size in shape[2:]]) and set(scales) <= {None, ratio}:
            return aten.avg_pool2d.default(gradient, [ratio] * 2, divisor_override=1)
    return NotImplemented


def _shrink(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)


RULES: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_attention,
    aten._trilinear.default: _trilinear,
    aten.upsample_nearest2d_backward.default: _nearest,
    aten.hardshrink_backward.default: _shrink,
    aten.softshrink_backward.default: _shrink,
}
