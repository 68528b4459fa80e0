"""Tests at run time that Winograd's algorithm is nearly as accurate, on this image, as a direct convolution.

A direct result's rounding error is in proportion to what is in its window, and to its bias. Winograd's is in proportion
to what is in its whole tile. So a result that has far larger inputs nearby than in its own window, as at the edge of
padding or of a mask, is swamped, and a normalisation would magnify that.

    energy[pixel]   the sum over channels of input ** 2 * the filters' mean share for that channel
    least[pixel]    the same with their least share, so that it counts only what every filter reads, at every tap
    noise[tile]     the energy of all its inputs
    signal[result]  the energy in its window, but of each pixel no more than UNEVEN * least * the tap's least share

The call fails unless noise <= limit ** 2 * (signal + BIAS * the least bias ** 2). A window of nothing but zeros is
exempt, because its result is set to zero. A more accurate algorithm has a higher limit, and each group is judged alone.
"""

import math
from collections.abc import Sequence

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
from aicomp.symbolic import ONE, ZERO, Shape, dense_strides, dot, expr

MAX_GROWTH = 200.0  # Of errors, by the algorithm and the contrast together.
LEAST_LIMIT = 12.0  # In ResNets, photographs reach a contrast of 5.
BACKWARD = 8  # Their gradients reach 22, and are only summed further. It is masks that have to be caught there.
BIAS = 100.0  # Of many biases, one is far smaller than the rest by chance.
LEAST_SIGNAL = 2e-38  # Of a pixel that is not zero. It is far less than TINY, and not subnormal.
ROWS = ZERO, ONE  # Of the energy and of the least.


class Contrast:
    """Writes the test for one convolution."""

    def __init__(self, op: Op, plan: Plan, steps: Sequence[Step], is_backward: bool, sizes: Sequence[ir.Value]) -> None:
        growth = math.prod(axis.algorithm.error_growth for axis in plan if axis.algorithm)
        self.limit = max(LEAST_LIMIT, MAX_GROWTH / growth) * (BACKWARD if is_backward else 1)
        self.image, self.plan, self.shares, self.sizes = op.input, plan, shares_of(op, steps), sizes

    def test(self) -> ir.Value:
        """It gives whether the windows hold anything but zeros: [sample, group, *pixels]."""
        plan, energies = self.plan, self._energies()
        shares = [each.value for each in (self.shares.least_of_taps, self.shares.least_bias) if each is not None]
        operands = [energies, self._noise(energies), *shares]
        source, noises, of_taps, *biases = sources(map(type_of, operands))
        result = tensor((*source.shape[:2], *[axis.results for axis in plan]), DType.bool)
        window = tuple(expr(axis.window) for axis in plan)
        (sample, group, *index), taps = result.index, loop_index(result.shape + window)[result.rank :]
        energy, least = (source.padded((sample, group, row, *map(Axis.input, plan, index, taps)), 0) for row in ROWS)
        most = scalar.fma(least, of_taps[(group, ZERO, ZERO, dot(taps, dense_strides(window)))], LEAST_SIGNAL)
        signal = scalar.total(DType.float32)
        floor = sum((bias[(group, ZERO, ZERO, ZERO)] * BIAS for bias in biases), signal)
        noise = noises[(sample, group, *map(Axis.tile_of, plan, index), *map(Axis.image_of, plan, index))]
        passes = (noise < math.inf) & ((noise <= floor * self.limit**2) | signal.equals(0))
        term = scalar.lesser(most, energy)
        return self._sum(result, window, operands, term, scalar.check(passes, signal > 0, Status.NOT_FINITE))

    def _energies(self) -> ir.Value:
        """[sample, group, row, *pixels]"""
        batch, channels, *pixels = type_of(self.image).shape
        operands, depth = [self.image, self.shares.mean.value, self.shares.least.value], self.shares.mean.shape[2]
        result = tensor((batch, channels // depth, len(ROWS), *pixels), DType.float32)
        sample, group, row, *at, channel = loop_index((*result.shape, depth))
        source, *factors = sources(map(type_of, operands))
        x = source[(sample, group * depth + channel, *at)]
        mean, least = (factor[(group, ZERO, channel, ZERO)] for factor in factors)
        energy = scalar.fma(x * x, mean, scalar.select(x.differs(0), x.like(TINY), 0))
        term = scalar.select(scalar.holds(-row), energy, x * x * least)
        return self._sum(result, (depth,), operands, term, rows=len(ROWS), follows=True)

    def _noise(self, energies: ir.Value) -> ir.Value:
        """[sample, group, *tiles, *interleaved images]"""
        (source,), plan, rank = sources([type_of(energies)]), self.plan, len(self.plan)
        result = tensor((*source.shape[:2], *[a.tiles for a in plan], *[a.images for a in plan]), DType.float32)
        reach = tuple(expr(axis.reach) for axis in plan)
        sample, group, *index = loop_index(result.shape + reach)
        firsts = map(Axis.first_result, plan, index[:rank], index[rank:-rank])
        at = map(Axis.input, plan, firsts, index[-rank:])
        return self._sum(result, reach, [energies], source.padded((sample, group, ZERO, *at), 0))

    def _sum(
        self,
        result: Tensor,
        inner: Shape,
        operands: Sequence[ir.Value],
        term: Scalar,
        body: Scalar | None = None,
        rows: int = 1,
        **attributes: bool,
    ) -> ir.Value:
        """Its tile is one vector for each of the rows along axis 2. More would cost more to compile than they save."""
        types, total = tuple(map(type_of, operands)), scalar.total(DType.float32)
        nest = Nest(result, types, total if body is None else body, Reduction(inner, "add", term))
        unroll = [rows if axis == 2 else 1 for axis in range(result.rank)]
        return write_nest(nest, operands, self.sizes, unroll=unroll, **attributes).result
