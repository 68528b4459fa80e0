"""Winograd's F(m x m, 3 x 3): a convolution as (m + 2)^2 matmuls between two transforms, with up to 4x fewer products.

    U = G w G'      V = B' x B, for each tile of x      M = sum over channels of U * V      y = A' M A

They are ordinary nests, so U is prepared ahead, and V and M become stages of one kernel. Each transform selects its
row of the matrix by its index, and `aicomp.unroll` makes that a constant. The transforms mix a tile's pixels, so an
infinity would become NaN in its neighbours. A result that is not finite therefore fails the call, which then runs
again without this pass.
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
from aicomp.passes.cpu.vectors import lane_count
from aicomp.passes.decisions import Decisions
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.passes.lower.work import SIMPLE
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.runtime.program import Status
from aicomp.symbolic import Expr, ceil_divide, expr

Vector = Sequence[Scalar]


class Algorithm(NamedTuple):
    outputs: int  # m
    weight: Callable[..., Vector]  # G
    input: Callable[..., Vector]  # B'
    output: Callable[..., Vector]  # A'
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


# Interpolation at 0, 1, -1 and infinity; and at 2 and -2 as well.
ALGORITHMS = (
    Algorithm(
        2,
        lambda g0, g1, g2: (g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2),
        lambda d0, d1, d2, d3: (d0 - d2, d1 + d2, d2 - d1, d1 - d3),
        lambda m0, m1, m2, m3: (m0 + m1 + m2, m1 - m2 - m3),
        50,
    ),
    Algorithm(4, _weight_4, _input_4, _output_4, 140),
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


def _choose(op: Op, hints: Sequence[int], lanes: int, decisions: Decisions) -> Algorithm | None:
    source, weight = map(type_of, op.operands)
    plain = op["strides"] == op["dilations"] == (1, 1) and weight.shape[1:] == (source.shape[1], expr(3), expr(3))
    if not plain or source.dtype != DType.float32 or not all(size.is_constant for size in op.type.shape[1:]):
        return None
    batch, filters, height, width = (size.evaluate(hints) for size in op.type.shape)
    channels = weight.shape[1].evaluate(hints)

    def cycles(outputs: int, points: int, transform_cycles: float) -> float:
        tiles = batch * math.ceil(height / outputs) * math.ceil(width / outputs)
        products = tiles * points * channels * math.ceil(filters / lanes) * SIMPLE
        transforms = tiles * (math.ceil(channels / lanes) + math.ceil(filters / lanes)) * transform_cycles
        return float(max(products, 4 * points * channels * filters / WEIGHT_RATE) + transforms)

    named = {f"F({algorithm.outputs},3)": algorithm for algorithm in ALGORITHMS}
    costs = {name: GAIN * cycles(a.outputs, (a.outputs + 2) ** 2, a.transform_cycles) for name, a in named.items()}
    costs["direct"] = cycles(1, 9, 0)
    return named.get(decisions.choose(lambda: f"algorithm {source} to {op.type}", sorted(costs, key=costs.__getitem__)))


def _lower(op: Op, algorithm: Algorithm, sizes: Sequence[ir.Value]) -> ir.Value:
    m, side, dtype = algorithm.outputs, algorithm.outputs + 2, op.type.dtype
    (batch, filters, *image), channels, (top, left) = op.type.shape, type_of(op.input).shape[1], op["low"]
    tiles = [ceil_divide(size, m) for size in image]

    def build(
        shape: Sequence[Expr | int], inputs: list[ir.Value], body: Callable[..., Scalar], unroll: list[int]
    ) -> ir.Value:
        result, types = tensor(shape, dtype), tuple(map(type_of, inputs))
        nest = Nest(result, types, body(Source(0, types[0]), *result.index))
        return write_nest(nest, inputs, sizes, unroll=unroll).result

    def weights(w: Source, a: Expr, b: Expr, k: Expr, c: Expr) -> Scalar:
        return _transform(algorithm.weight, 3, lambda i, j: w[k, c, expr(i), expr(j)], a, b)

    def inputs(x: Source, a: Expr, b: Expr, n: Expr, c: Expr, down: Expr, across: Expr) -> Scalar:
        def pixel(i: int, j: int) -> Scalar:
            return x.padded((n, c, down * m + i - top, across * m + j - left), 0)

        return _transform(algorithm.input, side, pixel, a, b)

    def outputs(products: Source, n: Expr, k: Expr, y: Expr, x: Expr) -> Scalar:
        value = _transform(
            algorithm.output, side, lambda a, b: products[expr(a), expr(b), n, k, y // m, x // m], y % m, x % m
        )
        return scalar.check(abs(value) < math.inf, value, Status.NOT_FINITE)

    factors = [
        build((side, side, batch, channels, *tiles), [op.input], inputs, [side, side, 1, 1, 1, 1]),
        build((side, side, filters, channels), [op.operands[1]], weights, [side, side, 1, 1]),
    ]
    result, types = tensor((side, side, batch, filters, *tiles), dtype), tuple(map(type_of, factors))
    a, b, n, k, down, across, c = loop_index((*result.shape, channels))
    term = Source(0, types[0])[a, b, n, c, down, across] * Source(1, types[1])[a, b, k, c]
    products = write_nest(Nest(result, types, scalar.total(dtype), Reduction((channels,), "add", term)), factors, sizes)
    return build(op.type.shape, [products.result], outputs, [1, 1, m, m])


@define_pass
def winograd(module: ir.Operation) -> None:
    """Lower the 3x3 convolutions that gain by it to Winograd's algorithm."""
    hints, lanes = size_hints(module), lane_count(cpu_target_of(module))
    decisions = Decisions(module)
    for function in functions(module) if is_enabled(module, "split-prepare") else ():
        steady = {value for value, port in input_ports(function) if port.is_weight}
        for operation in operations(function.entry_block):
            if steady.issuperset(operation.operands):
                steady.update(operation.results)
                continue
            has_steady_filters = operation.name == "graph.conv" and operation.operands[1] in steady
            if has_steady_filters and (algorithm := _choose(op := Op(operation), hints, lanes, decisions)):
                with ir.InsertionPoint(operation), operation.location:
                    op.result.replace_all_uses_with(_lower(op, algorithm, size_arguments(function)))
                operation.erase()
    decisions.save()
