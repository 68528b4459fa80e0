"""The operators behind `nn.LSTM`, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, each a whole layer."""

import math
from typing import Any

from aicomp.dialects.array import Array, concatenate, where
from aicomp.dtypes import DType
from aicomp.importer.ops.attention import attend
from aicomp.importer.ops.normalization import affine, normalize, softmax
from aicomp.importer.registry import Call, Results, converts, require

_LSTM = 2  # oneDNN's number for this kind of cell.
# Steps are unrolled, so compile time grows with their number. Past this, PyTorch's own loop is the better bargain.
_MOST_STEPS = 128


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.to(weight.dtype).reshape((x.count(range(x.rank - 1)), x.shape[-1]))
    return affine(rows @ weight.swap(0, 1), None, bias).reshape((*x.shape[:-1], weight.shape[0]))


def _split(x: Array, count: int, axis: int = -1) -> list[Array]:
    size = x.shape[axis] // count
    return [x.slice(x.axis(axis), size * part, size) for part in range(count)]


def _lstm_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    enter, keep, candidate, show = _split(gates, 4)
    cell = keep.apply("sigmoid") * cell + enter.apply("sigmoid") * candidate.apply("tanh")
    return show.apply("sigmoid") * cell.apply("tanh"), cell


@converts("mkldnn_rnn_layer")
def lstm(call: Call, x: Array, weight: Array, recurrent: Array, *rest: Any) -> Results:
    bias, recurrent_bias, hidden, cell, reverse, batch_sizes, mode, _, _, has_biases, _, _, train = rest
    steps = x.shape[0]
    require(mode == _LSTM and not batch_sizes and not train, "it is not the inference of a plain LSTM")
    require(steps.is_constant and int(steps) <= _MOST_STEPS, f"its length varies, or is above {_MOST_STEPS}")
    projected = _linear(x, weight, bias + recurrent_bias if has_biases else None)
    hidden, cell, outputs = hidden.reshape((1, *hidden.shape[-2:])), cell.reshape((1, *cell.shape[-2:])), []
    for step in range(int(steps))[:: -1 if reverse else 1]:
        hidden, cell = _lstm_cell(_linear(hidden, recurrent) + projected.slice(0, step, 1), cell)
        outputs.append(hidden)
    return concatenate(outputs[:: -1 if reverse else 1], 0), hidden, cell


@converts("_native_multi_head_attention")
def multi_head(call: Call, query: Array, key: Array, value: Array, width: int, heads: int, *rest: Any) -> Results:
    weight, bias, merge_weight, merge_bias, mask, _, averages, mask_kind = rest
    query, key, value = (
        _linear(x, part, shift).to(x.dtype).reshape((*x.shape[:2], heads, width // heads)).swap(1, 2)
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
    return _linear(merged, merge_weight, merge_bias), weights


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Array, width: int, heads: int, *rest: Any) -> Array:
    projections, (uses_gelu, norm_first, epsilon), norms, mlp = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = rest[15:]

    def mix(x: Array) -> Any:
        return multi_head(call, x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(x: Array) -> Array:
        return _linear(_linear(x, *mlp[:2]).apply("gelu" if uses_gelu else "relu"), *mlp[2:])

    def norm(x: Array, scale_and_shift: Any) -> Array:
        return affine(normalize(x, [2], epsilon), *scale_and_shift).to(call.dtype)

    for block, parameters in ((mix, norms[:2]), (feed_forward, norms[2:])):
        x = x + block(norm(x, parameters)) if norm_first else norm(x + block(x), parameters)
    return x
