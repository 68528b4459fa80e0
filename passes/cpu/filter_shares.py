"""What a convolution's filters have in common: the channels and taps that all of them read, and their least bias."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.array import Array
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import get_attribute, loop_index, tensor, type_of
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.passes.registry import module_of
from aicomp.symbolic import Expr, expr, product

TINY = 1e-30  # It is added to squares, so that one which underflows still counts.
UNEVEN = 400.0  # In trained networks, the energy is seldom more than this times the least.
CHANCE = 0.25  # Scales what is put down to chance. Pretrained ResNets need 0.05.
RUN = 9  # The most taps that are ranked together.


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
    least_of_taps: Array  # [group, 1, 1, tap], times UNEVEN
    least_bias: Array | None  # [group, 1, 1, 1]


def shares_of(op: Op, steps: Sequence[Step]) -> Shares:
    filters = Array(op.operands[1])
    weight, bias = _after(steps, filters, type_of(op.input).shape[1] // filters.shape[1])
    squares = weight * weight + TINY
    channels, taps = squares.mean([3]), squares.mean([2])
    size = channels.mean([2])

    def least(array: Array) -> Array:
        return (array / size).reduce("min", [1])

    of_channels, of_taps = least(channels), least(taps)
    if not has_rounded_weights(op):
        of_channels = of_channels.minimum(_weakest((squares * (1 / size) + TINY) * (1 / (of_taps + TINY))))
    mean, of_taps = (channels / size).mean([1]), of_taps * UNEVEN
    # With more than its mean share at every tap, a quiet channel would vouch for a loud one.
    of_channels = of_channels.minimum(mean / (of_taps.reduce("min", [3]) + TINY))
    return Shares(mean, of_channels, of_taps, None if bias is None else least(bias * bias))


def has_rounded_weights(op: Op) -> bool:
    """The user has then accepted errors of half a step in each weight, and many of them are zero."""
    return bool(get_attribute(module_of(op.operation), "weights"))


def _weakest(squares: Array) -> Array:
    """For each channel, the least of its squares, each over how small chance would make one of its rank.

    In one of m runs of n random taps, the jth smallest square is about (j / n) ** 2 / m ** (2 / j) of their mean.
    """
    groups, filters, depth, taps = map(int, squares.shape)
    runs, length = math.ceil(taps / RUN), min(taps, RUN)
    result, inner = tensor((groups, 1, depth, 1), squares.dtype), (expr(filters), expr(runs))
    source = Source(0, type_of(squares.value))
    group, _, channel, _, k, run = loop_index(result.shape + inner)
    first = run * (taps - length) // max(runs - 1, 1)  # Runs overlap, so that all are whole.
    ranked = enumerate(_sorted(source[(group, k, channel, first + tap)] for tap in range(length)), 1)
    term = functools.reduce(
        _lesser, (x * (CHANCE * (length / j) ** 2 * (filters * runs) ** (2 / j)) for j, x in ranked)
    )
    nest = Nest(result, (type_of(squares.value),), scalar.total(result.dtype), Reduction(inner, "min", term))
    return Array(write_nest(nest, [squares.value], [], unroll=[1] * result.rank).result)


def _lesser(first: Scalar, second: Scalar) -> Scalar:
    return scalar.select(first < second, first, second)


def _sorted(values: Iterable[Scalar]) -> list[Scalar]:
    ranked = list[Scalar]()
    for value in values:
        for rank, other in enumerate(ranked):
            ranked[rank], value = _lesser(value, other), scalar.select(other < value, value, other)
        ranked.append(value)
    return ranked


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
