"""
    matmul(dequantize(a), dequantize(b))      becomes      (matmul(a, b) - corrections) * scales, in integers
    matmul(x, dequantize(b))                  becomes      (matmul(x, unpack(b)) - sum(x) * zero) * scale

wherever scales and zero points are the same all along the sum; convolutions likewise. A weight with groups keeps its
`dequantize`, which is then computed inside the contraction. Any other `dequantize` becomes plain arithmetic.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.array import Array, full, number, replace
from aicomp.dialects.function import functions, operations
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import get_attribute, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.rewrite import has_one_use, pattern, rewrite
from aicomp.passes.graph.views import known_number, read, with_source
from aicomp.passes.quantize.layers import Origins, is_deep, steady_values
from aicomp.passes.registry import define_pass, target_of
from aicomp.target import CpuTarget

MOST_TERMS = 2**31 // 255**2  # A longer sum of products of bytes, less their zero points, could overflow an int32.


class Steps(NamedTuple):
    """An operand as `(values - zero) * scale`, with one scale and zero point for all the terms of each sum."""

    values: Array
    scale: Array
    zero: Array

    @property
    def are_bytes(self) -> bool:
        """Whether the values are, and their zero point could be one of them."""
        least, greatest = self.values.dtype.limits
        return self.values.dtype.bits == 8 and least <= (_known(self.zero) or 0) <= greatest

    def stored_as(self, dtype: DType) -> "Steps":
        """uint8 for int8, or the reverse."""
        if self.values.dtype == dtype:
            return self
        flipped = self.values.to(DType.uint8) ^ 128
        return Steps(flipped.to(dtype), self.scale, _moved(self.zero, 128 if dtype == DType.uint8 else -128))


def _known(values: Array) -> float | None:
    return known_number(values.value)


def _moved(zero: Array, distance: int) -> Array:
    if (known := _known(zero)) is None:
        return zero.to(DType.float32) + distance
    return full(known + distance, zero.shape, DType.float32)


def _summed_axes(op: Op, side: int) -> Sequence[int]:
    rank = type_of(op.operands[side]).rank
    return range(1, rank) if op.name == "conv" else [rank - 1 - side]


def _steps(op: Op, side: int) -> Steps | None:
    reading = read(op.operands[side])
    if not (source := producer(reading.source, "dequantize")):
        return None
    parts = [reading.of(operand) for operand in source.operands[1:]]
    if any(part.varies_along(axis) for part in parts for axis in _summed_axes(op, side)):
        return None
    scale, zero = (Array(part.compact()) for part in parts)
    return Steps(Array(with_source(op.operands[side], source.input)), scale.to(DType.float32), zero)


def _by_result(op: Op, values: Array) -> Array:
    """What the second operand has for each output channel, as it lines up with the result."""
    return values.spread(1, op.type.rank) if op.name == "conv" else values


def _padded_with_zero_point(op: Op, input: Steps) -> Array:
    values, window = input.values, type_of(op.operands[1]).shape[2:]
    axes = zip(op.type.shape[2:], window, op["strides"], op["dilations"], strict=True)
    reach = [(size - 1) * stride + (taps - 1) * dilation + 1 for size, taps, stride, dilation in axes]
    if not any(op["low"]) and all((a - b).is_nonnegative() for a, b in zip(values.shape[2:], reach, strict=True)):
        return values
    low, shape = (0, 0, *op["low"]), (*values.shape[:2], *reach)
    if (known := _known(input.zero)) is not None:
        return values.pad(low, shape, known)
    zero = input.zero.to(DType.int32).to(DType.uint8)
    return (values ^ zero).pad(low, shape) ^ zero


def _input_sums(op: Op, input: Array) -> Array:
    """The sum of the first operand's terms, for each result."""
    if op.name == "matmul":
        return input.reduce("add", [input.rank - 1])
    filters, depth, *window = type_of(op.operands[1]).shape
    groups = input.shape[1] // depth
    sums = input.reshape(replace(input.shape, 1, groups, depth)).reduce("add", [2])
    sums = sums.reshape(replace(input.shape, 1, groups))
    options = [*map(int, window)], op["strides"], [0] * len(window), op["dilations"], replace(op.type.shape, 1, groups)
    sums = Array(graph.pool(sums.value, "add", *options))
    return sums if groups == 1 else sums.along(1, filters, lambda i: i // (filters // groups))


def _in_integers(op: Op, first: Steps, second: Steps) -> Array:
    """sum((a - y) * (b - z)) = sum(a * b) - y * sum(b) - z * (sum(a) - count * y)"""
    first, second, axes = first.stored_as(DType.uint8), second.stored_as(DType.int8), _summed_axes(op, 1)
    if op.name == "conv":
        input = _padded_with_zero_point(op, first)
        total = Array(op.rebuild(input.value, second.values.value, low=[0] * len(op["low"])))
        first = Steps(input, *[part.spread(0, input.rank) for part in first[1:]])
    else:
        total = Array(op.rebuild(first.values.value, second.values.value))
    zero = first.zero.to(DType.int32)
    if _known(first.zero) != 0:
        total -= zero * _by_result(op, second.values.to(DType.int32).reduce("add", axes))
    if _known(second.zero) != 0:
        sums = _input_sums(op, first.values.to(DType.int32)) - zero * second.values.count(axes)
        total -= _by_result(op, second.zero).to(DType.int32) * sums
    if _known(first.scale) == _known(second.scale) == 1:
        return total.to(op.type.dtype)
    scale = _by_result(op, second.scale)
    if first.scale.size == 1:
        return total.to(DType.float32) * (first.scale * scale)
    return total.to(DType.float32) * first.scale * scale


def _scaled_afterwards(op: Op, side: int, weight: Steps, is_asked: bool) -> Array | None:
    """sum(x * (b - z)) = sum(x * b) - z * sum(x), which makes an infinity NaN, and so has to be asked for."""
    input, has_zero = Array(op.operands[1 - side]), _known(weight.zero) != 0
    if (has_zero and not is_asked) or (op.name == "conv" and (has_zero or not side)):
        return None
    values = weight.values
    if values.dtype.bits == 8:
        values = Array(graph.unpack(values.value, 0, input.dtype))
    elif values.dtype != input.dtype:
        return None
    total = Array(op.rebuild(*[input.value, values.value][:: 1 if side else -1]))
    if has_zero:
        total -= input.reduce("add", _summed_axes(op, 1 - side)) * weight.zero.to(DType.float32)
    return total * _by_result(op, weight.scale)


def _factor_out(op: Op, module: ir.Operation, steady: Origins, kept: set[ir.Value]) -> ir.Value | None:
    sources = [read(operand).source for operand in op.operands]
    if not any(producer(source, "dequantize") for source in sources) or not is_deep(op) or op.result in steady:
        return None
    first, second = _steps(op, 0), _steps(op, 1)
    if first and second and first.are_bytes and second.are_bytes and isinstance(target_of(module), CpuTarget):
        terms = second.values.count(_summed_axes(op, 1))
        if terms.is_constant and terms.constant <= MOST_TERMS:
            return _in_integers(op, first, second).value
    for side, steps in ((1, second), (0, first)):
        if sources[side] in steady and producer(sources[side], "dequantize") and op.type.dtype == DType.float32:
            if (
                steps
                and (result := _scaled_afterwards(op, side, steps, bool(get_attribute(module, "weights")))) is not None
            ):
                return result.value
            kept.add(sources[side])
            break
    return None


def _to_unsigned(op: Op, steady: Origins) -> ir.Value | None:
    """Processors multiply unsigned inputs by signed weights, so activations are stored unsigned from the start."""
    source = producer(read(op.input).source, "quantize")
    if not source or source.type.dtype != DType.int8 or source.result in steady:
        return None
    limits = {name: source[name] + 128 for name in ("least", "greatest")}
    steps = source.rebuild(
        *source.operands[:2], _moved(Array(source.operands[2]), 128).value, dtype=DType.uint8, **limits
    )
    return op.rebuild(with_source(op.input, steps), op.operands[1], _moved(Array(op.operands[2]), 128).value)


@pattern("quantize")
def quantize_before_pooling(op: Op) -> ir.Value | None:
    """Rounding keeps the order, so the greatest step is the step of the greatest value."""
    pool = producer(op.input, "pool")
    if not pool or pool["combiner"] != "max" or not has_one_use(op.input) or pool.type.shape != op.type.shape:
        return None
    factor, zero = (_known(Array(operand)) for operand in op.operands[1:])
    if factor is None or zero is None or factor <= 0:
        return None
    return pool.rebuild(op.rebuild(pool.input, *[number(value, DType.float32).value for value in (factor, zero)]))


def _expand(op: Op, kept: set[ir.Value], is_asked: bool) -> ir.Value | None:
    if op.result in kept:  # A zero point that is an integer stays in the sum.
        return None if is_asked else op.rebuild(*op.operands[:2], Array(op.operands[2]).to(DType.int32).value)
    values, scale, zero = (Array(operand).to(DType.float32) for operand in op.operands)
    is_centred = _known(Array(op.operands[2])) == 0
    return ((values if is_centred else values - zero) * scale).to(op.type.dtype).value


@define_pass
def factor_out_scales(module: ir.Operation) -> None:
    """Multiply stored integers, and apply their scales and zero points after the sum."""
    blocks = [function.entry_block for function in functions(module)]
    if not any(op.name == "graph.dequantize" for block in blocks for op in operations(block)):
        return

    def steady() -> Origins:
        return {value: found for function in functions(module) for value, found in steady_values(function).items()}

    rewrite(module, [pattern("dequantize")(partial(_to_unsigned, steady=steady()))], revisit=False)
    graph_cse(module)
    rewrite(module, [quantize_before_pooling])
    kept: set[ir.Value] = set()
    rule = partial(_factor_out, module=module, steady=steady(), kept=kept)
    rewrite(module, [pattern("matmul", "conv")(rule)], revisit=False)
    rewrite(
        module,
        [pattern("dequantize")(partial(_expand, kept=kept, is_asked=bool(get_attribute(module, "weights"))))],
        revisit=False,
    )
    graph_dce(module)
