"""How the lanes of a vector walk through a tensor."""

from functools import lru_cache

from aicomp.symbolic import CACHE_SIZE, Expr, Shape, Variable, ceil_divide, expr
from aicomp.target import CpuTarget

NO_LANES = -1  # In `aicomp.lanes`, for a nest with nothing to vectorise.


def lane_count(target: CpuTarget) -> int:
    """Every vector has as many lanes as a register has float32s. Wider elements take two registers."""
    return target.vector_bytes // 4


@lru_cache(CACHE_SIZE)
def lane_stride(offset: Expr, loop: Variable, lanes: int) -> Expr | None:
    """The step from one lane to the next in a vector along the loop, or None if it is not regular."""
    if (stride := offset.stride(loop)) is not None:
        return stride
    assert loop.extent is not None
    vectors = ceil_divide(loop.extent, lanes)
    lane = Variable("v", 0, loop.extent if vectors == 1 else expr(lanes))
    first = 0 if vectors == 1 else Variable("q", 0, vectors).expr * lanes
    return offset.substitute({loop: lane.expr + first}).stride(lane)


def minor_axis(index: Shape, loop: Variable) -> int | None:
    """The axis of a tensor that the loop steps along one element at a time, carries aside."""
    return max((axis for axis, position in enumerate(index) if position.terms.get((loop,)) == 1), default=None)
