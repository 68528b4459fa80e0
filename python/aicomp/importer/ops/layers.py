"""The operators behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, each a whole layer."""

import math
from typing import Any

from aicomp.dialects.array import Array, where
from aicomp.dtypes import DType
from aicomp.importer.ops.attention import attend
from aicomp.importer.ops.normalization import affine, normalize, softmax
from aicomp.importer.registry import Call, Results, converts


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.to(weight.dtype).reshape((x.count(range(x.rank - 1)), x.shape[-1]))
    return affine(rows @ weight.swap(0, 1), None, bias).reshape((*x.shape[:-1], weight.shape[0]))


def _split(x: Array, count: int, axis: int = -1) -> list[Array]:
    size = x.shape[axis] // count
    return [x.slice(x.axis(axis), size * part, size) for part in range(count)]


@converts("_native_multi_head_attention")
def multi_head(call: Call, query: Array, key: Array, value: Array, width: int, heads: int, *rest: Any) -> Results:
    weight, bias, merge_weight, merge_bias, mask, _, averages, mask_kind = rest
    query, key, value = (
        linear(x, part, shift).to(x.dtype).reshape((*x.shape[:2], heads, width // heads)).swap(1, 2)
        for x, part, shift in zip((query, key, value), _split(weight, 3, 0), _split(bias, 3, 0), strict=True)
    )
    if mask is not None:  # Anything but 0 hides a key. A mask of kind 1 is [batch, keys].
        mask = (mask.reshape((mask.shape[0], 1, 1, mask.shape[1])) if mask_kind == 1 else mask).to(DType.bool)
    mixed = attend(call, (query, key, value), None if mask is None else ~mask, 0, False, None)[0]
    if mask is not None:
        mixed = where(mask.reduce("min", [mask.rank - 1]), math.nan, mixed)

    def weights() -> Array:
        scores = query @ key.swap(2, 3) / math.sqrt(width // heads)
        shares = softmax(call, scores if mask is None else where(mask, -math.inf, scores), 3)
        return shares.mean([1]) if averages else shares

    merged = mixed.swap(1, 2).reshape((query.shape[0], query.shape[2], width))
    return linear(merged, merge_weight, merge_bias), weights


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Array, width: int, heads: int, *rest: Any) -> Array:
    projections, (uses_gelu, norm_first, epsilon), norms, mlp = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = rest[15:]

    def mix(x: Array) -> Any:
        return multi_head(call, x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(x: Array) -> Array:
        return linear(linear(x, *mlp[:2]).apply("gelu" if uses_gelu else "relu"), *mlp[2:])

    def norm(x: Array, scale_and_shift: Any) -> Array:
        return affine(normalize(x, [2], epsilon), *scale_and_shift).to(call.dtype)

    for block, parameters in ((mix, norms[:2]), (feed_forward, norms[2:])):
        x = x + block(norm(x, parameters)) if norm_first else norm(x + block(x), parameters)
    return x
