"""The two ways to sum `x * ((level - zero) * scale)`, where a group of steps shares the zero and the scale.

With many rows of `x`, a weight is made once for them all, by one multiply-add. With few, that would be most of the
work, so each group is summed first: `scale * sum(x * level) - scale * zero * sum(x)`.
"""

from typing import NamedTuple

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.dtypes import DType

FEW_ROWS = 3


class ScaledSum(NamedTuple):
    other: Scalar  # x
    level: Scalar
    scale: Scalar
    offset: Scalar  # -zero * scale
    last_outer_loop: int  # The loops after it run within one group.

    @property
    def term(self) -> Scalar:
        return self.other * scalar.fma(self.level, self.scale, self.offset)

    @property
    def unscaled_term(self) -> Scalar:
        """A field needs only a mask if it stays in its place, and `x` makes up for that by a power of two."""
        masked = self.level.args[0] if self.level.op == "arith.sitofp" else self.level
        if masked.op != "arith.andi" or masked.args[0].op != "arith.shrsi" or masked.args[1].op != "constant":
            return self.other * self.level
        (word, shift), mask = masked.args[0].args, masked.args[1]
        # The top field would read as negative, so it moves after all.
        stays = shift < 32 - mask.data.bit_length()
        field = scalar.select(stays, word & mask << shift, masked).to(DType.float32)
        return self.other * (127 - scalar.select(stays, shift, 0) << 23).bitcast(DType.float32) * field


def find_scaled_sum(nest: Nest) -> ScaledSum | None:
    for weight, other in zip(nest.factors, nest.factors[::-1], strict=True):
        if weight.op == "arith.mulf" and weight.args[0].op == "arith.subf" and weight.dtype == DType.float32:
            (level, zero), scale = weight.args[0].args, weight.args[1]
            last = max([nest.type.rank - 1, *nest.axes_of(zero), *nest.axes_of(scale)])
            if any(extent != 1 for extent in nest.extents[last + 1 :]):
                return ScaledSum(other, level, scale, -zero * scale, last)
    return None
