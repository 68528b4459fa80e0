"""Winograd's F(m x m, 3 x 3): a convolution as (m + 2)^2 matmuls between two transforms, with up to 4x fewer products.

    U = G w G'      V = B' x B, for each tile of x      M = sum over channels of U * V      y = A' M A

The filters' gradient is the same backwards: G' (sum over tiles of V * A g A') G, for the result's gradient g.

They are ordinary nests, so U is prepared ahead if w is a weight, and V and M become stages of one kernel. Each
transform selects its row of the matrix by its index, and `aicomp.unroll` makes that a constant. The transforms mix a
tile's pixels, so an infinity would become NaN in its neighbours. A result that is not finite therefore fails the call,
which then runs again without this pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions, input_ports, operations, size_arguments, size_hints
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.choose_lanes import WEIGHT_RATE
from aicomp.passes.cpu.costs.kernel_cost import MEMORY_RATE
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.decisions import Decisions
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.passes.lower.work import SIMPLE
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.runtime.program import Status
from aicomp.symbolic import Expr, Size, ceil_divide, expr

Vector = Sequence[Scalar]


class Algorithm(NamedTuple):
    outputs: int  # m
    weight: Callable[..., Vector]  # G
    input: Callable[..., Vector]  # B'
    output: Callable[..., Vector]  # A'
    weight_back: Callable[..., Vector]  # G'
    output_back: Callable[..., Vector]  # A
    transform_cycles: float  # For one vector of one tile, in or out.


def _weight_4(g0: Scalar, g1: Scalar, g2: Scalar) -> Vector:
    near, far = g0 + g2, g0 + g2 * 4
    return (
        g0 * (1 / 4),
        (near + g1) * (-1 / 6),
        (near - g1) * (-1 / 6),
        (far + g1 * 2) * (1 / 24),
        (far - g1 * 2) * (1 / 24),
        g2,
    )


def _input_4(d0: Scalar, d1: Scalar, d2: Scalar, d3: Scalar, d4: Scalar, d5: Scalar) -> Vector:
    fma = scalar.fma
    even, odd = fma(d2, -4, d4), fma(d1, -4, d3)
    ends = [fma(a, 4, fma(b, -5, c)) for a, b, c in ((d0, d2, d4), (d1, d3, d5))]
    return ends[0], even + odd, even - odd, fma(d3 - d1, 2, d4 - d2), fma(d3 - d1, -2, d4 - d2), ends[1]


def _output_4(m0: Scalar, m1: Scalar, m2: Scalar, m3: Scalar, m4: Scalar, m5: Scalar) -> Vector:
    fma = scalar.fma
    return m0 + (m1 + m2) + (m3 + m4), fma(m3 - m4, 2, m1 - m2), fma(m3 + m4, 4, m1 + m2), fma(m3 - m4, 8, m1 - m2) + m5


def _weight_back_4(p0: Scalar, p1: Scalar, p2: Scalar, p3: Scalar, p4: Scalar, p5: Scalar) -> Vector:
    fma, near = scalar.fma, (p1 + p2) * (-1 / 6)
    first, last = fma(p0, 1 / 4, fma(p3 + p4, 1 / 24, near)), fma(p3 + p4, 1 / 6, near) + p5
    return first, fma(p3 - p4, 1 / 12, (p2 - p1) * (1 / 6)), last


def _output_back_4(y0: Scalar, y1: Scalar, y2: Scalar, y3: Scalar) -> Vector:
    fma = scalar.fma
    even, odd = fma(y2, 4, y0), fma(y3, 4, y1)
    return y0, (y0 + y2) + (y1 + y3), (y0 + y2) - (y1 + y3), fma(odd, 2, even), fma(odd, -2, even), y3


# Interpolation at 0, 1, -1 and infinity; and at 2 and -2 as well.
ALGORITHMS = (
    Algorithm(
        2,
        lambda g0, g1, g2: (g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2),
        lambda d0, d1, d2, d3: (d0 - d2, d1 + d2, d2 - d1, d1 - d3),
        lambda m0, m1, m2, m3: (m0 + m1 + m2, m1 - m2 - m3),
        lambda p0, p1, p2, p3: (p0 + (p1 + p2) * 0.5, (p1 - p2) * 0.5, (p1 + p2) * 0.5 + p3),
        lambda y0, y1: (y0, y0 + y1, y0 - y1, y1 * -1),
        50,
    ),
    Algorithm(4, _weight_4, _input_4, _output_4, _weight_back_4, _output_back_4, 140),
)
GAIN = 1.15  # It must win by this much, since it costs memory and a little accuracy.


def _transform(
    apply: Callable[..., Vector], side: int, element: Callable[[int, int], Scalar], row: Expr, column: Expr
) -> Scalar:
    def pick(options: Vector, position: Expr) -> Scalar:
        chosen = options[0]
        for number, option in enumerate(options[1:], 1):
            chosen = scalar.select(scalar.holds(position - number), option, chosen)
        return chosen

    return pick(apply(*[pick(apply(*[element(i, j) for i in range(side)]), row) for j in range(side)]), column)


def _choose(op: Op, is_prepared: bool, hints: Sequence[int], lanes: int, decisions: Decisions) -> Algorithm | None:
    """Unless the filters' transform `is_prepared` ahead, each call pays for it."""
    source, other = map(type_of, op.operands)
    if op.name == "conv":
        result, is_plain = op.type, other.shape[1:] == (source.shape[1], expr(3), expr(3))
    else:
        result, is_plain = other, op["window"] == (3, 3) and op["groups"] == 1
    is_plain = is_plain and op["strides"] == op["dilations"] == (1, 1) and source.dtype == DType.float32
    if not is_plain or not result.shape[1].is_constant:
        return None
    batch, filters, height, width = (size.evaluate(hints) for size in result.shape)
    channels = source.shape[1].evaluate(hints)

    def cycles(outputs: int, points: int, transform_cycles: float) -> float:
        tiles = batch * math.ceil(height / outputs) * math.ceil(width / outputs)
        products = tiles * points * channels * math.ceil(filters / lanes) * SIMPLE
        transforms = tiles * (math.ceil(channels / lanes) + math.ceil(filters / lanes)) * transform_cycles
        if is_prepared:
            return float(max(products, 4 * points * channels * filters / WEIGHT_RATE) + transforms)
        transforms += channels * math.ceil(filters / lanes) * transform_cycles
        # Transformed filters go through memory, whereas their gradient is transformed back while it is in the cache.
        return float(
            products
            + transforms
            + (op.name == "conv" and outputs > 1) * 2 * 4 * points * channels * filters / MEMORY_RATE
        )

    named = {f"F({algorithm.outputs},3)": algorithm for algorithm in ALGORITHMS}
    costs = {name: GAIN * cycles(a.outputs, (a.outputs + 2) ** 2, a.transform_cycles) for name, a in named.items()}
    costs["direct"] = cycles(1, 9, 0)
    return named.get(decisions.choose(lambda: f"algorithm {source} to {op.type}", sorted(costs, key=costs.__getitem__)))


class _Writer:
    """Writes the nests for one op. A transformed image is [row, column, sample, channel, tile down, tile across]."""

    def __init__(self, op: Op, algorithm: Algorithm, sizes: Sequence[ir.Value]) -> None:
        self.op, self.algorithm, self.sizes = op, algorithm, sizes
        self.m, self.side, self.dtype = algorithm.outputs, algorithm.outputs + 2, op.type.dtype
        self.batch, self.filters, *image = (op.type if op.name == "conv" else type_of(op.operands[1])).shape
        self.channels, self.tiles = type_of(op.input).shape[1], [ceil_divide(size, self.m) for size in image]

    def convolution(self) -> ir.Value:
        m, side, algorithm = self.m, self.side, self.algorithm

        def weights(w: Source, a: Expr, b: Expr, k: Expr, c: Expr) -> Scalar:
            return _transform(algorithm.weight, 3, lambda i, j: w[k, c, expr(i), expr(j)], a, b)

        def term(v: Source, u: Source, a: Expr, b: Expr, n: Expr, k: Expr, y: Expr, x: Expr, c: Expr) -> Scalar:
            return v[a, b, n, c, y, x] * u[a, b, k, c]

        def outputs(products: Source, n: Expr, k: Expr, y: Expr, x: Expr) -> Scalar:
            def product(a: int, b: int) -> Scalar:
                return products[expr(a), expr(b), n, k, y // m, x // m]

            return _finite(_transform(algorithm.output, side, product, y % m, x % m))

        inputs = self._tiled(self.op.input, algorithm.input, side, self.op["low"])
        shape = (side, side, self.filters, self.channels)
        factors = [inputs, self._map(shape, self.op.operands[1], weights, [side, side, 1, 1])]
        products = self._sum((side, side, self.batch, self.filters, *self.tiles), [self.channels], factors, term)
        return self._map(self.op.type.shape, products, outputs, [1, 1, m, m])

    def filters_gradient(self) -> ir.Value:
        side, algorithm = self.side, self.algorithm

        def term(v: Source, g: Source, a: Expr, b: Expr, k: Expr, c: Expr, n: Expr, y: Expr, x: Expr) -> Scalar:
            return v[a, b, n, c, y, x] * g[a, b, n, k, y, x]

        def weights(products: Source, k: Expr, c: Expr, tap: Expr) -> Scalar:
            def product(a: int, b: int) -> Scalar:
                return products[expr(a), expr(b), k, c]

            return _finite(_transform(algorithm.weight_back, side, product, tap // 3, tap % 3))

        factors = [
            self._tiled(self.op.input, algorithm.input, side, self.op["low"]),
            self._tiled(self.op.operands[1], algorithm.output_back, self.m, (0, 0)),
        ]
        products = self._sum((side, side, self.filters, self.channels), [self.batch, *self.tiles], factors, term)
        return self._map(self.op.type.shape, products, weights, [1, 1, 9])

    def _tiled(self, image: ir.Value, apply: Callable[..., Vector], span: int, low: Sequence[int]) -> ir.Value:
        def body(x: Source, a: Expr, b: Expr, n: Expr, c: Expr, down: Expr, across: Expr) -> Scalar:
            def pixel(i: int, j: int) -> Scalar:
                return x.padded((n, c, down * self.m + i - low[0], across * self.m + j - low[1]), 0)

            return _transform(apply, span, pixel, a, b)

        shape: list[Size] = [self.side, self.side, *type_of(image).shape[:2], *self.tiles]
        return self._map(shape, image, body, [self.side, self.side, 1, 1, 1, 1])

    def _map(self, shape: Sequence[Size], input: ir.Value, body: Callable[..., Scalar], unroll: list[int]) -> ir.Value:
        result, source = tensor(shape, self.dtype), type_of(input)
        nest = Nest(result, (source,), body(Source(0, source), *result.index))
        return write_nest(nest, [input], self.sizes, unroll=unroll).result

    def _sum(
        self, shape: Sequence[Size], inner: Sequence[Expr], factors: list[ir.Value], term: Callable[..., Scalar]
    ) -> ir.Value:
        result, types = tensor(shape, self.dtype), tuple(map(type_of, factors))
        product = term(Source(0, types[0]), Source(1, types[1]), *loop_index((*result.shape, *inner)))
        nest = Nest(result, types, scalar.total(self.dtype), Reduction(tuple(inner), "add", product))
        return write_nest(nest, factors, self.sizes).result


def _finite(value: Scalar) -> Scalar:
    return scalar.check(abs(value) < math.inf, value, Status.NOT_FINITE)


@define_pass
def winograd(module: ir.Operation) -> None:
    """Lower the 3x3 convolutions, and their filters' gradients, that gain by it to Winograd's algorithm."""
    hints, lanes = size_hints(module), lane_count(cpu_target_of(module))
    decisions, prepares = Decisions(module), is_enabled(module, "split-prepare")
    for function in functions(module):
        steady = {value for value, port in input_ports(function) if port.is_weight and prepares}
        for operation in operations(function.entry_block):
            if steady.issuperset(operation.operands):
                steady.update(operation.results)
            elif operation.name in ("graph.conv", "graph.conv_filters"):
                op = Op(operation)
                if algorithm := _choose(op, op.name == "conv" and op.operands[1] in steady, hints, lanes, decisions):
                    with ir.InsertionPoint(operation), operation.location:
                        writer = _Writer(op, algorithm, size_arguments(function))
                        op.result.replace_all_uses_with(
                            writer.convolution() if op.name == "conv" else writer.filters_gradient()
                        )
                    operation.erase()
    decisions.save()
