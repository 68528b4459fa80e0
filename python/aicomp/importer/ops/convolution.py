"""Convolutions of any rank, their transposes and their gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, concatenate, full, replace
from aicomp.importer.registry import Call, Results, converts
from aicomp.symbolic import Shape, Size, ceil_divide, dense_strides, dot, product

_MOST_PHASES = 9  # Each is a convolution with code of its own.
_FILTERS_OF_A_PHASE = 16  # With fewer, the phases must share a convolution to fill its vectors.


def per_axis(call: Call, values: Size | Sequence[Size], rank: int) -> tuple[int, ...]:
    listed = [call.sizes.fix(value) for value in (values if isinstance(values, Sequence) else [values])]
    return tuple(listed * rank if len(listed) == 1 else listed)


@converts("convolution _convolution")
def convolution(call: Call, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    result = _convolve(call, x, weight, options[:3], options[3], call.sizes.fix(options[5]), call.shape[2:])
    return result if bias is None else result + bias.wide.spread(1, x.rank)


@converts("convolution_backward")
def gradients(call: Call, gradient: Array, x: Array, weight: Array, _: Any, *options: Any) -> Results:
    is_transposed, groups = options[3], call.sizes.fix(options[5])
    gradient = gradient.fit(replace(gradient.shape, 0, x.shape[0]))

    def for_weight() -> Array:
        if not x.size or not gradient.size:
            return full(0, weight.shape, x.dtype)
        pair = [
            _with_fixed_channels(call, image).value for image in ((gradient, x) if is_transposed else (x, gradient))
        ]
        window = per_axis(call, weight.shape[2:], x.rank - 2)
        strides, padding, dilations = (per_axis(call, values, x.rank - 2) for values in options[:3])
        return Array(graph.conv_filters(*pair, window, strides, padding, dilations, groups)).reshape(
            [*[call.sizes.fix(size) for size in weight.shape[:2]], *window]
        )

    return (
        lambda: _convolve(call, gradient, weight, options[:3], not is_transposed, groups, x.shape[2:]),
        for_weight,
        lambda: gradient.reduce("add", [0, *range(2, x.rank)]),
    )


def _with_fixed_channels(call: Call, x: Array) -> Array:
    return x.fit(replace(x.shape, 1, call.sizes.fix(x.shape[1])))


def _convolve(
    call: Call, x: Array, weight: Array, options: Sequence[Any], is_transposed: bool, groups: int, sizes: Shape
) -> Array:
    """`options` are the strides, the padding and the dilations, and `sizes` those of the result's image."""
    strides, padding, dilations = (per_axis(call, values, x.rank - 2) for values in options)
    x, weight = _with_fixed_channels(call, x), weight.fit([call.sizes.fix(size) for size in weight.shape])
    shape = (x.shape[0], weight.shape[1] * groups if is_transposed else weight.shape[0], *sizes)
    if not x.size:
        return full(0, shape, x.dtype.widened)
    if not is_transposed:
        return Array(graph.conv(x.value, weight.value, strides, padding, dilations, shape))
    is_ragged = any(size % stride for size, stride in zip(weight.shape[2:], strides, strict=True))
    is_plain = groups == 1 and max(dilations) == 1 and not any(padding)
    if is_plain and product(x.shape[2:]) == 1 and shape[2:] == weight.shape[2:]:  # One pixel only scales the filters.
        return (x.reshape(x.shape[:2]) @ weight.reshape((weight.shape[0], product(shape[1:])))).reshape(shape)
    # Where windows overlap, phases that share a convolution compute a border that is cut off.
    wastes = weight.shape[2:] != strides and int(shape[1]) // groups >= _FILTERS_OF_A_PHASE
    if (is_ragged or wastes or max(strides) == 1) and max(dilations) == 1 and math.prod(strides) <= _MOST_PHASES:
        return _by_phase(x, _mirrored(weight, groups), strides, padding, shape)
    return _transposed(x, _mirrored(weight, groups), groups, strides, padding, dilations, shape)


def _by_phase(x: Array, weight: Array, strides: Sequence[int], padding: Sequence[int], shape: Shape) -> Array:
    """A transposed convolution, as a plain one for each phase of the output, with just the taps that reach it."""
    rank, ones = len(strides), (1,) * len(strides)
    sizes = [ceil_divide(size, stride) for size, stride in zip(shape[2:], strides, strict=True)]
    part = (*shape[:2], *sizes)

    def convolved(phase: Sequence[int]) -> Array:
        taps, low = weight, list[int]()
        for axis, (offset, stride, pad) in enumerate(zip(phase, strides, padding, strict=True), start=2):
            before, first = divmod(int(weight.shape[axis]) - 1 - pad - offset, stride)
            if not (count := len(range(first, int(weight.shape[axis]), stride))):
                return full(0, part, x.dtype.widened)
            taps, low = taps.slice(axis, first, count, stride), [*low, before]
        return Array(graph.conv(x.value, taps.value, ones, tuple(low), ones, part))

    def at(*index: Any) -> list[Size]:
        pairs = list(zip(index[-rank:], strides, strict=True))
        return [dot([i % s for i, s in pairs], dense_strides(strides)), *index[:2], *[i // s for i, s in pairs]]

    phases = itertools.product(*map(range, strides))
    return concatenate([convolved(phase).reshape((1, *part)) for phase in phases], 0).reindex(shape, at)


def _mirrored(weight: Array, groups: int) -> Array:
    """The filters of the convolution that goes the other way."""
    inputs, outputs, *window = weight.shape
    grouped = weight.reshape((groups, inputs // groups, outputs, *window)).swap(1, 2)
    flipped = grouped.reindex(
        grouped.shape, lambda *i: (*i[:3], *[k - 1 - j for k, j in zip(window, i[3:], strict=True)])
    )
    return flipped.reshape((groups * outputs, inputs // groups, *window))


def _transposed(
    x: Array,
    weight: Array,
    groups: int,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    shape: Shape,
) -> Array:
    """Along an axis whose stride divides the window, each phase of the output has filters of its own.

    Along the others, zeros go between the inputs, which multiplies the work by the stride.
    """
    rank, window = x.rank - 2, [int(size) for size in weight.shape[2:]]
    phases = [s if k % s == 0 and d == 1 else 1 for k, s, d in zip(window, strides, dilations, strict=True)]
    for axis, (stride, phase) in enumerate(zip(strides, phases, strict=True), start=2):
        x = _spaced(x, axis, stride // phase)
    taps = [size // phase for size, phase in zip(window, phases, strict=True)]

    own = weight.shape[0] // groups  # The filters of a group and a phase, which stay side by side.

    def at(group: Any, *index: Any) -> list[Size]:
        triples = zip(phases, index[:rank], index[rank + 2 :], strict=True)
        return [
            group * own + index[rank],
            index[rank + 1],
            *[tap * count + count - 1 - phase for count, phase, tap in triples],
        ]

    filters = weight.shape[0] * product(phases)
    weight = weight.reindex((groups, *phases, own, weight.shape[1], *taps), at).reshape(
        (filters, weight.shape[1], *taps)
    )
    low = [dilation * (size - 1) for size, dilation in zip(taps, dilations, strict=True)]
    sizes = [(size + pad + phase - 1) // phase for size, pad, phase in zip(shape[2:], padding, phases, strict=True)]
    result = Array(graph.conv(x.value, weight.value, (1,) * rank, tuple(low), dilations, (shape[0], filters, *sizes)))
    order = [0, 1, rank + 2, *[axis for first in range(2, rank + 2) for axis in (first + rank + 1, first)]]
    woven = result.reshape((shape[0], groups, *phases, own, *sizes)).permute(order)
    woven = woven.reshape((*shape[:2], *[size * phase for size, phase in zip(sizes, phases, strict=True)]))
    return woven.reindex(shape, lambda *i: (*i[:2], *[j + pad for j, pad in zip(i[2:], padding, strict=True)]))


def _spaced(x: Array, axis: int, step: int) -> Array:
    if step == 1:
        return x
    size = x.shape[axis]
    padded = x.reshape(replace(x.shape, axis, size, 1)).pad([0] * (x.rank + 1), replace(x.shape, axis, size, step))
    return padded.reshape(replace(x.shape, axis, size * step))
