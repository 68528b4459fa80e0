"""Tests at run time that Winograd's algorithm is nearly as accurate, on this image, as a direct convolution.

A direct result's rounding error is in proportion to its own terms. Winograd's is in proportion to what is in its whole
tile. So a result that has far larger inputs nearby than in its own window, as at the edge of padding or of a mask, is
swamped, and a normalisation would magnify that. So is one whose large inputs meet small weights.

    energy[pixel]   the sum over channels of input ** 2 * the filters' share for that channel: mean, most or least
    noise[tile]     the energy of all its inputs, by the mean share or the most
    signal[result]  the mean energy in its window, but of each pixel no more than UNEVEN * least * the tap's least share
    floor[result]   the sum over its window of |input| * the least |weight| in a band of filters, plus the least |bias|

The call fails unless mean noise <= limit ** 2 * (signal + (BIAS * the least bias) ** 2), which keeps the usual error
small, and most noise <= (SPREAD * floor) ** 2. No filter's terms add up to less than the floor, so that holds every
error to a share of them. Terms of one sign round worse than the noise says, so the floor caps the tile's results too.

A window of nothing but zeros is exempt, because its result is set to zero. A more accurate algorithm has a higher
`limit`, and each group is judged alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.filter_shares import TINY, Step, shares_of
from aicomp.passes.cpu.winograd_plans import Axis, Plan
from aicomp.passes.lower.graph_to_linalg import sources
from aicomp.runtime.program import Status
from aicomp.symbolic import ONE, ZERO, dense_strides, dot, expr

MAX_GROWTH = 200.0  # Of errors, by the algorithm and the contrast together. In ResNets, photographs' contrast is 5.
BACKWARD = 8  # Their gradients reach 22, and are only summed further. It is masks that have to be caught there.
BIAS = 10.0  # Of many biases, one is far smaller than the rest by chance.
SPREAD = 500.0  # Of the noise over the floor. Pretrained ResNets need about 300.
CAP = 2.0  # Results may be this many times as large as the noise may.
BACKWARD_SPREAD = 2  # Their gradients need more.
MAX_RESULT = 4096.0  # It bounds the absolute error of a result whose terms cancel.
LEAST_SIGNAL = 2e-38  # Of a pixel that is not zero. It is far less than TINY, and not subnormal.
MEAN, MOST, LEAST = ROWS = ZERO, ONE, expr(2)
TOTAL = scalar.total(DType.float32)


class Verdict(NamedTuple):
    """What is left for the transform of the results to do."""

    filled: ir.Value  # [sample, group, *pixels]: whether the window holds anything but zeros.
    caps: ir.Value  # [sample, group, *tiles, *interleaved images]: the limit on a result over its filter's size.
    sizes: ir.Value  # [group, filter, 1, 1]


class Contrast:
    """Writes the test for one convolution."""

    def __init__(self, op: Op, plan: Plan, steps: Sequence[Step], is_backward: bool, sizes: Sequence[ir.Value]) -> None:
        growth = math.prod(axis.algorithm.error_growth for axis in plan if axis.algorithm)
        self.limit = MAX_GROWTH / growth * (BACKWARD if is_backward else 1)
        self.spread = SPREAD * (BACKWARD_SPREAD if is_backward else 1)
        self.image, self.plan, self.shares, self.sizes = op.input, plan, shares_of(op, steps), sizes
        self.biases = [] if self.shares.least_bias is None else [self.shares.least_bias.value]
        self.window, self.results = tuple(expr(axis.window) for axis in plan), [axis.results for axis in plan]
        self.groups = type_of(op.input).shape[0], self.shares.sizes.shape[0]  # With the samples.
        self.tiles = [axis.tiles for axis in plan] + [expr(axis.images) for axis in plan]

    def test(self) -> Verdict:
        energies = self._energies()
        noises = self._noises(energies)
        filled = self._test_signal(energies, noises)
        return Verdict(filled, self._test_floors(self._floors(), filled, noises), self.shares.sizes.value)

    def _energies(self) -> ir.Value:
        """[sample, group, row, *pixels]"""
        operands = [self.image, *[each.value for each in self.shares.of_channels]]
        depth = self.shares.least_weights.shape[3]
        result = tensor((*self.groups, len(ROWS), *type_of(self.image).shape[2:]), DType.float32)
        sample, group, row, *at, channel = loop_index((*result.shape, depth))
        source, *factors = sources(map(type_of, operands))
        x = source[(sample, group * depth + channel, *at)]
        mean, most, least = (factor[(group, ZERO, channel, ZERO)] for factor in factors)
        energy = scalar.fma(x * x, mean, scalar.select(x.differs(0), x.like(TINY), 0))
        term = scalar.select(scalar.holds(-row), energy, x * x * scalar.select(scalar.holds(MOST - row), most, least))
        return self._reduce(result, operands, Reduction((depth,), "add", term), rows=len(ROWS), follows=True)

    def _noises(self, energies: ir.Value) -> ir.Value:
        """[sample, group, row, *tiles, *interleaved images]"""
        (source,), plan, rank = sources([type_of(energies)]), self.plan, len(self.plan)
        result = tensor((*self.groups, len((MEAN, MOST)), *self.tiles), DType.float32)
        reach = tuple(expr(axis.reach) for axis in plan)
        sample, group, row, *index = loop_index(result.shape + reach)
        firsts = map(Axis.first_result, plan, index[:rank], index[rank:-rank])
        at = map(Axis.input, plan, firsts, index[-rank:])
        return self._reduce(result, [energies], Reduction(reach, "add", source.padded((sample, group, row, *at), 0)))

    def _test_signal(self, energies: ir.Value, noises: ir.Value) -> ir.Value:
        operands, plan = [energies, noises, self.shares.of_taps.value, *self.biases], self.plan
        source, of_tiles, of_taps, *biases = sources(map(type_of, operands))
        result = tensor((*self.groups, *self.results), DType.bool)
        (sample, group, *index), taps = result.index, loop_index(result.shape + self.window)[result.rank :]
        at = [*map(Axis.input, plan, index, taps)]
        energy, least = (source.padded((sample, group, row, *at), 0) for row in (MEAN, LEAST))
        credit = scalar.fma(least, of_taps[(group, ZERO, ZERO, dot(taps, dense_strides(self.window)))], LEAST_SIGNAL)
        credits = [bias[(group, ZERO, ZERO, ZERO)] * BIAS for bias in biases]
        signal = sum((bias * bias for bias in credits), TOTAL)
        noise = of_tiles[(sample, group, MEAN, *map(Axis.tile_of, plan, index), *map(Axis.image_of, plan, index))]
        passes = (noise < math.inf) & ((noise <= signal * self.limit**2) | TOTAL.equals(0))
        body = scalar.check(passes, TOTAL > 0, Status.NOT_FINITE)
        return self._reduce(result, operands, Reduction(self.window, "add", scalar.lesser(credit, energy)), body)

    def _floors(self) -> ir.Value:
        """Without the bias: [sample, group, band, *pixels]"""
        operands, rank = [self.image, self.shares.least_weights.value], len(self.plan)
        _, bands, _, depth, _ = self.shares.least_weights.shape
        result, inner = tensor((*self.groups, bands, *self.results), DType.float32), (depth, *self.window)
        sample, group, band, *index = loop_index(result.shape + inner)
        channel, *taps = index[rank:]
        source, weights = sources(map(type_of, operands))
        x = source.padded((sample, group * depth + channel, *map(Axis.input, self.plan, index, taps)), 0)
        term = abs(x) * weights[(group, band, ZERO, channel, dot(taps, dense_strides(self.window)))]
        nest = Nest(result, tuple(map(type_of, operands)), TOTAL, Reduction(inner, "add", term))
        return write_nest(nest, operands, self.sizes, follows=True).result

    def _test_floors(self, floors: ir.Value, filled: ir.Value, noises: ir.Value) -> ir.Value:
        """It gives the caps."""
        operands = [floors, filled, noises, self.shares.largest_size.value, *self.biases]
        plan, rank = self.plan, len(self.plan)
        source, is_filled, of_tiles, largest, *biases = sources(map(type_of, operands))
        result = tensor((*self.groups, *self.tiles), DType.float32)
        inner = (source.shape[2], *[expr(axis.outputs) for axis in plan])
        (sample, group, *tile), (band, *numbers) = result.index, loop_index(result.shape + inner)[result.rank :]
        firsts = map(Axis.first_result, plan, tile[:rank], tile[rank:])
        at = [first + number * axis.images for axis, first, number in zip(plan, firsts, numbers, strict=True)]
        term = scalar.select(
            is_filled.padded((sample, group, *at), False), source.padded((sample, group, band, *at), 0), math.inf
        )
        of_group = group, ZERO, ZERO, ZERO
        most = sum((bias[of_group] for bias in biases), TOTAL) * self.spread
        cap = scalar.lesser(most * CAP, MAX_RESULT / largest[of_group])
        body = scalar.check(of_tiles[(sample, group, MOST, *tile)] <= most * most, cap, Status.NOT_FINITE)
        return self._reduce(result, operands, Reduction(inner, "min", term), body)

    def _reduce(
        self,
        result: Tensor,
        operands: Sequence[ir.Value],
        reduction: Reduction,
        body: Scalar = TOTAL,
        rows: int = 1,
        **attributes: bool,
    ) -> ir.Value:
        """Its tile is one vector for each of the rows along axis 2. More would cost more to compile than they save."""
        nest = Nest(result, tuple(map(type_of, operands)), body, reduction)
        unroll = [rows if axis == 2 else 1 for axis in range(result.rank)]
        return write_nest(nest, operands, self.sizes, unroll=unroll, **attributes).result
