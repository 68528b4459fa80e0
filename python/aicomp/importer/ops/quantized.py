"""The operators of models that PyTorch has quantised, or trained for it. Each rounds just as PyTorch's kernel does."""

from collections.abc import Callable
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, Operand, number, where
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, Converter, Results, converts, dtype_of, require
from aicomp.passes.graph.views import known_number

FLOAT = DType.float32


def _decomposed(*names: str) -> Callable[[Converter], Converter]:
    return converts(" ".join(f"quantized_decomposed::{name}" for name in names))


def _quantize(x: Array, factor: Operand, zero: Operand, least: Operand, greatest: Operand, dtype: DType) -> Array:
    require(not dtype.is_float and x.dtype.widened == FLOAT, f"it quantises {x.dtype!r} to {dtype!r}")
    x, offset = x.wide, number(zero, FLOAT)
    if isinstance(factor, Array) and factor.dtype == DType.float64:
        x, factor = (x.to(factor.dtype) * factor).apply("round").to(FLOAT), 1
    if not (isinstance(least, int) and isinstance(greatest, int) and dtype.bits <= 16):
        steps = (x * number(factor, FLOAT)).apply("round") + offset
        return steps.clamp(number(least, FLOAT), number(greatest, FLOAT)).to(dtype)
    return Array(graph.quantize(x.value, number(factor, FLOAT).value, offset.value, least, greatest, dtype))


def _dequantize(steps: Array, scale: Operand, zero: Operand | None, dtype: DType = FLOAT) -> Array:
    zero = 0 if zero is None else zero
    offset = zero if isinstance(zero, Array) else number(zero, FLOAT)
    if dtype == DType.float64 or steps.dtype.is_float or (isinstance(zero, Array) and zero.dtype.is_float):
        wide = dtype.widened
        return (steps.to(wide) - offset.to(wide)) * number(scale, wide)
    return Array(graph.dequantize(steps.value, number(scale, FLOAT).value, offset.value, FLOAT))


def _single(value: Operand) -> Operand:
    return value.reshape(()) if isinstance(value, Array) else value


def _along(x: Array, axis: int, values: Array | None) -> Any:
    return None if values is None else values.spread(x.axis(axis), x.rank)


@_decomposed("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_tensor.tensor2")
def quantize(call: Call, x: Array, scale: Operand, *rest: Any) -> Array:
    factor = (1 / scale.to(DType.float64)).to(FLOAT) if isinstance(scale, Array) else 1 / float(scale)  # type: ignore[arg-type]
    zero, least, greatest = map(_single, rest[:3])
    return _quantize(x, _single(factor), zero, least, greatest, call.dtype)


@_decomposed("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_tensor.tensor2")
def dequantize(call: Call, steps: Array, scale: Operand, zero: Operand, *_: Any) -> Array:
    return _dequantize(steps, _single(scale), _single(zero), call.dtype)


@_decomposed("quantize_per_channel")
def quantize_channels(call: Call, x: Array, scale: Array, zero: Array, axis: int, *limits: Any) -> Array:
    return _quantize(
        x, _along(x, axis, (1 / scale).to(scale.dtype)), _along(x, axis, zero), limits[0], limits[1], call.dtype
    )


@_decomposed("dequantize_per_channel")
def dequantize_channels(call: Call, steps: Array, scale: Array, zero: Array | None, axis: int, *_: Any) -> Array:
    return _dequantize(steps, _along(steps, axis, scale), _along(steps, axis, zero), call.dtype)


def _quantize_after_adding(call: Call, x: Array, scale: Array, zero: Array, least: int, greatest: int) -> Array:
    """Here a tie goes to the even step, whatever the zero point."""
    require(x.dtype == FLOAT and scale.dtype.bits >= 32, f"it quantises {x.dtype!r} with a scale of {scale.dtype!r}")
    steps = (x.to(scale.dtype) * (1 / scale) + zero.to(scale.dtype)).apply("round")
    return _quantize(steps.to(FLOAT), 1, 0, least, greatest, call.dtype)


@_decomposed("quantize_per_token")
def quantize_rows(call: Call, x: Array, scale: Array, zero: Array, least: int, greatest: int, _: Any) -> Array:
    return _quantize_after_adding(call, x, scale, zero, least, greatest)


@_decomposed("dequantize_per_token")
def dequantize_rows(call: Call, steps: Array, scale: Array, zero: Array, *_: Any) -> Array:
    return _dequantize(steps, scale, zero, call.dtype)


def _by_group(x: Array, values: Array) -> Array:
    table = values.reshape((x.shape[0], values.size // x.shape[0]))
    return table.along(1, x.shape[1], lambda i: i // (x.shape[1] // table.shape[1]))


@_decomposed("quantize_per_channel_group")
def quantize_groups(call: Call, x: Array, scale: Array, zero: Array, least: int, greatest: int, *_: Any) -> Array:
    return _quantize_after_adding(call, x, _by_group(x, scale), _by_group(x, zero), least, greatest)


@_decomposed("dequantize_per_channel_group")
def dequantize_groups(call: Call, steps: Array, scale: Array, zero: Array | None, *_: Any) -> Array:
    return _dequantize(steps, _by_group(steps, scale), None if zero is None else _by_group(steps, zero), call.dtype)


def _extremes(x: Array, axes: range) -> tuple[Array, Array]:
    require(x.dtype == FLOAT, f"it observes {x.dtype!r}")
    return x.reduce("min", axes).minimum(0), x.reduce("max", axes).maximum(0)


@_decomposed("choose_qparams.tensor")
def choose_grid(call: Call, x: Array, least: int, greatest: int, epsilon: float, _: Any) -> Results:
    low, high = _extremes(x, range(x.rank))
    scale = ((high - low) / (greatest - least)).maximum(epsilon)
    return scale, (least - (low / scale).apply("round")).clamp(least, greatest)


@_decomposed("choose_qparams_symmetric.tensor")
def choose_symmetric_grid(call: Call, x: Array, least: int, greatest: int, epsilon: float, dtype: Any) -> Results:
    low, high = _extremes(x, range(x.rank))
    scale = ((-low).maximum(high) / ((greatest - least) / 2)).maximum(epsilon)
    return scale, scale.like(128 if dtype_of(dtype) == DType.uint8 else 0)


@_decomposed("choose_qparams_per_token")
def choose_symmetric_grids(call: Call, x: Array, _: Any) -> Results:
    low, high = _extremes(x, range(x.rank - 1, x.rank))
    scale = (-low).maximum(high).maximum(1e-5) / 127
    return scale, scale.like(0).fit(scale.shape)


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_grids(call: Call, x: Array, _: Any) -> Results:
    low, high = _extremes(x, range(x.rank - 1, x.rank))
    scale = ((high - low) / 255).maximum(2.0**-23)
    is_high = (low / scale - 128) + (high / scale + 127) > 0
    return scale, where(is_high, -128 - low / scale, 127 - high / scale).clamp(-128, 127).apply("round")


def _fake(x: Array, scale: Array, zero: Operand, least: int, greatest: int) -> tuple[Array, Any]:
    """The rounded values, and where they were not clamped."""
    require(not isinstance(zero, Array) or not zero.dtype.is_float, "its zero points are not integers")
    fitting = [d for d in (DType.uint8, DType.int8, DType.int16) if d.limits[0] <= least and greatest <= d.limits[1]]
    require(fitting and least <= greatest, f"it has steps from {least} to {greatest}")
    factor = 1 / scale.to(FLOAT)

    def is_inside() -> Array:
        steps = (x * factor).apply("round") + number(zero, FLOAT)
        return (steps >= least) & (steps <= greatest)

    return _dequantize(_quantize(x, factor, zero, least, greatest, fitting[0]), scale, zero), is_inside


@converts("fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(call: Call, x: Array, scale: Operand, zero: int, least: int, greatest: int) -> Results:
    require(not isinstance(zero, int) or least <= zero <= greatest, "its zero point is not one of its steps")
    return _fake(x, number(scale, FLOAT), zero, least, greatest)


@converts("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantize_if(call: Call, x: Array, scale: Array, zero: Array, is_on: Array, *limits: int) -> Results:
    rounded, is_inside = _fake(x, scale.reshape(()), zero.reshape(()), *limits)
    if known_number(is_on.value) == 1:
        return rounded, is_inside
    is_on = is_on.reshape(()) >= 1
    return where(is_on, rounded, x), lambda: is_inside() | ~is_on


@converts("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(call: Call, x: Array, scale: Array, zero: Array, axis: int, *limits: int) -> Results:
    return _fake(x, _along(x, axis, scale), _along(x, axis, zero), *limits)
