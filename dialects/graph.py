"""The ops of the graph dialect, which graph.mlir describes. Each function is its op's builder and verifier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.cells import CELLS
from aicomp.dialects.op import RULES, declare, require, require_axes, require_one_dtype
from aicomp.dialects.op import Op as Op
from aicomp.dialects.op import concat as concat
from aicomp.dialects.op import is_graph_op as is_graph_op
from aicomp.dialects.op import producer as producer
from aicomp.dialects.op import verify as verify
from aicomp.dialects.types import IndexMap, Tensor, loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Size, ceil_divide, expr, product

Integers = Sequence[int]
RECURRENT_BLOCK = 16  # Hidden units: a whole number of vectors on each processor.
NIBBLES = 8  # The 4-bit values in an int32.


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}
        require(len(sizes) <= 1, f"cannot broadcast the shapes {[list(shape) for shape in shapes]}")
        result.append(sizes.pop() if sizes else ONE)
    return tuple(result)


def broadcast_index(shape: Shape, index: Shape) -> Shape:
    """Where an operand of that shape is read for the result's element at the index."""
    return tuple(ZERO if size == 1 else i for size, i in zip(shape, index[len(index) - len(shape) :], strict=True))


def _product_dtype(lhs: Tensor, rhs: Tensor) -> DType:
    if (lhs.dtype, rhs.dtype) == (DType.uint8, DType.int8):
        return DType.int32
    require_one_dtype(lhs, rhs)
    return lhs.dtype.widened


def _require_wide(input: Tensor) -> None:
    require(input.dtype == input.dtype.widened, f"needs {input} to be cast to float32 first")


def _require_combiner(input: Tensor, combiner: str) -> None:
    require(combiner in elementwise.COMBINERS, f"has no combiner {combiner!r}")
    _require_wide(input)


def _require_windows(rank: int, *options: Integers, low: Integers) -> None:
    valid = all(len(option) == rank for option in (*options, low)) and all(min(o, default=1) > 0 for o in options)
    require(valid, f"needs a padding, and a positive size, stride and dilation, for each of {rank} axes")


def _function_type(table: dict[str, elementwise.Function], fn: str, *operands: Tensor) -> Tensor:
    require_one_dtype(*operands)
    _require_wide(operands[0])
    require(fn in table and table[fn].accepts(operands[0].dtype), f"has no function {fn!r} of {operands[0].dtype!r}")
    dtype = table[fn].compute(*[scalar.total(operand.dtype) for operand in operands]).dtype
    return Tensor(broadcast_shapes(*(operand.shape for operand in operands)), dtype)


@declare
def full(value: float, shape: Iterable[Size], dtype: DType) -> Tensor:
    require(isinstance(value, (int, float) if dtype.is_float else int), f"cannot hold {value!r} in {dtype!r}")
    return tensor(shape, dtype)


@declare
def index(map: IndexMap, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, DType.int64)
    require((map.rank, len(map.results)) == (result.rank, 1), f"needs a map from {result.rank} axes to one value")
    return result


@declare
def unary(input: Tensor, fn: str) -> Tensor:
    return _function_type(elementwise.UNARY, fn, input)


@declare
def binary(lhs: Tensor, rhs: Tensor, fn: str) -> Tensor:
    return _function_type(elementwise.BINARY, fn, lhs, rhs)


@declare
def select(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    require(condition.dtype == DType.bool, f"needs a bool condition, not {condition}")
    require_one_dtype(lhs, rhs)
    return Tensor(broadcast_shapes(condition.shape, lhs.shape, rhs.shape), lhs.dtype)


@declare
def cast(input: Tensor, dtype: DType) -> Tensor:
    return Tensor(input.shape, dtype)


@declare
def quantize(input: Tensor, factor: Tensor, zero: Tensor, least: int, greatest: int, dtype: DType) -> Tensor:
    require({input.dtype, factor.dtype, zero.dtype} == {DType.float32}, "needs float32 operands")
    fits = not dtype.is_float and dtype.limits[0] <= least <= greatest <= dtype.limits[1]
    require(fits and max(-least, greatest) <= 1 << 24, f"cannot give {least} to {greatest} exactly as {dtype!r}")
    return Tensor(broadcast_shapes(input.shape, factor.shape, zero.shape), dtype)


@declare
def dequantize(values: Tensor, scale: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    fits = broadcast_shapes(values.shape, scale.shape, zero.shape) == values.shape
    require(fits and dtype.bits > 8, f"cannot make {dtype!r} of {values} with {scale} and {zero}")
    return Tensor(values.shape, dtype)


@declare
def unpack(stored: Tensor, axis: int, dtype: DType) -> Tensor:
    require_axes(stored, [axis])
    count = {DType.uint8: 1, DType.int8: 1, DType.int32: NIBBLES}.get(stored.dtype, 0)
    require(count and dtype.is_float, f"cannot make {dtype!r} of {stored}")
    return tensor((size * (count if number == axis else 1) for number, size in enumerate(stored.shape)), dtype)


@declare
def reshape(input: Tensor, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, input.dtype)
    excess = result.size - input.size  # Sizes with divisions in them may be equal for reasons that only a guard knows.
    require(not excess or not excess.is_constant, f"cannot reshape {input} to {list(result.shape)}")
    return result


@declare
def transpose(input: Tensor, permutation: Integers) -> Tensor:
    require(sorted(permutation) == list(range(input.rank)), f"needs a permutation of the axes of {input}")
    return tensor((input.shape[axis] for axis in permutation), input.dtype)


@declare
def view(input: Tensor, map: IndexMap, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, input.dtype)
    require((map.rank, len(map.results)) == (result.rank, input.rank), f"needs a map from {result} to {input}")
    for corner in (result.rank * [ZERO], [size - 1 for size in result.shape]) if result.size else ():
        for position, size in zip(map.results, input.shape, strict=True):
            reached = position.substitute({v: corner[v.number] for v in position.variables if v.kind != "s"})
            outside = (-reached - 1).is_nonnegative() or (reached - size).is_nonnegative()
            require(not outside, f"reads position {reached} of an axis of size {size}")
    return result


@declare
def pad(input: Tensor, low: Sequence[Size], value: float, shape: Iterable[Size]) -> Tensor:
    result = RULES["full"](value, shape, input.dtype)
    require(len(low) == result.rank == input.rank, f"needs a padding for each axis of {input}")
    return result


@declare
def reduce(input: Tensor, combiner: str, axes: Integers) -> Tensor:
    require_axes(input, axes)
    _require_combiner(input, combiner)
    return tensor((1 if axis in axes else size for axis, size in enumerate(input.shape)), input.dtype)


@declare
def scan(input: Tensor, combiner: str, axis: int) -> Tensor:
    require_axes(input, [axis])
    _require_combiner(input, combiner)
    return input


@declare
def sort(input: Tensor, axis: int, descending: bool, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, DType.int64)
    require_axes(input, [axis])
    _require_wide(input)
    fits = result.rank == input.rank and all(result.shape[a] == input.shape[a] for a in range(input.rank) if a != axis)
    require(
        fits and not (result.shape[axis] - input.shape[axis] - 1).is_nonnegative(), f"cannot sort {input} to {result}"
    )
    return result


@declare
def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    dtype = _product_dtype(lhs, rhs)
    require(min(lhs.rank, rhs.rank) >= 2 and lhs.shape[-1] == rhs.shape[-2], f"cannot multiply {lhs} by {rhs}")
    return Tensor((*broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), lhs.shape[-2], rhs.shape[-1]), dtype)


@declare
def sparse_matmul(input: Tensor, values: Tensor, columns: Tensor, starts: Tensor, bias: Tensor, tile: Any) -> Tensor:
    outputs, blocks = (starts.size - 1) * tile["outputs"], (columns.size, tile["outputs"] * tile["inputs"])
    fits = (input.rank, bias.rank, input.dtype, bias.dtype) == (2, 1, DType.float32, DType.float32)
    fits = fits and int(bias.size) <= int(outputs) and int(input.shape[1] * outputs) <= int(values.size)
    require(fits and values == tensor(blocks, DType.float32), f"cannot multiply {input} by {values} and add {bias}")
    return Tensor((input.shape[0], bias.size), DType.float32)


@declare
def grouped_matmul(input: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    require(input.dtype == weights.dtype.widened and input.dtype.is_float, f"cannot multiply {input} by {weights}")
    fits = (input.rank, weights.rank) == (2, 3) and all(size.is_constant and size != 0 for size in weights.shape)
    fits = fits and ends.shape == weights.shape[:1] and ends.dtype in (DType.int32, DType.int64)
    require(fits and input.shape[1] == weights.shape[1 + transposed], f"cannot multiply {input} by {weights} in {ends}")
    return Tensor((input.shape[0], weights.shape[2 - transposed]), input.dtype)


@declare
def recurrence(projected: Tensor, weights: Tensor, bias: Tensor, first: Tensor, cell: str) -> Tensor:
    require(cell in CELLS, f"has no cell {cell!r}")
    require_one_dtype(projected, weights, bias, first)
    require(projected.rank == first.rank == 3, f"cannot step from {first} by {projected}")
    (gates, states, _), (steps, batch, _), size = CELLS[cell], projected.shape, first.shape[2]
    blocks = (ceil_divide(size, RECURRENT_BLOCK), size, gates, RECURRENT_BLOCK)
    expected: Any = ((steps, batch, gates * size), blocks, (gates * size,), (states, batch, size))
    operands = (projected, weights, bias, first)
    fits = tuple(operand.shape for operand in operands) == expected and first.dtype in (DType.float32, DType.float64)
    require(fits and size.is_constant, f"cannot run a cell {cell!r} on {list(operands)}")
    return Tensor((steps + states, batch, size), first.dtype)


@declare
def conv(
    input: Tensor, weight: Tensor, strides: Integers, low: Integers, dilations: Integers, shape: Iterable[Size]
) -> Tensor:
    result = tensor(shape, _product_dtype(input, weight))
    require(input.rank == weight.rank == result.rank >= 3, f"cannot convolve {input} with {weight} to {result}")
    _require_windows(input.rank - 2, strides, dilations, low=low)
    groups = input.shape[1] // weight.shape[1]
    fits = groups * weight.shape[1] == input.shape[1] and weight.shape[0] % groups == 0
    require(fits and result.shape[:2] == (input.shape[0], weight.shape[0]), f"cannot convolve {input} with {weight}")
    return result


@declare
def conv_filters(
    input: Tensor,
    gradient: Tensor,
    window: Integers,
    strides: Integers,
    low: Integers,
    dilations: Integers,
    groups: int,
) -> Tensor:
    require_one_dtype(input, gradient)
    fits = input.rank == gradient.rank >= 3 and input.shape[0] == gradient.shape[0] and groups > 0
    require(
        fits and not input.shape[1] % groups and not gradient.shape[1] % groups, f"cannot pair {input} with {gradient}"
    )
    _require_windows(input.rank - 2, window, strides, dilations, low=low)
    return tensor((gradient.shape[1], input.shape[1] // groups, product(window)), input.dtype.widened)


@declare
def pool(
    input: Tensor,
    combiner: str,
    window: Integers,
    strides: Integers,
    low: Integers,
    dilations: Integers,
    shape: Iterable[Size],
) -> Tensor:
    result, kept = tensor(shape, input.dtype), input.rank - len(window)
    _require_combiner(input, combiner)
    _require_windows(len(window), window, strides, dilations, low=low)
    fits = kept >= 0 and result.rank == input.rank and result.shape[:kept] == input.shape[:kept]
    require(fits, f"cannot pool {input} to {result}")
    return result


@declare
def normalize(input: Tensor, axes: Integers, epsilon: float, centered: bool) -> Tensor:
    require_axes(input, axes)
    return _function_type(elementwise.UNARY, "rsqrt", input)


@declare
def softmax(input: Tensor, axis: int) -> Tensor:
    require_axes(input, [axis])
    return _function_type(elementwise.UNARY, "exp", input)


@declare
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, causal: bool) -> Tensor:
    require_one_dtype(query, key, value)
    require(query.dtype.is_float and mask.dtype == query.dtype.widened, f"cannot mask {query} with {mask}")
    require(query.rank == key.rank == value.rank == 4, "needs [batch, heads, tokens, features] operands")
    batch, heads, tokens, features = query.shape
    fits = key.shape[:3] == value.shape[:3] and key.shape[::3] == (batch, features) and heads % key.shape[1] == 0
    scores = (batch, heads, tokens, key.shape[2])
    require(fits and broadcast_shapes(scores, mask.shape) == scores, f"cannot attend {[query, key, value, mask]}")
    return Tensor((batch, heads, tokens, value.shape[3]), query.dtype.widened)


def _require_indices(input: Tensor, indices: Tensor, axis: int) -> None:
    require_axes(input, [axis])
    fits = indices.rank == input.rank and not any(
        (indices.shape[other] - input.shape[other] - 1).is_nonnegative() for other in range(input.rank) if other != axis
    )
    require(fits and indices.dtype == DType.int64, f"cannot index axis {axis} of {input} with {indices}")
    require(input.shape[axis] or not indices.size, f"cannot index an empty axis of {input}")


@declare
def gather(input: Tensor, indices: Tensor, axis: int) -> Tensor:
    _require_indices(input, indices, axis)
    return Tensor(indices.shape, input.dtype)


@declare
def scatter(
    input: Tensor, indices: Tensor, updates: Tensor, combiner: str, axis: int, shape: Iterable[Size] | None = None
) -> Tensor:
    if shape is not None and input.size == 1:  # On the CPU, one number may stand for a tensor that is full of it.
        input = tensor(shape, input.dtype)
    _require_indices(input, Tensor(updates.shape, indices.dtype), axis)
    fits = updates == Tensor(broadcast_shapes(indices.shape, updates.shape), input.dtype)
    require(fits, f"cannot scatter {updates} by {indices} into {input}")
    if combiner != "replace":
        _require_combiner(input, combiner)
    return input


@declare
def update(input: Tensor, indices: Tensor, updates: Tensor, combiner: str, axis: int, map: IndexMap) -> Tensor:
    require_axes(updates, [axis])
    require((map.rank, len(map.results)) == (updates.rank, input.rank), f"needs a map from {updates} to {input}")
    fits = updates == Tensor(broadcast_shapes(indices.shape, updates.shape), input.dtype)
    require(fits and indices.dtype == DType.int64, f"cannot update {input} with {updates} by {indices}")
    if combiner != "replace":
        _require_combiner(input, combiner)
    return input


def reindex(input: ir.Value, shape: Iterable[Size], at: Callable[..., Iterable[Size]]) -> ir.Value:
    """The view whose element `i` is `input[at(*i)]`."""
    sizes = tuple(map(expr, shape))
    return view(input, IndexMap(tuple(map(expr, at(*loop_index(sizes)))), len(sizes)), sizes)


def broadcast(input: ir.Value, shape: Iterable[Size]) -> ir.Value:
    source, sizes = type_of(input).shape, tuple(map(expr, shape))
    require(broadcast_shapes(source, sizes) == sizes, f"cannot broadcast {list(source)} to {list(sizes)}")
    return input if source == sizes else reindex(input, sizes, lambda *i: broadcast_index(source, i))


def indices(shape: Iterable[Size], at: Callable[..., Size]) -> ir.Value:
    """The int64 tensor whose element `i` is `at(*i)`."""
    sizes = tuple(map(expr, shape))
    return index(IndexMap((expr(at(*loop_index(sizes))),), len(sizes)), sizes)


def number(value: float | Expr, dtype: DType) -> ir.Value:
    """A number or a size, as a tensor of rank 0."""
    if isinstance(value, Expr) and not value.is_constant:
        return cast(indices((), lambda: value), dtype)
    return full(scalar.constant(int(value) if isinstance(value, Expr) else value, dtype).data, (), dtype)


def mean(input: ir.Value, axes: Integers) -> ir.Value:
    source = type_of(input)
    return binary(reduce(input, "add", axes), number(product(source.shape[axis] for axis in axes), source.dtype), "div")
