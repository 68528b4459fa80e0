"""Softmax, and the layer, group, RMS and batch norms."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, where
from aicomp.importer.ops.reductions import axes_of, moments
from aicomp.importer.registry import Call, Results, converts, require
from aicomp.symbolic import Size


@converts("_softmax")
def softmax(call: Call, x: Array, dim: int, *_: Any) -> Array:
    return Array(graph.softmax(x.wide.reshape(x.shape or [1]).value, x.axis(dim)))


@converts("_safe_softmax")
def safe_softmax(call: Call, x: Array, dim: int, dtype: Any) -> Array:
    x = x.to(call.dtype)
    return where(x.reduce("max", axes_of(x, dim)).equals(-math.inf), 0, softmax(call, x, dim))


@converts("_log_softmax")
def log_softmax(call: Call, x: Array, dim: int, half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    shifted = x - x.reduce("max", axes)
    return shifted - shifted.apply("exp").reduce("add", axes).apply("log")


def normalize(x: Array, axes: Sequence[int], epsilon: float, centered: bool = True) -> Array:
    require(isinstance(epsilon, int | float), "its epsilon depends on a size")
    return Array(graph.normalize(x.wide.value, tuple(axes), float(epsilon), centered))


def _statistics(x: Array, axes: Sequence[int], epsilon: float) -> Results:
    """The mean, and one over the standard deviation."""
    both = cache(lambda: moments(x, axes))
    return lambda: both()[1], lambda: (both()[0] + epsilon).apply("rsqrt")


def affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _by_channel(x: Array, *vectors: Array | None) -> list[Array | None]:
    return [None if vector is None else vector.spread(1, x.rank) for vector in vectors]


@converts("native_layer_norm")
def layer_norm(
    call: Call, x: Array, shape: Sequence[Size], weight: Array | None, bias: Array | None, epsilon: float
) -> Results:
    axes = range(x.rank - len(shape), x.rank)
    return lambda: affine(normalize(x, axes, epsilon), weight, bias), *_statistics(x, axes, epsilon)


@converts("_fused_rms_norm")
def rms_norm(call: Call, x: Array, shape: Sequence[Size], weight: Array | None, epsilon: float | None) -> Results:
    axes = range(x.rank - len(shape), x.rank)
    small = 2.0 ** (-52 if x.dtype.bits == 64 else -23) if epsilon is None else epsilon
    result = affine(normalize(x, axes, small, centered=False), weight, None)
    return result, lambda: ((x * x).mean(axes) + small).apply("rsqrt")


@converts("native_group_norm")
def group_norm(call: Call, x: Array, weight: Array | None, bias: Array | None, *rest: Any) -> Results:
    """Each channel is summed alone and then with its group, so the image may have any layout."""
    (groups, epsilon), (batch, channels, *image) = rest[-2:], x.shape
    members = channels // groups

    def mean_of(value: Array) -> Array:
        means = value.mean(range(2, x.rank)) if image else value
        return means.reshape((batch, groups, members)).mean([2])

    def for_members(value: Array) -> Array:
        return value.reindex((batch, channels, *[1] * len(image)), lambda n, c, *_: (n, c // members, 0))

    deviation = x.wide - for_members(mean := mean_of(x.wide))
    inverse = (mean_of(deviation * deviation) + epsilon).apply("rsqrt")
    weight, bias = _by_channel(x, weight, bias)
    return affine(deviation, affine(for_members(inverse), weight, None), bias), mean, inverse


@converts("_native_batch_norm_legit_no_training _batch_norm_no_update")
def frozen_batch_norm(
    call: Call, x: Array, weight: Any, bias: Any, mean: Array, variance: Array, momentum: float, epsilon: float
) -> Results:
    dtype = x.dtype.widened
    inverse = (variance.to(dtype) + epsilon).apply("rsqrt")
    scale = affine(inverse, weight, None)
    shift = affine(-(mean.to(dtype) * scale), None, bias)
    return affine(x.wide, *_by_channel(x, scale, shift)), mean, inverse


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(
    call: Call, x: Array, weight: Any, bias: Any, training: bool, momentum: float, epsilon: float
) -> Results:
    axes = [0, *range(2, x.rank)]
    return affine(normalize(x, axes, epsilon), *_by_channel(x, weight, bias)), *_statistics(x, axes, epsilon)


@converts("native_batch_norm cudnn_batch_norm")
def batch_norm(call: Call, x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Results:
    training, momentum, epsilon = rest
    if not training:
        return frozen_batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon)
    require(mean is None, "it updates its running statistics in place")
    return batch_norm_without_history(call, x, weight, bias, *rest)


@converts("_native_batch_norm_legit_functional")
def updating_batch_norm(call: Call, x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Results:
    training, momentum, epsilon = rest
    if not training:
        return *frozen_batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon), mean, variance
    latest = moments(x, [0, *range(2, x.rank)], correction=1)[::-1]
    updated = [
        new.reshape(old.shape).to(old.dtype.widened) * momentum + old * (1 - momentum)
        for old, new in zip((mean, variance), latest, strict=True)
    ]
    return *batch_norm_without_history(call, x, weight, bias, *rest), *updated
