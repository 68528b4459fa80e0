"""Reductions, with and without the position of the result, and running reductions."""

import math
from collections.abc import Sequence
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, Operand, indices, number, positions, where
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, Results, converts, require
from aicomp.symbolic import dense_strides, dot

Dims = int | Sequence[int] | None


def axes_of(x: Array, dims: Dims) -> list[int]:
    """No dims at all stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({x.axis(dim) for dim in listed}) if x.rank else []


def _reduction(combiner: str, whole: str, partial: str) -> None:
    converts(whole)(lambda call, x, *_: x.to(call.dtype).reduce(combiner, axes_of(x, None)))
    converts(partial)(lambda call, x, dims, *_: x.to(call.dtype).reduce(combiner, axes_of(x, dims)))


def _truth(name: str, combiner: str) -> None:
    @converts(f"{name} {name}.dim {name}.dims")
    def truth(call: Call, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return x.to(DType.bool).reduce(combiner, [] if dims == [] else axes_of(x, dims))


def first_position(x: Array, extreme: Array, axes: Sequence[int]) -> Array:
    """Where the extreme first occurs, counting row by row over the axes. If there is a NaN, that is the extreme."""
    strides = dense_strides(x.shape[axis] for axis in axes)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    places = indices(shape, lambda *i: dot([i[axis] for axis in axes], strides))
    found = x.equals(extreme) | x.apply("is_nan") if x.dtype.is_float else x.equals(extreme)
    return where(found, places, x.count(axes)).reduce("min", axes)


def _extreme(combiner: str) -> None:
    @converts(f"{combiner}.dim")
    def with_position(call: Call, x: Array, dim: int | None, keepdim: bool) -> Any:
        axes = axes_of(x, dim)
        extreme = x.reduce(combiner, axes)
        return extreme, lambda: first_position(x, extreme, axes)

    converts(f"arg{combiner}")(lambda *arguments: with_position(*arguments)[1]())

    @converts(f"cum{combiner}")
    def running(call: Call, x: Array, dim: int) -> Results:
        extreme = scan(x, combiner, dim)
        places = positions(x.shape[dim] if x.rank else 1, x.axis(dim), x.rank)
        return extreme, lambda: scan(where(x.equals(extreme) | x.apply("is_nan"), places, 0), "max", dim)


_reduction("add", "sum", "sum.dim_IntList prims::sum")
_reduction("mul", "prod", "prod.dim_int prims::prod")
_reduction("max", "max", "amax")
_reduction("min", "min", "amin")
_truth("any", "max")
_truth("all", "min")
_extreme("max")
_extreme("min")


@converts("mean")
def mean_of_all(call: Call, x: Array, dtype: Any) -> Array:
    return mean(call, x, None)


@converts("mean.dim")
def mean(call: Call, x: Array, dims: Dims, *_: Any) -> Array:
    return x.to(call.dtype).mean(axes_of(x, dims))


def moments(x: Array, axes: Sequence[int], correction: Operand = 0) -> tuple[Array, Array]:
    """The variance and the mean. Two passes, since a mean of squares cancels when the mean is large."""
    x = x.wide
    center = x.mean(axes)
    deviation = x - center
    freedom = (x.like(x.count(axes)) - number(correction, x.dtype)).maximum(0)
    return (deviation * deviation).reduce("add", axes) / freedom, center


@converts("var_mean.correction")
def variance_and_mean(call: Call, x: Array, dims: Dims, correction: Operand | None, *_: Any) -> tuple[Array, Array]:
    return moments(x, axes_of(x, dims), 1 if correction is None else correction)


@converts("var.correction prims::var")
def variance(*arguments: Any) -> Array:
    return variance_and_mean(*arguments)[0]


def log_sum_exp(x: Array, axes: Sequence[int]) -> Array:
    peak = x.reduce("max", axes)
    peak = where(abs(peak).equals(math.inf), 0, peak)
    return (x - peak).apply("exp").reduce("add", axes).apply("log") + peak


@converts("logsumexp")
def logsumexp(call: Call, x: Array, dims: Dims, keepdim: bool) -> Array:
    return log_sum_exp(x.to(call.dtype), axes_of(x, dims))


@converts("linalg_vector_norm")
def vector_norm(call: Call, x: Array, order: float, dims: Dims, *_: Any) -> Array:
    require(isinstance(order, int | float), "its order depends on a size")
    return _norm(x.to(call.dtype).wide, order, axes_of(x, dims))


@converts("_cdist_forward")
def distances(call: Call, x: Array, y: Array, order: float, mode: Any) -> Array:
    differences = x.reshape((*x.shape[:-1], 1, x.shape[-1])) - y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))
    return _norm(differences, order, [differences.rank - 1])


def _norm(x: Array, order: float, axes: Sequence[int]) -> Array:
    if order == 2:
        return (x * x).reduce("add", axes).apply("sqrt")
    if order in (0, 1):
        return (abs(x) if order else x.differs(0).to(x.dtype)).reduce("add", axes)
    if math.isinf(order):
        return abs(x).reduce("max" if order > 0 else "min", axes)
    return abs(x).apply("pow", order).reduce("add", axes).apply("pow", 1 / order)


def scan(x: Array, combiner: str, dim: int) -> Array:
    return Array(graph.scan(x.wide.value, combiner, x.axis(dim))) if x.rank and x.shape[dim] != 1 else x.wide


converts("cumsum")(lambda call, x, dim, dtype: scan(x.to(call.dtype), "add", dim))
converts("cumprod")(lambda call, x, dim, dtype: scan(x.to(call.dtype), "mul", dim))
