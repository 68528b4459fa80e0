"""What a convolution's filters have in common: the channels and taps that all of them read, and their least bias."""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects.array import Array
from aicomp.dialects.graph import Op
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.symbolic import Expr, product

TINY = 1e-30  # It is added to squares, so that one which underflows still counts.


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


class Shares(NamedTuple):
    """Mean squares over the filters of each group. Each filter is first scaled so that its weights have one of 1."""

    mean: Array  # [group, 1, channel, 1]
    least: Array  # [group, 1, channel, 1]
    least_of_taps: Array  # [group, 1, 1, tap]
    least_bias: Array | None  # [group, 1, 1, 1]


def shares_of(op: Op, steps: Sequence[Step]) -> Shares:
    filters = Array(op.operands[1])
    weight, bias = _after(steps, filters, type_of(op.input).shape[1] // filters.shape[1])
    channels, taps = ((weight * weight).mean([axis]) + TINY for axis in (3, 2))
    size = channels.mean([2])

    def least(squares: Array) -> Array:
        return (squares / size).reduce("min", [1])

    return Shares(
        (channels / size).mean([1]), least(channels), least(taps), None if bias is None else least(bias * bias)
    )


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
