"""The fused forms of `scaled_dot_product_attention`."""

import math
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, full, indices, number, where
from aicomp.dtypes import DType
from aicomp.importer.ops.reductions import log_sum_exp
from aicomp.importer.registry import Call, Results, converts, require


def attend(
    call: Call, operands: tuple[Array, ...], mask: Array | None, dropout: float, causal: bool, scale: Any
) -> Any:
    """The result, and a function for the logarithm of each row's total."""
    query, key, value = operands
    require(dropout == 0, "it draws random numbers")
    require(query.rank == 4 and key.size, "its operands are not [batch, heads, tokens, features], or are empty")
    batch, heads, tokens, features = query.shape
    key = key.fit((batch, *key.shape[1:3], features))
    value = value.fit((*key.shape[:3], value.shape[3]))
    scores, dtype = (batch, heads, tokens, key.shape[2]), query.dtype.widened
    if mask is None:
        bias = number(0, dtype)
    else:
        bias = where(mask, number(0, dtype), -math.inf) if mask.dtype == DType.bool else mask.to(dtype)
        bias = bias.fit(
            [1 if own == 1 else size for own, size in zip(bias.shape, scores[4 - bias.rank :], strict=True)]
        )
    if isinstance(scale, Array):
        query, scale = (query * scale.to(dtype)).to(query.dtype), 1.0
    factor = float(1 / math.sqrt(call.sizes.fix(features)) if scale is None else scale)

    def totals() -> Array:
        shared = key.along(1, heads, lambda head: head // (heads // key.shape[1]))
        logits = query @ shared.swap(2, 3) * factor + bias
        if causal:
            logits = where(indices(scores[2:], lambda row, column: row - column) >= 0, logits, -math.inf)
        total = log_sum_exp(logits, [3]).reshape(scores[:3])
        return where(total.equals(-math.inf), 0, total)

    return Array(graph.attention(query.value, key.value, value.value, bias.value, factor, causal)), totals


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_on_cpu(call: Call, *arguments: Any) -> Results:
    dropout, causal, mask, scale = arguments[3:]
    result, totals = attend(call, arguments[:3], mask, dropout, causal, scale)
    return result, totals


def _on_cuda(call: Call, result: Array, totals: Any) -> Results:
    """After the totals, whose rows some kernels pad, comes the state of a random generator that nothing drew from."""
    shapes = [call.sizes.shape(getattr(example, "shape", ())) for example in call.results]

    def padded() -> Array:
        rows: Array = totals()
        return rows.pad([0, 0, 0], shapes[1][:3]).reshape(shapes[1])

    return result, padded, *[lambda shape=shape: full(0, shape, DType.int64) for shape in shapes[2:]]


@converts("_scaled_dot_product_flash_attention")
def flash_on_cuda(call: Call, *arguments: Any) -> Results:
    dropout, causal, debug, scale = arguments[3:]
    query, key = arguments[:2]
    require(not debug, "it returns its weights")
    require(not causal or call.sizes.equal(query.shape[2], key.shape[2]), "its causal mask starts from the last token")
    return _on_cuda(call, *attend(call, arguments[:3], None, dropout, causal, scale))


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def masked_on_cuda(call: Call, *arguments: Any) -> Results:
    mask, _, dropout, causal, *debug, scale = arguments[3:]
    require(not any(debug), "it returns its weights")
    return _on_cuda(call, *attend(call, arguments[:3], mask, dropout, causal, scale))
