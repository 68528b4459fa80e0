"""What a convolution's filters have in common: how much they make of each channel, on average, at most and at least."""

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
from aicomp.passes.lower.graph_to_linalg import sources
from aicomp.passes.registry import module_of
from aicomp.symbolic import ZERO, Expr, expr, product

TINY = 1e-30  # It is added to squares, so that one which underflows still counts.
UNEVEN = 400.0  # In trained networks, the energy is seldom more than this times the least.
CHANCE = 0.25  # Scales what is put down to chance. Pretrained ResNets need 0.05.
RUN = 9  # The most taps that are ranked together.
BAND = 64  # Filters. The least of more weights would be smaller by chance, and more bands take longer.
HALF_STEP = 1 / 64  # Of int8, over a usual filter's size.


class Step(NamedTuple):
    """An op that adds a number to each channel of a convolution's result, or multiplies it by one."""

    op: Op
    numbers: ir.Value


def steps_after(op: Op) -> list[Step]:
    """A convolution's bias and batch normalisation."""
    steps, value, rank = list[Step](), op.result, op.type.rank
    while has_one_use(value):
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
    """Of the filters in each group, once each is divided by its size, which is the root mean square of its weights."""

    sizes: Array  # [group, filter, 1, 1]
    largest_size: Array  # [group, 1, 1, 1], after the steps
    of_channels: tuple[Array, Array, Array]  # [group, 1, channel, 1]: the mean, the most and the least mean square
    of_taps: Array  # [group, 1, 1, tap]: the least mean square, times UNEVEN
    least_weights: Array  # [group, band, 1, channel, tap]: the least magnitude in each band of filters
    least_bias: Array | None  # [group, 1, 1, 1]: the least magnitude


def shares_of(op: Op, steps: Sequence[Step]) -> Shares:
    filters, depth, *window = type_of(op.operands[1]).shape
    groups = type_of(op.input).shape[1] // depth
    weight = Array(op.operands[1]).reshape((groups, filters // groups, depth, product(window)))
    is_rounded = bool(get_attribute(module_of(op.operation), "weights"))  # Many are then zero, as the user has agreed.
    channels, taps = ((weight * weight).mean([axis]) + TINY for axis in (3, 2))
    squares = channels.mean([2])
    sizes, shares = squares.apply("sqrt"), channels / squares
    mean, of_taps = shares.mean([1]), ((taps / squares).reduce("min", [1]) + TINY) * UNEVEN
    least = _least([weight, channels, squares, mean, of_taps, of_taps.reduce("min", [3])], is_rounded)
    weights = _bands((abs(weight) + math.sqrt(TINY)) * (1 / sizes)).reduce("min", [2])
    scaled, bias = _after(steps, sizes)
    return Shares(
        sizes,
        scaled.reduce("max", [1]),
        (mean, shares.reduce("max", [1]), least),
        of_taps,
        weights.maximum(HALF_STEP) if is_rounded else weights,
        None if bias is None else (abs(bias) / scaled).reduce("min", [1]),
    )


def _least(arrays: Sequence[Array], is_rounded: bool) -> Array:
    """Each channel's least share in any filter, or less if some weight is smaller than chance would make it.

    In one of m runs of n random taps, the jth smallest square is about (j / n) ** 2 / m ** (2 / j) of their mean.
    """
    groups, filters, depth, taps = map(int, arrays[0].shape)
    runs, length = math.ceil(taps / RUN), min(taps, RUN)
    result, inner = tensor((groups, 1, depth, 1), arrays[0].dtype), (expr(filters), expr(runs))
    types = tuple(type_of(array.value) for array in arrays)
    weights, channels, sizes, mean, of_taps, least_tap = sources(types)
    group, _, channel, _, k, run = loop_index(result.shape + inner)
    size = sizes[(group, k, ZERO, ZERO)]

    def square(number: int) -> Scalar:
        """Relative to its tap's least share, which is counted apart."""
        tap = _start(run, runs, length, taps) + number
        weight = weights[(group, k, channel, tap)]
        return scalar.fma(weight, weight, (size + 1) * TINY) * (UNEVEN / of_taps[(group, ZERO, ZERO, tap)])

    term = channels[(group, k, channel, ZERO)]
    for j, ranked in enumerate([] if is_rounded else _sorted(map(square, range(length))), 1):
        term = scalar.lesser(term, ranked * (CHANCE * (length / j) ** 2 * (filters * runs) ** (2 / j)))
    # With more than its mean share at every tap, a quiet channel would vouch for a loud one.
    body = scalar.lesser(scalar.total(result.dtype), mean[result.index] / least_tap[(group, ZERO, ZERO, ZERO)])
    nest = Nest(result, types, body, Reduction(inner, "min", term / size))
    return Array(write_nest(nest, [array.value for array in arrays], [], unroll=[1] * result.rank).result)


def _start(part: Expr, count: int, length: int, total: int) -> Expr:
    """Of one of `count` parts that cover the total. They overlap, so that all have that length."""
    return part * (total - length) // max(count - 1, 1)


def _sorted(values: Iterable[Scalar]) -> list[Scalar]:
    ranked = list[Scalar]()
    for value in values:
        for rank, other in enumerate(ranked):
            ranked[rank], value = scalar.lesser(value, other), scalar.select(other < value, value, other)
        ranked.append(value)
    return ranked


def band_count(filters: int) -> int:
    return max((filters + BAND // 4) // BAND, 1)


def _bands(weight: Array) -> Array:
    """[group, band, filter, channel, tap]"""
    groups, filters, *rest = weight.shape
    count = band_count(int(filters))
    width = math.ceil(int(filters) / count)
    shape = (groups, expr(count), expr(width), *rest)
    if width * count == filters:
        return weight.reshape(shape)
    return weight.reindex(shape, lambda g, band, k, *at: (g, _start(band, count, width, int(filters)) + k, *at))


def _after(steps: Sequence[Step], sizes: Array) -> tuple[Array, Array | None]:
    """The filters' sizes and biases in one convolution that includes the steps."""
    bias = None
    for op, value in steps:
        numbers = Array(value).reshape(sizes.shape)
        if op["fn"] == "mul":
            sizes, bias = sizes * abs(numbers) + TINY, None if bias is None else bias * numbers
        else:
            bias = numbers if bias is None else bias + numbers
    return sizes, bias
