"""Winograd's convolution: many small matmuls between two transforms, with up to 4x fewer products.

    U = G w G'      V = B' x B, for each tile of x      M = sum over channels of U * V      y = A' M A

One or two axes are transformed, by `toom_cook`. The window along any other stays in the sum. So does that of a long
filter, which is cut into pieces as long as a tile: each piece then finds its inputs in a neighbouring tile of V.

The filters' gradient stays direct: no cheap test could vouch for each pair of a filter and a channel.

They are ordinary nests, so U is prepared ahead if w is a weight, and V and M become stages of one kernel. Each
transform selects its row of the matrix by its index, and `aicomp.unroll` makes that a constant. The transforms mix a
tile's pixels, so an infinity would become NaN in its neighbours, and a large number would swamp small ones with its
rounding error. A result that is too large, or too much `contrast`, fails the call, which runs again without this pass.
No cheap test holds every result to the accuracy of a direct sum, so the user has to allow the algorithm.
"""

from collections.abc import Callable, Iterator, Sequence

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions, input_ports, operations, size_arguments, size_hints
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import get_attribute, loop_index, tensor, type_of
from aicomp.passes.cpu.contrast import Contrast, Verdict
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.cpu.filter_shares import Step, steps_after
from aicomp.passes.cpu.toom_cook import Algorithm, Vector
from aicomp.passes.cpu.winograd_plans import Axis, Plan, choose_plan
from aicomp.passes.decisions import Decisions
from aicomp.passes.lower.graph_to_linalg import Source, sources
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Shape, Size, expr

GAIN = 1.15  # It must win by this much, since it costs memory and a little accuracy.
RISKY_GAIN = 1.6  # Or by this much, where it is likely to fail the call.
FEW_CHANNELS = 4  # As in a picture.


class _Writer:
    """Writes the nests for one op. A transformed image is [*points, sample, channel, *tiles, *interleaved images]."""

    def __init__(self, op: Op, plan: Plan, sizes: Sequence[ir.Value]) -> None:
        self.op, self.axes, self.sizes, self.dtype = op, plan, sizes, op.type.dtype
        self.batch, self.filters = op.type.shape[:2]
        self.points = [axis.points for axis in plan if axis.algorithm]
        self.images = [axis.images for axis in plan if axis.images > 1]
        self.tiles = [axis.tiles for axis in plan]

    def convolution(self, verdict: Verdict) -> ir.Value:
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

        def outputs(products: Source, filled: Source, caps: Source, sizes: Source, index: Shape) -> Scalar:
            along = list(zip(axes, index[2:], strict=True))
            tiles = [axis.tile_of(y) for axis, y in along]
            images = [axis.image_of(y) for axis, y in along if axis.images > 1]
            rows = [y // axis.images % axis.outputs for axis, y in along if axis.algorithm]

            def product(*numbers: int) -> Scalar:
                return products[(*self._of_points(numbers), *index[:2], *tiles, *images)]

            result = self._transform(Algorithm.output, "points", product, rows)
            sample, group, number = index[0], index[1] // group_size, index[1] % group_size
            cap = caps[(sample, group, *tiles, *[axis.image_of(y) for axis, y in along])]
            result = scalar.check(abs(result) < cap * sizes[(group, number, ZERO, ZERO)], result, Status.NOT_FINITE)
            return scalar.select(filled[(sample, group, *index[2:])], result, 0)

        factors = [
            self._inputs(),
            self._map((*self.points, self.filters, depth, *pieces), [weight], weights, self.points),
        ]
        shape: list[Size] = [*self.points, self.batch, self.filters, *self.tiles, *self.images]
        products = self._sum(shape, [*pieces, depth], factors, term)
        return self._map(
            self.op.type.shape, [products, *verdict], outputs, [1, 1, *[a.outputs * a.images for a in axes]]
        )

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
        nest = Nest(result, types, body(*sources(types), result.index))
        return write_nest(nest, inputs, self.sizes, unroll=unroll + [1] * (len(shape) - len(unroll))).result

    def _sum(
        self, shape: Sequence[Size], inner: Sequence[Size], factors: list[ir.Value], term: Callable[..., Scalar]
    ) -> ir.Value:
        result, types, summed = tensor(shape, self.dtype), tuple(map(type_of, factors)), tuple(map(expr, inner))
        product = term(*sources(types), loop_index((*result.shape, *summed)))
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


def _least_gain(op: Op, steps: Sequence[Step]) -> float:
    """Raw pictures have blank parts, and sound has silences. Without a bias, those fail the call for every layer."""
    channels, *pixels = type_of(op.input).shape[1:]
    is_raw = len(pixels) == 1 or (FEW_CHANNELS - channels).is_nonnegative()
    return RISKY_GAIN if is_raw and not any(step.op["fn"] == "add" for step in steps) else GAIN


def _replace(op: Op, plan: Plan, steps: Sequence[Step], is_backward: bool, sizes: Sequence[ir.Value]) -> None:
    for step in steps[:-1]:  # The test reads all their numbers, which may be computed between them.
        step.op.operation.move_before(steps[-1].op.operation)
    with ir.InsertionPoint((steps[0].op if steps else op).operation), op.operation.location:
        verdict = Contrast(op, plan, steps, is_backward, sizes).test()
        op.result.replace_all_uses_with(_Writer(op, plan, sizes).convolution(verdict))
    op.operation.erase()


@define_pass
def winograd(module: ir.Operation) -> None:
    """Lower the convolutions that gain by it to Winograd's algorithm, if the module's `aicomp.winograd` allows it."""
    if not get_attribute(module, "winograd"):
        return
    hints, lanes = size_hints(module), lane_count(cpu_target_of(module))
    decisions, prepares = Decisions(module), is_enabled(module, "split-prepare")
    for function in functions(module):
        steady = {value for value, port in input_ports(function) if port.is_weight and prepares}
        is_backward = any(op.name == "graph.conv_filters" for op in operations(function.entry_block))
        for operation in operations(function.entry_block):
            if steady.issuperset(operation.operands):
                steady.update(operation.results)
            elif operation.name == "graph.conv":
                op = Op(operation)
                is_prepared, steps = op.operands[1] in steady, steps_after(op)
                if plan := choose_plan(op, is_prepared, _least_gain(op, steps), hints, lanes, decisions):
                    _replace(op, plan, steps, is_backward, size_arguments(function))
    decisions.save()
