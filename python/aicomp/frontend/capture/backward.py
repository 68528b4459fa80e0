"""Gradient operators that PyTorch has no decomposition for, in terms of operators that have kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _convolution(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> tuple[Tensor | None, ...]:
    rank, (is_transposed, _, groups, wanted) = x.dim() - 2, options[3:]
    strides, padding, dilations = ([*values] * (rank // len(values)) for values in options[:3])
    for_x = for_weight = None
    if wanted[0]:
        # The last inputs, which no window of a strided convolution reached.
        sizes = zip(x.shape[2:], gradient.shape[2:], weight.shape[2:], strides, padding, dilations, strict=True)
        rest = [0 if is_transposed else n + 2 * p - (m - 1) * s - (k - 1) * d - 1 for n, m, k, s, p, d in sizes]
        for_x = aten.convolution(gradient, weight, None, strides, padding, dilations, not is_transposed, rest, groups)
        for_x = for_x[(..., *map(slice, x.shape[2:]))] if is_transposed else for_x
    if wanted[1]:
        result, source = (x, gradient) if is_transposed else (gradient, x)
        for_weight = _filters(result, source, weight.shape, strides, padding, dilations, groups)
    return for_x, for_weight, gradient.sum([0, *range(2, x.dim())]) if wanted[2] else None


def _filters(
    result: Tensor,
    source: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """For each group, one product of the result with the source's windows, over the batch and all positions."""
    rank = len(strides)
    windows = F.pad(source, [pad for pad in reversed(padding) for _ in range(2)])
    for axis, (size, stride, dilation) in enumerate(zip(shape[2:], strides, dilations, strict=True), start=2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride).narrow(axis, 0, result.shape[axis])
        windows = windows[..., ::dilation]
    # [batch, channels, *positions, *taps] -> [batch, *positions, *taps, channels]
    windows = windows.movedim(1, -1).unflatten(-1, (groups, shape[1])).movedim(-2, 0)
    count = result.shape[0] * math.prod(result.shape[2:])
    products = result.transpose(0, 1).reshape(groups, shape[0] // groups, count) @ windows.reshape(groups, count, -1)
    return products.reshape(shape[0], *shape[2:], shape[1]).movedim(rank + 1, 1)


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
    aten.convolution_backward.default: _convolution,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention,
}
