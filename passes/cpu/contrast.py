"""Tests at run time that Winograd's algorithm is nearly as accurate, on this image, as a direct convolution.

A direct result's rounding error is in proportion to what is in its window, and to its bias. Winograd's is in proportion
to what is in its whole tile. So a result that has far larger inputs nearby than in its own window, as at the edge of
padding or of a mask, is swamped, and a normalisation would magnify that. An infinity would spread in the same way.

    energy[pixel]    the sum over channels of (input * the typical weight for that channel) ** 2
    margin[result]   MAX_CONTRAST ** 2 * (the energy in its window + the typical bias ** 2) - the energy nearby

Each group of channels has its own. A result is trusted if its margin is finite and not negative.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.array import Array
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.types import loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.symbolic import Expr, expr, product

MAX_CONTRAST = 32.0  # Errors then stay near 5e-5 of a pixel's typical result. In ResNets, photographs reach 7.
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
        if (*[1] * rank, *type_of(other).shape)[-rank:] != (1, op.type.shape[1], *[1] * (rank - 2)):
            break
        steps.append(Step(user, other))
        value = user.result
    return steps


def trusted(op: Op, steps: Sequence[Step], axes: Sequence[Surroundings], sizes: Sequence[ir.Value]) -> ir.Value:
    """Whether each result is: [sample, group, *results]. For the filters' gradient, all channels count alike."""
    batch, channels, *pixels = type_of(op.input).shape
    depth = type_of(op.operands[1]).shape[1] if op.name == "conv" else channels
    groups = channels // depth
    terms, bias = Array(op.input).reshape((batch, groups, depth, *pixels)), None
    if op.name == "conv":
        weight, bias = _after(steps, Array(op.operands[1]), groups)
        typical = (weight * weight).mean([1, 3]) + LEAST_WEIGHT**2
        terms *= typical.apply("sqrt").reshape((groups, depth, *[1] * len(pixels)))
    operands = [(terms * terms).reduce("add", [2]).reshape((batch, groups, *pixels)).value]

    result = tensor((batch, groups, *[axis.results for axis in axes]), DType.bool)
    nearby = tuple(expr(axis.before + axis.window + axis.after) for axis in axes)
    numbers = loop_index(result.shape + nearby)[result.rank :]
    at = (*result.index[:2], *map(Surroundings.pixel, axes, result.index[2:], numbers))
    energy, margin = Source(0, type_of(operands[0])).padded(at, 0), scalar.total(DType.float32)
    is_inside = scalar.holds(*[bound for pair in map(Surroundings.bounds, axes, numbers) for bound in pair])
    term = energy * scalar.select(is_inside, energy.like(MAX_CONTRAST**2), -1)
    if bias is not None:
        operands.append((bias * bias).mean([1]).reshape((groups,)).value)
        margin += scalar.load(1, DType.float32, result.index[1:2]) * MAX_CONTRAST**2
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
