"""Tests at run time that Winograd's algorithm is nearly as accurate, on this image, as a direct convolution.

A direct result's rounding error is in proportion to what is in its window, and to its bias. Winograd's is in proportion
to what is in its whole tile. So a result that has far larger inputs nearby than in its own window, as at the edge of
padding or of a mask, is swamped, and a normalisation would magnify that. An infinity would spread in the same way.

    energy[pixel]    the sum over channels of (input * the typical weight for that channel) ** 2
    margin[result]   limit ** 2 * (the energy in its window + the typical bias ** 2) - the energy nearby

A more accurate algorithm has a higher limit, and each group of channels its own margins. A result is trusted if its
margin is finite and not negative.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.array import Array, full
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.types import loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.symbolic import Expr, expr, product

MAX_GROWTH = 200.0  # Of errors, by the algorithm and the contrast together.
LEAST_LIMIT = 12.0  # In ResNets, photographs reach a contrast of 7.
BACKWARD = 8  # Their gradients reach 22, and are only summed further. It is masks that have to be caught there.
LEAST_WEIGHT = 1e-12  # An input that would overflow in a transform then overflows in the energy too.


class Surroundings(NamedTuple):
    """Along one axis: the results' windows, and how many more inputs a tile may read on each side of one."""

    results: Expr
    window: int
    stride: int
    dilation: int
    low: int
    before: int
    after: int

    def pixel(self, result: Expr, number: Expr) -> Expr:
        return result * self.stride + (number - self.before) * self.dilation - self.low

    def bounds(self, number: Expr) -> tuple[Expr, Expr]:
        """Neither is negative inside the window."""
        return number - self.before, self.before + self.window - 1 - number


class Step(NamedTuple):
    """An op that adds a number to each channel of a convolution's result, or multiplies it by one."""

    op: Op
    numbers: ir.Value


def steps_after(op: Op) -> list[Step]:
    """A convolution's bias and batch normalisation."""
    steps, value, rank = list[Step](), op.result, op.type.rank
    while op.name == "conv" and has_one_use(value):
        (use,) = value.uses
        if use.owner.name != "graph.binary" or (user := Op(use.owner.operation))["fn"] not in ("add", "mul"):
            break
        other = user.operands[1 - use.operand_number]
        if (*[1] * (rank - type_of(other).rank), *type_of(other).shape) != (1, op.type.shape[1], *[1] * (rank - 2)):
            break
        steps.append(Step(user, other))
        value = user.result
    return steps


def limit_for(error_growth: float, is_backward: bool) -> float:
    return max(LEAST_LIMIT, MAX_GROWTH / error_growth) * (BACKWARD if is_backward else 1)


def trusted(
    op: Op, steps: Sequence[Step], axes: Sequence[Surroundings], limit: float, sizes: Sequence[ir.Value]
) -> ir.Value:
    """Whether each result is: [sample, group, *results]. For the filters' gradient, all channels count alike."""
    channels = type_of(op.input).shape[1]
    if op.name != "conv":
        return _margins_hold(
            _energies(op.input, full(1, (1, channels), DType.float32), sizes), None, axes, limit, sizes
        )
    filters = Array(op.operands[1])
    depth, groups = filters.shape[1], channels // filters.shape[1]
    weight, bias = _after(steps, filters, groups)
    typical = ((weight * weight).mean([1, 3]) + LEAST_WEIGHT**2).apply("sqrt").reshape((groups, depth))
    floors = None if bias is None else (bias * bias).mean([1]).reshape((groups,)).value
    return _margins_hold(_energies(op.input, typical, sizes), floors, axes, limit, sizes)


def _energies(image: ir.Value, weights: Array, sizes: Sequence[ir.Value]) -> ir.Value:
    (groups, depth), (batch, _, *pixels) = weights.shape, type_of(image).shape
    result, types = tensor((batch, groups, *pixels), DType.float32), (type_of(image), type_of(weights.value))
    sample, group, *at, channel = loop_index((*result.shape, depth))
    term = Source(0, types[0])[(sample, group * depth + channel, *at)] * Source(1, types[1])[(group, channel)]
    nest = Nest(result, types, scalar.total(DType.float32), Reduction((depth,), "add", term * term))
    return write_nest(nest, [image, weights.value], sizes, follows=True).result


def _margins_hold(
    energies: ir.Value, floors: ir.Value | None, axes: Sequence[Surroundings], limit: float, sizes: Sequence[ir.Value]
) -> ir.Value:
    result = tensor((*type_of(energies).shape[:2], *[axis.results for axis in axes]), DType.bool)
    nearby = tuple(expr(axis.before + axis.window + axis.after) for axis in axes)
    numbers = loop_index(result.shape + nearby)[result.rank :]
    at = (*result.index[:2], *map(Surroundings.pixel, axes, result.index[2:], numbers))
    energy, margin = Source(0, type_of(energies)).padded(at, 0), scalar.total(DType.float32)
    is_inside = scalar.holds(*[bound for pair in map(Surroundings.bounds, axes, numbers) for bound in pair])
    term, operands = energy * scalar.select(is_inside, energy.like(limit**2), -1), [energies]
    if floors is not None:
        operands.append(floors)
        margin += scalar.load(1, DType.float32, result.index[1:2]) * limit**2
    body = (margin >= 0) & (margin < math.inf)
    nest = Nest(result, tuple(map(type_of, operands)), body, Reduction(nearby, "add", term))
    return write_nest(nest, operands, sizes).result


def _after(steps: Sequence[Step], weight: Array, groups: Expr) -> tuple[Array, Array | None]:
    """The weight and bias of one convolution that includes the steps: [group, filter, channel, tap]."""
    filters, depth, *window = weight.shape
    weight, bias = weight.reshape((groups, filters // groups, depth, product(window))), None
    for op, value in steps:
        numbers = Array(value).reshape((groups, filters // groups, 1, 1))
        if op["fn"] == "mul":
            weight, bias = weight * numbers, None if bias is None else bias * numbers
        else:
            bias = numbers if bias is None else bias + numbers
    return weight, bias
