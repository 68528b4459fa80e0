"""The evenly spaced values that a quantised tensor can hold. Zero is always one of them."""

from collections.abc import Sequence
from typing import NamedTuple

from aicomp.dialects import graph
from aicomp.dialects.array import Array, number, where
from aicomp.dtypes import DType

LEAST_SCALE = 2.0**-126  # It has a finite reciprocal. Only values that are all zero get less: 0.


class Grid(NamedTuple):
    """The values `(step - zero) * scale`, for the steps from `least` to `greatest`."""

    scale: Array
    zero: Array
    least: int
    greatest: int

    def quantize(self, values: Array, dtype: DType) -> Array:
        known = graph.producer(self.scale.value, "full")
        operands = (
            values.wide,
            number(1 / known["value"], DType.float32) if known else 1 / self.scale.maximum(LEAST_SCALE),
            self.zero.wide,
        )
        return Array(graph.quantize(*[operand.value for operand in operands], self.least, self.greatest, dtype))

    def dequantize(self, steps: Array, dtype: DType) -> Array:
        return Array(graph.dequantize(steps.value, self.scale.value, self.zero.value, dtype))


def spanning(values: Array, axes: Sequence[int], least: int, greatest: int, dtype: DType = DType.float32) -> Grid:
    """From the least to the greatest value along the axes. A NaN or an infinity there gives a scale that is one too."""
    low, high = values.reduce("min", axes).minimum(0), values.reduce("max", axes).maximum(0)
    share = 1 / (greatest - least)
    if dtype == DType.bfloat16:
        share *= 1 + 2**-8  # Rounding the scale must not leave the ends out.
    scale = (high * share - low * share).maximum(LEAST_SCALE).to(dtype)
    zero = least - (low / scale).apply("round")
    return Grid(where(low.equals(high), 0, scale), zero.to(dtype), least, greatest)


def symmetric(values: Array, axes: Sequence[int]) -> Grid:
    scale = (abs(values).reduce("max", axes) / 127).maximum(LEAST_SCALE)
    return Grid(scale, number(0, DType.float32), -127, 127)


def between(low: float, high: float) -> Grid:
    """For uint8, in a range that is known ahead."""
    scale = max((max(high, 0) - min(low, 0)) / 255, LEAST_SCALE)
    return Grid(number(scale, DType.float32), number(round(-min(low, 0) / scale), DType.float32), 0, 255)
