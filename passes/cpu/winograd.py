"""Winograd's convolution: many small matmuls between two transforms, with up to 4x fewer products.

    U = G w G'      V = B' x B, for each tile of x      M = sum over channels of U * V      y = A' M A

One or two axes are transformed, by `toom_cook`. The window along any other stays in the sum. So does that of a long
filter, which is cut into pieces as long as a tile: each piece then finds its inputs in a neighbouring tile of V.

The filters' gradient is the same backwards: G' (sum over tiles of V * A g A') G, for the result's gradient g.

They are ordinary nests, so U is prepared ahead if w is a weight, and V and M become stages of one kernel. Each
transform selects its row of the matrix by its index, and `aicomp.unroll` makes that a constant. The transforms mix a
tile's pixels, so an infinity would become NaN in its neighbours, and a large number would swamp small ones with its
rounding error. An image in which `contrast` finds either fails the call, which then runs again without this pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions, input_ports, operations, size_arguments, size_hints
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu import contrast
from aicomp.passes.cpu.choose_lanes import WEIGHT_RATE
from aicomp.passes.cpu.costs.kernel_cost import MEMORY_RATE
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.cpu.toom_cook import MAX_ORDER, Algorithm, Vector
from aicomp.passes.decisions import Decisions
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.passes.lower.work import SIMPLE
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Shape, Size, ceil_divide, expr, unflatten

GAIN = 1.15  # It must win by this much, since it costs memory and a little accuracy.
RISKY_GAIN = 1.6  # Or by this much, where it is likely to fail the call.
MAX_ORDERS = 36  # Multiplied over the axes. Rounding errors grow with it, and this is F(4 x 4, 3 x 3).
MAX_UNROLLED = 81  # Points of a tile, or results that are written together.
MAX_RESULT = 4096.0  # Each result is held to this too, since one large channel can hide the others from `contrast`.
FEW_CHANNELS = 4  # As in a picture.
MAX_GROWTH = 4  # Of the filters' memory.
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
    def surroundings(self) -> contrast.Surroundings:
        reach, spare = (self.outputs - 1) * self.stride, self.pieces * self.taps - self.window
        return contrast.Surroundings(
            self.results, self.window, self.stride, self.dilation, self.low, reach, reach + spare
        )

    def source_tile(self, tile: Expr, piece: Size) -> Expr:
        return tile + piece if self.algorithm else tile * self.stride + piece * self.dilation

    def pixel(self, tile: Expr, image: Expr, number: int) -> Expr:
        """The input that a tile of V reads."""
        first = tile * self.outputs * self.stride if self.algorithm else tile
        return (first + number) * self.images + image - self.low


Plan = tuple[Axis, ...]


def _axes(op: Op) -> Plan:
    results, window = op.type.shape[2:], type_of(op.operands[1]).shape[2:]
    if op.name != "conv":
        results, window = window, op["window"]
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


def _choose(
    op: Op, is_prepared: bool, gain: float, hints: Sequence[int], lanes: int, decisions: Decisions
) -> Plan | None:
    """Unless the filters' transform `is_prepared` ahead, each call pays for it."""
    source, other = map(type_of, op.operands)
    result, filter_shape = (op.type, other.shape) if op.name == "conv" else (other, op.type.shape)
    if source.dtype != DType.float32 or not all(size.is_constant for size in (*filter_shape, source.shape[1])):
        return None
    batch, channels, (filters, depth) = (
        result.shape[0].evaluate(hints),
        int(source.shape[1]),
        map(int, filter_shape[:2]),
    )
    if depth != channels and (depth % lanes or op.name != "conv"):
        return None
    direct = _axes(op)

    def terms(plan: Plan) -> int:
        return math.prod(axis.points * axis.pieces for axis in plan)

    def cycles(plan: Plan) -> float:
        tiles = batch * math.prod(axis.tiles.evaluate(hints) * axis.images for axis in plan)
        products = tiles * terms(plan) * depth * math.ceil(filters / lanes) * SIMPLE
        orders = sum(axis.algorithm.order for axis in plan if axis.algorithm)
        transform = math.prod(axis.points for axis in plan) * (POINT_CYCLES + ORDER_CYCLES * orders) * bool(orders)
        skipped = math.prod(axis.stride for axis in plan if not axis.algorithm)
        transforms = tiles * (math.ceil(channels / lanes) * skipped + math.ceil(filters / lanes)) * transform
        weight_bytes = 4 * terms(plan) * depth * filters
        if is_prepared:
            return float(max(products, weight_bytes / WEIGHT_RATE) + transforms)
        transforms += depth * math.ceil(filters / lanes) * math.prod(axis.pieces for axis in plan) * transform
        # Transformed filters go through memory, whereas their gradient is transformed back while it is in the cache.
        return float(products + transforms + (op.name == "conv" and orders > 0) * 2 * weight_bytes / MEMORY_RATE)

    def is_possible(plan: Plan) -> bool:
        is_whole = all(axis.algorithm and axis.pieces == axis.images == 1 for axis in plan)
        return terms(plan) <= MAX_GROWTH * terms(direct) and (op.name == "conv" or is_whole)

    if not (named := {name: plan for name, plan in _plans(direct) if is_possible(plan)}):
        return None
    costs = {name: gain * cycles(plan) for name, plan in named.items()} | {"direct": cycles(direct)}
    return named.get(decisions.choose(lambda: f"algorithm {source} to {op.type}", sorted(costs, key=costs.__getitem__)))


class _Writer:
    """Writes the nests for one op. A transformed image is [*points, sample, channel, *tiles, *interleaved images]."""

    def __init__(self, op: Op, plan: Plan, sizes: Sequence[ir.Value]) -> None:
        self.op, self.axes, self.sizes, self.dtype = op, plan, sizes, op.type.dtype
        self.batch, self.filters = (op.type if op.name == "conv" else type_of(op.operands[1])).shape[:2]
        self.points = [axis.points for axis in plan if axis.algorithm]
        self.images = [axis.images for axis in plan if axis.images > 1]
        self.tiles = [axis.tiles for axis in plan]

    def convolution(self, trusted: ir.Value) -> ir.Value:
        axes, (image, weight) = self.axes, self.op.operands
        depth, channels = type_of(weight).shape[1], type_of(image).shape[1]
        pieces, group_size = [axis.pieces for axis in axes if axis.pieces > 1], self.filters // (channels // depth)

        def weights(w: Source, index: Shape) -> Scalar:
            points, (k, c), rest = _cut(index, len(self.points), 2)
            firsts = [piece * axis.taps for axis, piece in zip(axes, _spread(axes, "pieces", rest), strict=True)]

            def tap(*numbers: int) -> Scalar:
                return w.padded((k, c, *[first + n for first, n in zip(firsts, numbers, strict=True)]), 0)

            return self._transform(Algorithm.weight, "taps", tap, points)

        def term(v: Source, u: Source, index: Shape) -> Scalar:
            points, (n, k), tiles, images, own, (c,) = _cut(
                index, len(self.points), 2, len(axes), len(self.images), len(pieces)
            )
            places = map(Axis.source_tile, axes, tiles, _spread(axes, "pieces", own))
            channel = k // group_size * depth + c
            return v[(*points, n, channel, *places, *images)] * u[(*points, k, c, *own)]

        def outputs(products: Source, trusted: Source, index: Shape) -> Scalar:
            along = list(zip(axes, index[2:], strict=True))
            tiles = [y // (axis.outputs * axis.images) for axis, y in along]
            images = [y % axis.images for axis, y in along if axis.images > 1]
            rows = [y // axis.images % axis.outputs for axis, y in along if axis.algorithm]

            def product(*numbers: int) -> Scalar:
                return products[(*self._of_points(numbers), *index[:2], *tiles, *images)]

            result = self._transform(Algorithm.output, "points", product, rows)
            is_trusted = trusted[(index[0], index[1] // group_size, *index[2:])]
            return _require(is_trusted & (abs(result) < MAX_RESULT), result)

        factors = [
            self._inputs(),
            self._map((*self.points, self.filters, depth, *pieces), [weight], weights, self.points),
        ]
        shape: list[Size] = [*self.points, self.batch, self.filters, *self.tiles, *self.images]
        products = self._sum(shape, [*pieces, depth], factors, term)
        return self._map(
            self.op.type.shape, [products, trusted], outputs, [1, 1, *[a.outputs * a.images for a in axes]]
        )

    def filters_gradient(self, trusted: ir.Value) -> ir.Value:
        axes, count, gradient = self.axes, len(self.points), self.op.operands[1]

        def gradients(g: Source, trusted: Source, index: Shape) -> Scalar:
            points, own, tiles = _cut(index, count, 2)

            def pixel(*numbers: int) -> Scalar:
                at = [t * a.outputs + n for a, t, n in zip(axes, tiles, numbers, strict=True)]
                return _require(trusted.padded((own[0], ZERO, *at), True), g.padded((*own, *at), 0))

            return self._transform(Algorithm.output_back, "outputs", pixel, points)

        def term(v: Source, g: Source, index: Shape) -> Scalar:
            points, (k, c, n), tiles = _cut(index, count, 3)
            return v[(*points, n, c, *tiles)] * g[(*points, n, k, *tiles)]

        def weights(products: Source, index: Shape) -> Scalar:
            def product(*numbers: int) -> Scalar:
                return products[(*self._of_points(numbers), *index[:2])]

            taps = unflatten(index[2], [expr(axis.window) for axis in axes])
            result = self._transform(Algorithm.weight_back, "points", product, taps)
            return _require(abs(result) < math.inf, result)

        shape: list[Size] = [*self.points, self.batch, self.filters, *self.tiles]
        factors = [self._inputs(), self._map(shape, [gradient, trusted], gradients, self.points)]
        products = self._sum((*self.points, *self.op.type.shape[:2]), [self.batch, *self.tiles], factors, term)
        return self._map(self.op.type.shape, [products], weights, [1, 1, int(self.op.type.shape[2])])

    def _inputs(self) -> ir.Value:
        def body(x: Source, index: Shape) -> Scalar:
            points, own, tiles, images = _cut(index, len(self.points), 2, len(self.axes))

            def pixel(*numbers: int) -> Scalar:
                places = map(Axis.pixel, self.axes, tiles, _spread(self.axes, "images", images), numbers)
                return x.padded((*own, *places), 0)

            return self._transform(Algorithm.input, "points", pixel, points)

        tiles = [axis.source_tile(axis.tiles - 1, axis.pieces - 1) + 1 for axis in self.axes]
        shape: list[Size] = [*self.points, *type_of(self.op.input).shape[:2], *tiles, *self.images]
        return self._map(shape, [self.op.input], body, self.points)

    def _of_points(self, numbers: Sequence[int]) -> list[Expr]:
        return [expr(number) for axis, number in zip(self.axes, numbers, strict=True) if axis.algorithm]

    def _transform(
        self,
        apply: Callable[[Algorithm, Vector], Vector],
        count: str,
        element: Callable[..., Scalar],
        rows: Sequence[Expr],
    ) -> Scalar:
        """`element` takes a number for each axis, below its attribute `count`. `rows` are for the transformed ones."""

        def along(axes: Plan, rows: Sequence[Expr], *later: int) -> Scalar:
            if not axes:
                return element(*later)
            if not (algorithm := axes[-1].algorithm):
                return along(axes[:-1], rows, 0, *later)
            values = [along(axes[:-1], rows[:-1], number, *later) for number in range(getattr(axes[-1], count))]
            chosen, *others = apply(algorithm, values)
            for number, option in enumerate(others, 1):
                chosen = scalar.select(scalar.holds(rows[-1] - number), option, chosen)
            return chosen

        return along(self.axes, rows)

    def _map(
        self, shape: Sequence[Size], inputs: list[ir.Value], body: Callable[..., Scalar], unroll: list[int]
    ) -> ir.Value:
        result, types = tensor(shape, self.dtype), tuple(map(type_of, inputs))
        nest = Nest(result, types, body(*starmap(Source, enumerate(types)), result.index))
        return write_nest(nest, inputs, self.sizes, unroll=unroll + [1] * (len(shape) - len(unroll))).result

    def _sum(
        self, shape: Sequence[Size], inner: Sequence[Size], factors: list[ir.Value], term: Callable[..., Scalar]
    ) -> ir.Value:
        result, types, summed = tensor(shape, self.dtype), tuple(map(type_of, factors)), tuple(map(expr, inner))
        product = term(Source(0, types[0]), Source(1, types[1]), loop_index((*result.shape, *summed)))
        nest = Nest(result, types, scalar.total(self.dtype), Reduction(summed, "add", product))
        return write_nest(nest, factors, self.sizes).result


def _cut(index: Shape, *lengths: int) -> Iterator[Shape]:
    """Into parts of these lengths, and the rest."""
    for length in lengths:
        yield index[:length]
        index = index[length:]
    yield index


def _spread(axes: Plan, count: str, index: Shape) -> list[Expr]:
    """A position for each axis, from an index that leaves out those whose attribute `count` is 1."""
    rest = iter(index)
    return [next(rest) if getattr(axis, count) > 1 else ZERO for axis in axes]


def _require(condition: Scalar, value: Scalar) -> Scalar:
    return scalar.check(condition, value, Status.NOT_FINITE)


def _least_gain(op: Op, steps: Sequence[contrast.Step]) -> float:
    """Raw pictures have blank parts, and sound has silences. Without a bias, those fail the call for every layer."""
    channels, *pixels = type_of(op.input).shape[1:]
    is_raw = len(pixels) == 1 or (FEW_CHANNELS - channels).is_nonnegative()
    return RISKY_GAIN if is_raw and not any(step.op["fn"] == "add" for step in steps) else GAIN


def _replace(op: Op, plan: Plan, steps: Sequence[contrast.Step], is_backward: bool, sizes: Sequence[ir.Value]) -> None:
    limit = contrast.limit_for(math.prod(axis.algorithm.error_growth for axis in plan if axis.algorithm), is_backward)
    for step in steps[:-1]:  # The test reads all their numbers, which may be computed between them.
        step.op.operation.move_before(steps[-1].op.operation)
    with ir.InsertionPoint((steps[0].op if steps else op).operation), op.operation.location:
        trusted = contrast.trusted(op, steps, [axis.surroundings for axis in plan], limit, sizes)
        writer = _Writer(op, plan, sizes)
        write = writer.convolution if op.name == "conv" else writer.filters_gradient
        op.result.replace_all_uses_with(write(trusted))
    op.operation.erase()


@define_pass
def winograd(module: ir.Operation) -> None:
    """Lower the convolutions, and their filters' gradients, that gain by it to Winograd's algorithm."""
    hints, lanes = size_hints(module), lane_count(cpu_target_of(module))
    decisions, prepares = Decisions(module), is_enabled(module, "split-prepare")
    for function in functions(module):
        steady = {value for value, port in input_ports(function) if port.is_weight and prepares}
        is_backward = any(op.name == "graph.conv_filters" for op in operations(function.entry_block))
        for operation in operations(function.entry_block):
            if steady.issuperset(operation.operands):
                steady.update(operation.results)
            elif operation.name in ("graph.conv", "graph.conv_filters"):
                op = Op(operation)
                is_prepared, steps = op.name == "conv" and op.operands[1] in steady, contrast.steps_after(op)
                if plan := _choose(op, is_prepared, _least_gain(op, steps), hints, lanes, decisions):
                    _replace(op, plan, steps, is_backward, size_arguments(function))
    decisions.save()
