"""Convolutions of any rank, and their transposes."""

from collections.abc import Sequence
from typing import Any

from aicomp.dialects import graph
from aicomp.importer.array import Array, full, replace
from aicomp.importer.registry import Call, converts
from aicomp.symbolic import Shape, Size, product


def per_axis(call: Call, values: Size | Sequence[Size], rank: int) -> tuple[int, ...]:
    listed = [call.sizes.fix(value) for value in (values if isinstance(values, Sequence) else [values])]
    return tuple(listed * rank if len(listed) == 1 else listed)


@converts("convolution _convolution")
def convolution(call: Call, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    strides, padding, dilations = (per_axis(call, values, x.rank - 2) for values in options[:3])
    is_transposed, groups = options[3], call.sizes.fix(options[5])
    weight = weight.fit([call.sizes.fix(size) for size in weight.shape])
    x = x.fit(replace(x.shape, 1, call.sizes.fix(x.shape[1])))
    shape = (x.shape[0], weight.shape[1] * groups if is_transposed else weight.shape[0], *call.shape[2:])
    if not x.size:
        result = full(0, shape, x.dtype.widened)
    elif is_transposed:
        result = _transposed(x, _mirrored(weight, groups), strides, padding, dilations, shape)
    else:
        result = Array(graph.conv(x.value, weight.value, strides, padding, dilations, shape))
    return result if bias is None else result + bias.wide.spread(1, x.rank)


def _mirrored(weight: Array, groups: int) -> Array:
    """The filters of the convolution that goes the other way."""
    inputs, outputs, *window = weight.shape
    grouped = weight.reshape((groups, inputs // groups, outputs, *window)).swap(1, 2)
    flipped = grouped.reindex(
        grouped.shape, lambda *i: (*i[:3], *[k - 1 - j for k, j in zip(window, i[3:], strict=True)])
    )
    return flipped.reshape((groups * outputs, inputs // groups, *window))


def _transposed(
    x: Array, weight: Array, strides: Sequence[int], padding: Sequence[int], dilations: Sequence[int], shape: Shape
) -> Array:
    """Along an axis whose stride divides the window, each phase of the output has filters of its own.

    Along the others, zeros go between the inputs, which multiplies the work by the stride.
    """
    rank, window = x.rank - 2, [int(size) for size in weight.shape[2:]]
    phases = [s if k % s == 0 and d == 1 else 1 for k, s, d in zip(window, strides, dilations, strict=True)]
    for axis, (stride, phase) in enumerate(zip(strides, phases, strict=True), start=2):
        x = _spaced(x, axis, stride // phase)
    taps = [size // phase for size, phase in zip(window, phases, strict=True)]

    def at(filter: Any, *index: Any) -> list[Size]:
        triples = zip(phases, index[:rank], index[rank + 1 :], strict=True)
        return [filter, index[rank], *[tap * count + count - 1 - phase for count, phase, tap in triples]]

    filters = weight.shape[0] * product(phases)
    weight = weight.reindex((weight.shape[0], *phases, weight.shape[1], *taps), at).reshape(
        (filters, weight.shape[1], *taps)
    )
    low = [dilation * (size - 1) for size, dilation in zip(taps, dilations, strict=True)]
    sizes = [(size + pad + phase - 1) // phase for size, pad, phase in zip(shape[2:], padding, phases, strict=True)]
    result = Array(graph.conv(x.value, weight.value, (1,) * rank, tuple(low), dilations, (shape[0], filters, *sizes)))
    order = [0, 1, *[axis for first in range(2, rank + 2) for axis in (first + rank, first)]]
    woven = result.reshape((*shape[:2], *phases, *sizes)).permute(order)
    woven = woven.reshape((*shape[:2], *[size * phase for size, phase in zip(sizes, phases, strict=True)]))
    return woven.reindex(shape, lambda *i: (*i[:2], *[j + pad for j, pad in zip(i[2:], padding, strict=True)]))


def _spaced(x: Array, axis: int, step: int) -> Array:
    if step == 1:
        return x
    size = x.shape[axis]
    padded = x.reshape(replace(x.shape, axis, size, 1)).pad([0] * (x.rank + 1), replace(x.shape, axis, size, step))
    return padded.reshape(replace(x.shape, axis, size * step))
