"""Which of a convolution's axes Winograd's algorithm transforms, and in tiles of what size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from aicomp.dialects.graph import Op
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.choose_lanes import WEIGHT_RATE
from aicomp.passes.cpu.costs.kernel_cost import MEMORY_RATE
from aicomp.passes.cpu.filter_shares import band_count
from aicomp.passes.cpu.toom_cook import MAX_ORDER, Algorithm
from aicomp.passes.decisions import Decisions
from aicomp.passes.lower.work import SIMPLE
from aicomp.symbolic import Expr, Size, ceil_divide, expr

MAX_ORDERS = 36  # Multiplied over the axes. Rounding errors grow with it, and this is F(4 x 4, 3 x 3).
MAX_UNROLLED = 81  # Points of a tile, or results that are written together.
MAX_GROWTH = 4  # Of the filters' memory.
ENERGY_CYCLES, TAP_CYCLES = 4.0, 16.0  # The test of contrast, for a vector of inputs and for one of taps.
POINT_CYCLES, ORDER_CYCLES = 1.5, 0.2  # A transform of one vector, for each point: to move it, and for its sums.


@dataclass(frozen=True)
class Axis:
    """A spatial axis, with its algorithm if it is transformed.

    Then a dilated one interleaves several images, whose number is an axis of V and M after that of the tiles.
    """

    results: Expr
    window: int
    stride: int
    dilation: int
    low: int
    algorithm: Algorithm | None = None

    @property
    def outputs(self) -> int:
        return self.algorithm.outputs if self.algorithm else 1

    @property
    def taps(self) -> int:
        return self.algorithm.taps if self.algorithm else 1

    @property
    def points(self) -> int:
        return self.algorithm.span if self.algorithm else 1

    @property
    def pieces(self) -> int:
        return math.ceil(self.window / self.taps)

    @property
    def images(self) -> int:
        return self.dilation if self.algorithm else 1

    @property
    def tiles(self) -> Expr:
        return expr(ceil_divide(self.results, self.outputs * self.images))

    @property
    def reach(self) -> int:
        """The number of inputs that go into the results of one tile."""
        return (self.outputs - 1) * self.stride + self.pieces * self.taps

    def tile_of(self, result: Expr) -> Expr:
        return result // (self.outputs * self.images)

    def image_of(self, result: Expr) -> Expr:
        return result % self.images

    def first_result(self, tile: Expr, image: Expr) -> Expr:
        return tile * self.outputs * self.images + image

    def input(self, result: Expr, tap: Expr) -> Expr:
        return result * self.stride + tap * self.dilation - self.low

    def source_tile(self, tile: Expr, piece: Size) -> Expr:
        return tile + piece if self.algorithm else tile * self.stride + piece * self.dilation

    def pixel(self, tile: Expr, image: Expr, number: int) -> Expr:
        """The input that a tile of V reads."""
        first = tile * self.outputs * self.stride if self.algorithm else tile
        return (first + number) * self.images + image - self.low


Plan = tuple[Axis, ...]


def _axes(op: Op) -> Plan:
    results, window = op.type.shape[2:], type_of(op.operands[1]).shape[2:]
    return tuple(map(Axis, results, map(int, window), op["strides"], op["dilations"], op["low"]))


def _algorithms(axis: Axis, outputs: int) -> Iterator[Algorithm]:
    if axis.window > axis.stride and (axis.stride == 1 or axis.dilation == 1):
        for taps in dict.fromkeys((axis.window, min(outputs * axis.stride, axis.window))):
            if (algorithm := Algorithm(outputs, taps, axis.stride)).order <= MAX_ORDER:
                yield algorithm


def _plans(axes: Plan) -> Iterator[tuple[str, Plan]]:
    """With their names. They transform the last two axes that can be, or one of them."""
    for outputs in (2, 4):
        options = {number: found for number, axis in enumerate(axes) if (found := [*_algorithms(axis, outputs)])}
        last = list(options)[-2:]
        choices = [{number: algorithm} for number in last for algorithm in options[number]]
        choices += [{number: options[number][0] for number in last}] * (len(last) == 2)
        for choice in choices:
            plan = tuple(replace(axis, algorithm=choice.get(number)) for number, axis in enumerate(axes))
            unrolled = max(math.prod(a.points for a in plan), math.prod(a.outputs * a.images for a in plan))
            if math.prod(each.order for each in choice.values()) <= MAX_ORDERS and unrolled <= MAX_UNROLLED:
                name = " ".join(dict.fromkeys(f"F({outputs},{each.taps})" for each in choice.values()))
                yield name + f" along {[*choice]}" * (len(choice) < len(axes)), plan


def choose_plan(
    op: Op, is_prepared: bool, gain: float, hints: Sequence[int], lanes: int, decisions: Decisions
) -> Plan | None:
    """Unless the filters' transform `is_prepared` ahead, each call pays for it."""
    source, filter_shape = type_of(op.input), type_of(op.operands[1]).shape
    if source.dtype != DType.float32 or not all(size.is_constant for size in (*filter_shape, source.shape[1])):
        return None
    batch, channels = op.type.shape[0].evaluate(hints), int(source.shape[1])
    filters, depth = map(int, filter_shape[:2])
    if depth != channels and depth % lanes:
        return None
    direct = _axes(op)

    windows = batch * math.prod(axis.results.evaluate(hints) * axis.window for axis in direct) * (channels // depth)
    testing = (source.size.evaluate(hints) * ENERGY_CYCLES + windows * direct[-1].stride * TAP_CYCLES) / lanes
    testing += windows * depth * band_count(filters * depth // channels) * SIMPLE / lanes

    def terms(plan: Plan) -> int:
        return math.prod(axis.points * axis.pieces for axis in plan)

    def cycles(plan: Plan) -> float:
        tiles = batch * math.prod(axis.tiles.evaluate(hints) * axis.images for axis in plan)
        products = tiles * terms(plan) * depth * math.ceil(filters / lanes) * SIMPLE
        orders = sum(axis.algorithm.order for axis in plan if axis.algorithm)
        transform = math.prod(axis.points for axis in plan) * (POINT_CYCLES + ORDER_CYCLES * orders) * bool(orders)
        skipped = math.prod(axis.stride for axis in plan if not axis.algorithm)
        transforms = tiles * (math.ceil(channels / lanes) * skipped + math.ceil(filters / lanes)) * transform
        transforms += testing * bool(orders)
        weight_bytes = 4 * terms(plan) * depth * filters
        if is_prepared:
            return float(max(products, weight_bytes / WEIGHT_RATE) + transforms)
        transforms += depth * math.ceil(filters / lanes) * math.prod(axis.pieces for axis in plan) * transform
        return float(products + transforms + bool(orders) * 2 * weight_bytes / MEMORY_RATE)

    if not (named := {name: plan for name, plan in _plans(direct) if terms(plan) <= MAX_GROWTH * terms(direct)}):
        return None
    costs = {name: gain * cycles(plan) for name, plan in named.items()} | {"direct": cycles(direct)}
    return named.get(decisions.choose(lambda: f"algorithm {source} to {op.type}", sorted(costs, key=costs.__getitem__)))
