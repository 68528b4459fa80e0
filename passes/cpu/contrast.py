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
from dataclasses import replace

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.array import Array, indices, where
from aicomp.dialects.graph import Op
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, loop_index, tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.filter_shares import TINY, Shares, Step, shares_of
from aicomp.passes.cpu.winograd_plans import Axis, Plan
from aicomp.passes.lower.graph_to_linalg import Source
from aicomp.runtime.program import Status
from aicomp.symbolic import ONE, ZERO, Shape, dense_strides, dot, expr

MAX_GROWTH = 200.0  # Of errors, by the algorithm and the contrast together.
LEAST_LIMIT = 12.0  # In ResNets, photographs reach a contrast of 5.
BACKWARD = 8  # Their gradients reach 22, and are only summed further. It is masks that have to be caught there.
BIAS = 100.0  # Of many biases, one is far smaller than the rest by chance.
LEAST_SIGNAL = 2e-38  # Of a pixel that is not zero. It is far less than TINY, and not subnormal.


class Contrast:
    """Writes the tests for one op. Each gives whether the windows hold anything but zeros: [sample, group, *pixels]."""

    def __init__(self, op: Op, plan: Plan, is_backward: bool, sizes: Sequence[ir.Value]) -> None:
        growth = math.prod(axis.algorithm.error_growth for axis in plan if axis.algorithm)
        self.limit = max(LEAST_LIMIT, MAX_GROWTH / growth) * (BACKWARD if is_backward else 1)
        self.op, self.plan, self.sizes = op, plan, sizes

    def of_image(self, steps: Sequence[Step]) -> ir.Value:
        """For the filters' gradient all channels count alike, and it vouches for each filter as a whole."""
        shares = shares_of(self.op, steps) if self.op.name == "conv" else None
        energies = self._energies(self.op.input, shares)
        return self._judge(energies, self.plan, [0] * len(self.plan), shares)

    def of_gradient(self) -> ir.Value:
        """This vouches for each channel of the filters' gradient. A window is the results that read one input."""
        energies = Array(self._energies(self.op.operands[1], None))
        for number, axis in enumerate(self.plan, 3):
            energies = _with_gaps(energies, number, axis.stride)
        pixels = zip(self.plan, type_of(self.op.input).shape[2:], strict=True)
        plan = tuple(replace(axis, results=size, stride=1, low=axis.window - 1 - axis.low) for axis, size in pixels)
        # These are not the algorithm's tiles, so they reach as far as any of those could.
        return self._judge(energies.value, plan, [(axis.outputs - 1) * axis.stride for axis in self.plan], None)

    def _energies(self, image: ir.Value, shares: Shares | None) -> ir.Value:
        """[sample, group, row, *pixels]. With shares there is a second row, of the least."""
        batch, channels, *pixels = type_of(image).shape
        weights = [shares.mean.value, shares.least.value] if shares else []
        depth = shares.mean.shape[2] if shares else channels
        result = tensor((batch, channels // depth, 1 + bool(shares), *pixels), DType.float32)
        sample, group, row, *at, channel = loop_index((*result.shape, depth))
        source, *factors = _sources([image, *weights])
        x = source[(sample, group * depth + channel, *at)]
        mean, *least = [factor[(group, ZERO, channel, ZERO)] for factor in factors] or [x.like(1)]
        term = scalar.fma(x * x, mean, scalar.select(x.differs(0), x.like(TINY), 0))
        if least:
            term = scalar.select(scalar.holds(-row), term, x * x * least[0])
        return self._sum(result, (depth,), [image, *weights], term, rows=int(result.shape[2]), follows=True)

    def _noise(self, energies: ir.Value, plan: Plan, margins: Sequence[int]) -> ir.Value:
        """[sample, group, *tiles, *interleaved images]"""
        (source,), rank = _sources([energies]), len(plan)
        result = tensor((*source.shape[:2], *[a.tiles for a in plan], *[a.images for a in plan]), DType.float32)
        reach = tuple(expr(axis.reach + 2 * margin) for axis, margin in zip(plan, margins, strict=True))
        sample, group, *index = loop_index(result.shape + reach)
        firsts = map(Axis.first_result, plan, index[:rank], index[rank:-rank])
        numbers = [number - margin for number, margin in zip(index[-rank:], margins, strict=True)]
        at = map(Axis.input, plan, firsts, numbers)
        return self._sum(result, reach, [energies], source.padded((sample, group, ZERO, *at), 0))

    def _judge(self, energies: ir.Value, plan: Plan, margins: Sequence[int], shares: Shares | None) -> ir.Value:
        others = [each.value for each in shares[2:] if each is not None] if shares else []
        operands = [energies, self._noise(energies, plan, margins), *others]
        source, noises, *leasts = _sources(operands)
        result = tensor((*source.shape[:2], *[axis.results for axis in plan]), DType.bool)
        window = tuple(expr(axis.window) for axis in plan)
        (sample, group, *index), taps = result.index, loop_index(result.shape + window)[result.rank :]
        at = tuple(map(Axis.input, plan, index, taps))
        term, signal = source.padded((sample, group, ZERO, *at), 0), scalar.total(DType.float32)
        floor = signal
        if leasts:
            share = leasts[0][(group, ZERO, ZERO, dot(taps, dense_strides(window)))]
            most = scalar.fma(source.padded((sample, group, ONE, *at), 0), share, LEAST_SIGNAL)
            term = scalar.select(most < term, most, term)
            floor = sum((bias[(group, ZERO, ZERO, ZERO)] * BIAS for bias in leasts[1:]), signal)
        noise = noises[(sample, group, *map(Axis.tile_of, plan, index), *map(Axis.image_of, plan, index))]
        passes = (noise < math.inf) & ((noise <= floor * self.limit**2) | signal.equals(0))
        return self._sum(result, window, operands, term, scalar.check(passes, signal > 0, Status.NOT_FINITE))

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


def _sources(operands: Sequence[ir.Value]) -> list[Source]:
    return [Source(number, type_of(value)) for number, value in enumerate(operands)]


def _with_gaps(array: Array, axis: int, stride: int) -> Array:
    """With zeros between its elements, so that they are that far apart."""
    if stride == 1:
        return array
    spread = array.along(axis, array.shape[axis] * stride, lambda i: i // stride)
    return where(indices(spread.shape, lambda *i: i[axis] % stride).equals(0), spread, 0)
