"""Each graph op becomes one nest, views included. An op with no rule here stays, for a target's own kernel."""

from collections.abc import Callable, Iterable
from typing import Any

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import elementwise, graph, scalar
from aicomp.dialects.function import functions, operations, output_ports, set_results, size_arguments
from aicomp.dialects.graph import Op, broadcast_index
from aicomp.dialects.linalg import empty_tensor, write_nest
from aicomp.dialects.nest import Nest, Reduction, copy_nest, indirect
from aicomp.dialects.scalar import Scalar, guard, holds
from aicomp.dialects.types import Tensor, get_attribute, loop_index, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.views import VIEWS, source_index
from aicomp.passes.registry import define_pass, module_of, target_of
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Shape, Size, expr, unflatten
from aicomp.target import CpuTarget

Rule = Callable[..., Scalar | Reduction]
RULES: dict[str, Rule] = {}
SMALL_GROUP = 8  # Channels. Such groups share a vector, and with the window innermost so do neighbouring pixels.
SHORT_SCAN = 32  # As a nest, a scan does quadratic work; up to this length, vectors and fusion make up for it.


class Source:
    """An operand, which a rule reads by indexing."""

    def __init__(self, number: int, type: Tensor) -> None:
        self.number, self.shape, self.dtype = number, type.shape, type.dtype

    def __getitem__(self, index: Shape) -> Scalar:
        return scalar.load(self.number, self.dtype, index)

    def broadcast(self, index: Shape) -> Scalar:
        return self[broadcast_index(self.shape, index)]

    def padded(self, index: Shape, value: float) -> Scalar:
        margins = [margin for i, size in zip(index, self.shape, strict=True) for margin in (i, size - 1 - i)]
        return guard(holds(*margins), self[index], value)


def sources(types: Iterable[Tensor]) -> list[Source]:
    return [Source(number, type) for number, type in enumerate(types)]


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _with(index: Shape, axis: int, position: Expr) -> Shape:
    return (*index[:axis], position, *index[axis + 1 :])


def _inner_loops(op: Op, *extents: Size) -> tuple[Shape, Shape]:
    """The extents of a reduction's loops, and their index."""
    shape = tuple(map(expr, extents))
    return shape, loop_index(op.type.shape + shape)[op.type.rank :]


def _is_for_cpu(op: Op) -> bool:
    return isinstance(target_of(module_of(op.operation)), CpuTarget)


def _window(op: Op, index: Shape, offsets: Shape) -> Shape:
    axes = zip(index[-len(offsets) :], offsets, op["strides"], op["dilations"], op["low"], strict=True)
    return tuple(i * stride + offset * dilation - low for i, offset, stride, dilation, low in axes)


@lowers("full")
def _full(op: Op, index: Shape) -> Scalar:
    return scalar.constant(op["value"], op.type.dtype.widened).to(op.type.dtype)


@lowers("index")
def _index(op: Op, index: Shape) -> Scalar:
    return scalar.index(*op["map"].over(op.type.shape))


@lowers("unary", "binary")
def _function(op: Op, index: Shape, *sources: Source) -> Scalar:
    table = elementwise.UNARY if op.name == "unary" else elementwise.BINARY
    return table[op["fn"]].compute(*[source.broadcast(index) for source in sources])


@lowers("select")
def _select(op: Op, index: Shape, *sources: Source) -> Scalar:
    return scalar.select(*[source.broadcast(index) for source in sources])


@lowers("cast")
def _cast(op: Op, index: Shape, input: Source) -> Scalar:
    return input[index].to(op.type.dtype)


@lowers("quantize")
def _quantize(op: Op, index: Shape, *sources: Source) -> Scalar:
    value, factor, zero = (source.broadcast(index) for source in sources)
    steps = scalar.apply("math.roundeven", value * factor) + zero
    steps = scalar.select(steps > op["least"], steps, op["least"])
    steps = scalar.select(steps < op["greatest"], steps, op["greatest"])
    return Scalar("arith.fptosi", DType.int32, (steps,)).to(op.type.dtype)


@lowers("dequantize")
def _dequantize(op: Op, index: Shape, *sources: Source) -> Scalar:
    value, scale, zero = (source.broadcast(index) for source in sources)
    # Only a zero point that is a float may be taken out of a sum, which turns an infinite input into NaN.
    dtype = DType.float32 if value.dtype.is_float or zero.dtype.is_float else DType.int32
    return ((value.to(dtype) - zero.to(dtype)).to(DType.float32) * scale.to(DType.float32)).to(op.type.dtype)


@lowers("unpack")
def _unpack(op: Op, index: Shape, stored: Source) -> Scalar:
    if stored.dtype.bits == 8:
        return stored[index].to(op.type.dtype)
    position = index[op["axis"]]
    word = stored[_with(index, op["axis"], position // graph.NIBBLES)]
    return (word >> scalar.index(position % graph.NIBBLES * 4).to(DType.int32) & 15).to(op.type.dtype)


@lowers(*VIEWS)
def _view(op: Op, index: Shape, input: Source) -> Scalar:
    return input[source_index(op)]


@lowers("pad")
def _pad(op: Op, index: Shape, input: Source) -> Scalar:
    return input.padded(tuple(i - low for i, low in zip(index, op["low"], strict=True)), op["value"])


@lowers("concat")
def _concat(op: Op, index: Shape, *inputs: Source) -> Scalar:
    axis = op["dim"]

    def choose(parts: tuple[Source, ...], position: Expr) -> Scalar:
        if len(parts) == 1:
            return parts[0][_with(index, axis, position)]
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        beyond = position - sum((part.shape[axis] for part in first), start=ZERO)
        return guard(holds(beyond), choose(second, beyond), choose(first, position))

    return choose(inputs, index[axis])


@lowers("gather")
def _gather(op: Op, index: Shape, input: Source, indices: Source) -> Scalar:
    position = indices[index]
    valid = (position >= 0) & (position < scalar.index(input.shape[op["axis"]]))
    safe = scalar.check(valid, scalar.select(valid, position, 0), Status.INDEX_OUT_OF_RANGE)
    return scalar.load(input.number, input.dtype, _with(index, op["axis"], indirect(0)), safe)


@lowers("reduce")
def _reduce(op: Op, index: Shape, input: Source) -> Reduction:
    axes = sorted(op["axes"])
    shape, inner = _inner_loops(op, *[input.shape[axis] for axis in axes])
    for axis, position in zip(axes, inner, strict=True):
        index = _with(index, axis, position)
    return Reduction(shape, op["combiner"], input[index])


@lowers("scan")
def _scan(op: Op, index: Shape, input: Source) -> Reduction:
    axis, neutral = op["axis"], elementwise.identity(op["combiner"], input.dtype)
    shape, (earlier,) = _inner_loops(op, input.shape[axis])
    term = scalar.select(holds(index[axis] - earlier), input[_with(index, axis, earlier)], neutral)
    return Reduction(shape, op["combiner"], term)


@lowers("matmul")
def _matmul(op: Op, index: Shape, lhs: Source, rhs: Source) -> Reduction:
    (*batch, row, column), dtype = index, op.type.dtype
    shape, (depth,) = _inner_loops(op, lhs.shape[-1])
    term = lhs.broadcast((*batch, row, depth)).to(dtype) * rhs.broadcast((*batch, depth, column)).to(dtype)
    return Reduction(shape, "add", term)


@lowers("conv")
def _conv(op: Op, index: Shape, input: Source, weight: Source) -> Reduction:
    filters, depth, *window = weight.shape
    if depth != input.shape[1] and (SMALL_GROUP - depth).is_nonnegative() and _is_for_cpu(op):
        shape, (channel, *offsets) = _inner_loops(op, depth, *window)
    else:
        shape, (*offsets, channel) = _inner_loops(op, *window, depth)
    group = index[1] // (filters // (input.shape[1] // depth))
    pixel = input[(index[0], group * depth + channel, *_window(op, index, tuple(offsets)))]
    return Reduction(shape, "add", pixel.to(op.type.dtype) * weight[(index[1], channel, *offsets)].to(op.type.dtype))


@lowers("conv_filters")
def _conv_filters(op: Op, index: Shape, input: Source, gradient: Source) -> Reduction:
    (filter, channel, tap), (filters, depth, _), dtype = index, op.type.shape, op.type.dtype
    shape, (sample, *place) = _inner_loops(op, gradient.shape[0], *gradient.shape[2:])
    at = _window(op, tuple(place), unflatten(tap, tuple(map(expr, op["window"]))))
    pixel = input[(sample, filter // (filters // op["groups"]) * depth + channel, *at)]
    return Reduction(shape, "add", pixel.to(dtype) * gradient[(sample, filter, *place)].to(dtype))


@lowers("pool")
def _pool(op: Op, index: Shape, input: Source) -> Reduction:
    shape, offsets = _inner_loops(op, *op["window"])
    at = (*index[: -len(offsets)], *_window(op, index, offsets))
    return Reduction(shape, op["combiner"], input.padded(at, elementwise.identity(op["combiner"], input.dtype).data))


def _pad_apart(op: Op) -> Op:
    """A convolution's padding becomes an op of its own, which leaves the contraction's loops free of tests."""
    source, other = (type_of(operand).shape for operand in op.operands)
    places, window = (op.type.shape, other[2:]) if op.name == "conv" else (other, op["window"])
    last = _window(op, tuple(size - 1 for size in places), tuple(expr(size) - 1 for size in window))
    if not any(op["low"]) and all(
        (size - 1 - end).is_nonnegative() for size, end in zip(source[2:], last, strict=True)
    ):
        return op
    shape = (*source[:2], *[end + 1 + low for end, low in zip(last, op["low"], strict=True)])
    padding = graph.pad(op.input, (0, 0, *op["low"]), 0, shape)
    unpadded = op.rebuild(padding, op.operands[1], low=[0] * len(last))
    op.result.replace_all_uses_with(unpadded)
    op.operation.erase()
    return Op(unpadded.owner.operation)


def _is_long_scan(op: Op) -> bool:
    return op.name == "scan" and not (SHORT_SCAN - op.type.shape[op["axis"]]).is_nonnegative()


def _lower(op: Op, sizes: list[ir.Value]) -> None:
    types = tuple(map(type_of, op.operands))
    result = RULES[op.name](op, op.type.index, *sources(types))
    if isinstance(result, Scalar):
        nest = Nest(op.type, types, result)
    elif all(extent == 1 for extent in result.shape):
        nest = Nest(op.type, types, result.term)
    else:
        nest = Nest(op.type, types, scalar.total(op.type.dtype), result)
    marks: dict[str, Any] = {"inline": True} if op.name in ("dequantize", "unpack") else {}
    if nest.reduction and (reach := get_attribute(op.operation, "reach")):
        marks["reach"] = reach
    with ir.InsertionPoint(op.operation), op.operation.location:
        op.result.replace_all_uses_with(write_nest(nest, op.operands, sizes, **marks).result)
    op.operation.erase()


def _separate_results(function: func.FuncOp) -> None:
    """Each result has a buffer of its own to be written to. An empty one needs no kernel."""
    results, written, sizes = output_ports(function), set(function.arguments), size_arguments(function)
    with ir.InsertionPoint.at_block_terminator(function.entry_block):
        for number, (value, port) in enumerate(results):
            if not port.type.size:
                results[number] = empty_tensor(port.type, sizes), port
            elif value in written:
                results[number] = write_nest(copy_nest(port.type), [value], sizes).result, port
            written.add(value)
    set_results(function, results)
    graph_dce(function.operation.parent)


@define_pass
def graph_to_linalg(module: ir.Operation) -> None:
    """Lower graph ops to linalg.generic ops on tensors."""
    is_cpu = isinstance(target_of(module), CpuTarget)
    for function in functions(module):
        block, sizes = function.entry_block, size_arguments(function)
        _separate_results(function)
        for operation in operations(block):
            if operation.name in ("graph.conv", "graph.conv_filters"):
                with ir.InsertionPoint(operation), operation.location:
                    _pad_apart(Op(operation))
        for operation in operations(block):
            if (
                graph.is_graph_op(operation)
                and (op := Op(operation)).name in RULES
                and not (is_cpu and _is_long_scan(op))
            ):
                _lower(op, sizes)
