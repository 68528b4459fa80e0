"""Builders and the verifier of the graph dialect, whose ops graph.mlir describes.

An op is declared by the function that gives its result's type and refuses wrong operands. Calling it builds
the op at the current insertion point, and `verify` runs it again on an op that is already there. The
parameters `shape` and `dtype` live in the result's type; the others are attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, wraps
from typing import Any

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.context import IRError
from aicomp.dialects.types import IndexMap, Tensor, from_attribute, loop_index, tensor, to_attribute, to_size, type_of
from aicomp.dtypes import DType
from aicomp.errors import CompileError
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Size, expr, product

_RULES: dict[str, Callable[..., Tensor]] = {}
_PARAMETERS: dict[str, list[str]] = {}
Integers = Sequence[int]
NIBBLES = 8  # The 4-bit values in an int32.


class Op:
    """A graph op in the IR. `op["axis"]` is a parameter."""

    def __init__(self, operation: ir.Operation) -> None:
        self.operation, self.result = operation, operation.results[0]
        self.name: str = operation.name.partition(".")[2]
        self.operands: list[ir.Value] = list(operation.operands)

    @cached_property
    def type(self) -> Tensor:
        return type_of(self.result)

    @property
    def input(self) -> ir.Value:
        return self.operands[0]

    def __getitem__(self, name: str) -> Any:
        if name in ("shape", "dtype"):
            return getattr(self.type, name)
        value = from_attribute(self.operation.attributes[name])
        return tuple(map(to_size, value)) if name == "low" and self.name == "pad" else value

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: self[name] for name in _PARAMETERS[self.name][len(self.operands) :]}

    def rebuild(self, *operands: ir.Value, **changes: Any) -> ir.Value:
        """The same op on other operands."""
        if self.name == "concat":
            return concat(operands, self["dim"])
        return _build(self.name, operands, self.parameters | changes)


def is_graph_op(operation: ir.Operation) -> bool:
    return bool(operation.name.startswith("graph.") or operation.name == "tensor.concat")


def producer(value: ir.Value, *names: str) -> Op | None:
    """The graph op that gives the value, if it has one of the names."""
    if isinstance(value, ir.OpResult) and is_graph_op(owner := value.owner.operation):
        return op if (op := Op(owner)).name in names or not names else None
    return None


def verify(operation: ir.Operation) -> None:
    op = Op(operation)
    try:
        types = [type_of(operand) for operand in op.operands]
        expected = _concatenated(types, op["dim"]) if op.name == "concat" else _RULES[op.name](*types, **op.parameters)
        _require(expected == op.type, f"gives {expected}, but its type says {op.type}")
    except CompileError as error:
        raise IRError(operation, str(error)) from None
    except (TypeError, AttributeError, LookupError) as error:
        raise IRError(operation, f"has an attribute of the wrong kind: {error}") from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise CompileError(message)


def _build(name: str, operands: Sequence[ir.Value], parameters: dict[str, Any]) -> ir.Value:
    try:
        result = _RULES[name](*map(type_of, operands), **parameters)
    except CompileError as error:
        raise CompileError(f"graph.{name} {error}") from None
    attributes = {key: to_attribute(value) for key, value in parameters.items() if key not in ("shape", "dtype")}
    return ir.Operation.create(f"graph.{name}", [result.to_ir()], list(operands), attributes).result


def _op(rule: Callable[..., Tensor]) -> Callable[..., ir.Value]:
    name, signature = rule.__name__, inspect.signature(rule).parameters
    _RULES[name], _PARAMETERS[name] = rule, list(signature)
    arity = sum(parameter.annotation == "Tensor" for parameter in signature.values())

    @wraps(rule)
    def build(*args: Any, **kwargs: Any) -> ir.Value:
        return _build(name, args[:arity], dict(zip(_PARAMETERS[name][arity:], args[arity:], strict=False)) | kwargs)

    return build


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}
        _require(len(sizes) <= 1, f"cannot broadcast the shapes {[list(shape) for shape in shapes]}")
        result.append(sizes.pop() if sizes else ONE)
    return tuple(result)


def broadcast_index(shape: Shape, index: Shape) -> Shape:
    """Where an operand of that shape is read for the result's element at the index."""
    return tuple(ZERO if size == 1 else i for size, i in zip(shape, index[len(index) - len(shape) :], strict=True))


def _require_axes(input: Tensor, axes: Integers) -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < input.rank for axis in axes)
    _require(valid, f"needs distinct axes of {input}, not {list(axes)}")


def _require_one_dtype(*operands: Tensor) -> None:
    _require(len({operand.dtype for operand in operands}) == 1, f"needs operands of one type, not {list(operands)}")


def _product_dtype(lhs: Tensor, rhs: Tensor) -> DType:
    if (lhs.dtype, rhs.dtype) == (DType.uint8, DType.int8):
        return DType.int32
    _require_one_dtype(lhs, rhs)
    return lhs.dtype.widened


def _require_wide(input: Tensor) -> None:
    _require(input.dtype == input.dtype.widened, f"needs {input} to be cast to float32 first")


def _require_combiner(input: Tensor, combiner: str) -> None:
    _require(combiner in elementwise.COMBINERS, f"has no combiner {combiner!r}")
    _require_wide(input)


def _require_windows(rank: int, *options: Integers, low: Integers) -> None:
    valid = all(len(option) == rank for option in (*options, low)) and all(min(o, default=1) > 0 for o in options)
    _require(valid, f"needs a padding, and a positive size, stride and dilation, for each of {rank} axes")


def _function_type(table: dict[str, elementwise.Function], fn: str, *operands: Tensor) -> Tensor:
    _require_one_dtype(*operands)
    _require_wide(operands[0])
    _require(fn in table and table[fn].accepts(operands[0].dtype), f"has no function {fn!r} of {operands[0].dtype!r}")
    dtype = table[fn].compute(*[scalar.total(operand.dtype) for operand in operands]).dtype
    return Tensor(broadcast_shapes(*(operand.shape for operand in operands)), dtype)


@_op
def full(value: float, shape: Iterable[Size], dtype: DType) -> Tensor:
    _require(isinstance(value, (int, float) if dtype.is_float else int), f"cannot hold {value!r} in {dtype!r}")
    return tensor(shape, dtype)


@_op
def index(map: IndexMap, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, DType.int64)
    _require((map.rank, len(map.results)) == (result.rank, 1), f"needs a map from {result.rank} axes to one value")
    return result


@_op
def unary(input: Tensor, fn: str) -> Tensor:
    return _function_type(elementwise.UNARY, fn, input)


@_op
def binary(lhs: Tensor, rhs: Tensor, fn: str) -> Tensor:
    return _function_type(elementwise.BINARY, fn, lhs, rhs)


@_op
def select(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    _require(condition.dtype == DType.bool, f"needs a bool condition, not {condition}")
    _require_one_dtype(lhs, rhs)
    return Tensor(broadcast_shapes(condition.shape, lhs.shape, rhs.shape), lhs.dtype)


@_op
def cast(input: Tensor, dtype: DType) -> Tensor:
    return Tensor(input.shape, dtype)


@_op
def quantize(input: Tensor, factor: Tensor, zero: Tensor, least: int, greatest: int, dtype: DType) -> Tensor:
    _require({input.dtype, factor.dtype, zero.dtype} == {DType.float32}, "needs float32 operands")
    fits = not dtype.is_float and dtype.limits[0] <= least <= greatest <= dtype.limits[1]
    _require(fits and max(-least, greatest) <= 1 << 24, f"cannot give {least} to {greatest} exactly as {dtype!r}")
    return Tensor(broadcast_shapes(input.shape, factor.shape, zero.shape), dtype)


@_op
def dequantize(values: Tensor, scale: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    fits = broadcast_shapes(values.shape, scale.shape, zero.shape) == values.shape
    _require(fits and dtype.bits > 8, f"cannot make {dtype!r} of {values} with {scale} and {zero}")
    return Tensor(values.shape, dtype)


@_op
def unpack(stored: Tensor, axis: int, dtype: DType) -> Tensor:
    _require_axes(stored, [axis])
    count = {DType.uint8: 1, DType.int8: 1, DType.int32: NIBBLES}.get(stored.dtype, 0)
    _require(count and dtype.is_float, f"cannot make {dtype!r} of {stored}")
    return tensor((size * (count if number == axis else 1) for number, size in enumerate(stored.shape)), dtype)


@_op
def reshape(input: Tensor, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, input.dtype)
    excess = result.size - input.size  # Sizes with divisions in them may be equal for reasons that only a guard knows.
    _require(not excess or not excess.is_constant, f"cannot reshape {input} to {list(result.shape)}")
    return result


@_op
def transpose(input: Tensor, permutation: Integers) -> Tensor:
    _require(sorted(permutation) == list(range(input.rank)), f"needs a permutation of the axes of {input}")
    return tensor((input.shape[axis] for axis in permutation), input.dtype)


@_op
def view(input: Tensor, map: IndexMap, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, input.dtype)
    _require((map.rank, len(map.results)) == (result.rank, input.rank), f"needs a map from {result} to {input}")
    for corner in (result.rank * [ZERO], [size - 1 for size in result.shape]) if result.size else ():
        for position, size in zip(map.results, input.shape, strict=True):
            reached = position.substitute({v: corner[v.number] for v in position.variables if v.kind != "s"})
            outside = (-reached - 1).is_nonnegative() or (reached - size).is_nonnegative()
            _require(not outside, f"reads position {reached} of an axis of size {size}")
    return result


@_op
def pad(input: Tensor, low: Sequence[Size], value: float, shape: Iterable[Size]) -> Tensor:
    result = _RULES["full"](value, shape, input.dtype)
    _require(len(low) == result.rank == input.rank, f"needs a padding for each axis of {input}")
    return result


@_op
def reduce(input: Tensor, combiner: str, axes: Integers) -> Tensor:
    _require_axes(input, axes)
    _require_combiner(input, combiner)
    return tensor((1 if axis in axes else size for axis, size in enumerate(input.shape)), input.dtype)


@_op
def scan(input: Tensor, combiner: str, axis: int) -> Tensor:
    _require_axes(input, [axis])
    _require_combiner(input, combiner)
    return input


@_op
def sort(input: Tensor, axis: int, descending: bool, shape: Iterable[Size]) -> Tensor:
    result = tensor(shape, DType.int64)
    _require_axes(input, [axis])
    _require_wide(input)
    fits = result.rank == input.rank and all(result.shape[a] == input.shape[a] for a in range(input.rank) if a != axis)
    _require(
        fits and not (result.shape[axis] - input.shape[axis] - 1).is_nonnegative(), f"cannot sort {input} to {result}"
    )
    return result


@_op
def matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    dtype = _product_dtype(lhs, rhs)
    _require(min(lhs.rank, rhs.rank) >= 2 and lhs.shape[-1] == rhs.shape[-2], f"cannot multiply {lhs} by {rhs}")
    return Tensor((*broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), lhs.shape[-2], rhs.shape[-1]), dtype)


@_op
def sparse_matmul(input: Tensor, values: Tensor, columns: Tensor, starts: Tensor, bias: Tensor, tile: Any) -> Tensor:
    outputs, blocks = (starts.size - 1) * tile["outputs"], (columns.size, tile["outputs"] * tile["inputs"])
    fits = (input.rank, bias.rank, input.dtype, bias.dtype) == (2, 1, DType.float32, DType.float32)
    fits = fits and int(bias.size) <= int(outputs) and int(input.shape[1] * outputs) <= int(values.size)
    _require(fits and values == tensor(blocks, DType.float32), f"cannot multiply {input} by {values} and add {bias}")
    return Tensor((input.shape[0], bias.size), DType.float32)


@_op
def conv(
    input: Tensor, weight: Tensor, strides: Integers, low: Integers, dilations: Integers, shape: Iterable[Size]
) -> Tensor:
    result = tensor(shape, _product_dtype(input, weight))
    _require(input.rank == weight.rank == result.rank >= 3, f"cannot convolve {input} with {weight} to {result}")
    _require_windows(input.rank - 2, strides, dilations, low=low)
    groups = input.shape[1] // weight.shape[1]
    fits = groups * weight.shape[1] == input.shape[1] and weight.shape[0] % groups == 0
    _require(fits and result.shape[:2] == (input.shape[0], weight.shape[0]), f"cannot convolve {input} with {weight}")
    return result


@_op
def conv_filters(
    input: Tensor,
    gradient: Tensor,
    window: Integers,
    strides: Integers,
    low: Integers,
    dilations: Integers,
    groups: int,
) -> Tensor:
    _require_one_dtype(input, gradient)
    fits = input.rank == gradient.rank >= 3 and input.shape[0] == gradient.shape[0] and groups > 0
    _require(
        fits and not input.shape[1] % groups and not gradient.shape[1] % groups, f"cannot pair {input} with {gradient}"
    )
    _require_windows(input.rank - 2, window, strides, dilations, low=low)
    return tensor((gradient.shape[1], input.shape[1] // groups, product(window)), input.dtype.widened)


@_op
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
    _require(fits, f"cannot pool {input} to {result}")
    return result


@_op
def normalize(input: Tensor, axes: Integers, epsilon: float, centered: bool) -> Tensor:
    _require_axes(input, axes)
    return _function_type(elementwise.UNARY, "rsqrt", input)


@_op
def softmax(input: Tensor, axis: int) -> Tensor:
    _require_axes(input, [axis])
    return _function_type(elementwise.UNARY, "exp", input)


@_op
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, causal: bool) -> Tensor:
    _require_one_dtype(query, key, value)
    _require(query.dtype.is_float and mask.dtype == query.dtype.widened, f"cannot mask {query} with {mask}")
    _require(query.rank == key.rank == value.rank == 4, "needs [batch, heads, tokens, features] operands")
    batch, heads, tokens, features = query.shape
    fits = key.shape[:3] == value.shape[:3] and key.shape[::3] == (batch, features) and heads % key.shape[1] == 0
    scores = (batch, heads, tokens, key.shape[2])
    _require(fits and broadcast_shapes(scores, mask.shape) == scores, f"cannot attend {[query, key, value, mask]}")
    return Tensor((batch, heads, tokens, value.shape[3]), query.dtype.widened)


def _require_indices(input: Tensor, indices: Tensor, axis: int) -> None:
    _require_axes(input, [axis])
    fits = indices.rank == input.rank and not any(
        (indices.shape[other] - input.shape[other] - 1).is_nonnegative() for other in range(input.rank) if other != axis
    )
    _require(fits and indices.dtype == DType.int64, f"cannot index axis {axis} of {input} with {indices}")
    _require(input.shape[axis] or not indices.size, f"cannot index an empty axis of {input}")


@_op
def gather(input: Tensor, indices: Tensor, axis: int) -> Tensor:
    _require_indices(input, indices, axis)
    return Tensor(indices.shape, input.dtype)


@_op
def scatter(
    input: Tensor, indices: Tensor, updates: Tensor, combiner: str, axis: int, shape: Iterable[Size] | None = None
) -> Tensor:
    if shape is not None and input.size == 1:  # On the CPU, one number may stand for a tensor that is full of it.
        input = tensor(shape, input.dtype)
    _require_indices(input, Tensor(updates.shape, indices.dtype), axis)
    fits = updates == Tensor(broadcast_shapes(indices.shape, updates.shape), input.dtype)
    _require(fits, f"cannot scatter {updates} by {indices} into {input}")
    if combiner != "replace":
        _require_combiner(input, combiner)
    return input


@_op
def update(input: Tensor, indices: Tensor, updates: Tensor, combiner: str, axis: int, map: IndexMap) -> Tensor:
    _require_axes(updates, [axis])
    _require((map.rank, len(map.results)) == (updates.rank, input.rank), f"needs a map from {updates} to {input}")
    fits = updates == Tensor(broadcast_shapes(indices.shape, updates.shape), input.dtype)
    _require(fits and indices.dtype == DType.int64, f"cannot update {input} with {updates} by {indices}")
    if combiner != "replace":
        _require_combiner(input, combiner)
    return input


def _concatenated(inputs: Sequence[Tensor], axis: int) -> Tensor:
    _require_one_dtype(*inputs)
    _require_axes(inputs[0], [axis])
    others = {(input.shape[:axis], input.shape[axis + 1 :]) for input in inputs}
    _require(len(others) == 1, f"cannot concatenate {list(inputs)} along axis {axis}")
    before, after = others.pop()
    return tensor((*before, sum(input.shape[axis] for input in inputs), *after), inputs[0].dtype)


def concat(inputs: Sequence[ir.Value], axis: int) -> ir.Value:
    result = _concatenated([type_of(input) for input in inputs], axis)
    return ir.Operation.create("tensor.concat", [result.to_ir()], list(inputs), {"dim": to_attribute(axis)}).result


def reindex(input: ir.Value, shape: Iterable[Size], at: Callable[..., Iterable[Size]]) -> ir.Value:
    """The view whose element `i` is `input[at(*i)]`."""
    sizes = tuple(map(expr, shape))
    return view(input, IndexMap(tuple(map(expr, at(*loop_index(sizes)))), len(sizes)), sizes)


def broadcast(input: ir.Value, shape: Iterable[Size]) -> ir.Value:
    source, sizes = type_of(input).shape, tuple(map(expr, shape))
    _require(broadcast_shapes(source, sizes) == sizes, f"cannot broadcast {list(source)} to {list(sizes)}")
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
