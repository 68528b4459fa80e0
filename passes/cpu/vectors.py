"""How the lanes of a vector walk through a tensor."""

from functools import lru_cache

from aicomp.symbolic import CACHE_SIZE, ZERO, Expr, Shape, Variable, ceil_divide, expr
from aicomp.target import CpuTarget

NO_LANES = -1  # In `aicomp.lanes`, for a nest with nothing to vectorise.
MAX_SPREAD = 4  # Vectors. Lanes that lie within this many are loaded together and shuffled, not gathered.


def lane_count(target: CpuTarget) -> int:
    """Every vector has as many lanes as a register has float32s. Wider elements take two registers."""
    return target.vector_bytes // 4


def _in_one_vector(offset: Expr, loop: Variable, lanes: int) -> tuple[Expr, Variable]:
    """The offset in any one vector along the loop, and the variable for the lane."""
    assert loop.extent is not None
    vectors = ceil_divide(loop.extent, lanes)
    lane = Variable("v", 0, loop.extent if vectors == 1 else expr(lanes))
    first = 0 if vectors == 1 else Variable("q", 0, vectors).expr * lanes
    return offset.substitute({loop: lane.expr + first}), lane


@lru_cache(CACHE_SIZE)
def lane_stride(offset: Expr, loop: Variable, lanes: int) -> Expr | None:
    """The step from one lane to the next in a vector along the loop, or None if it is not regular."""
    if (stride := offset.stride(loop)) is not None:
        return stride
    offset, lane = _in_one_vector(offset, loop, lanes)
    return offset.stride(lane)


@lru_cache(CACHE_SIZE)
def lane_pattern(offset: Expr, loop: Variable, lanes: int) -> tuple[int, ...] | None:
    """How far each lane is from the first, if that is the same in every vector, and near enough for a shuffle."""
    offset, lane = _in_one_vector(offset, loop, lanes)
    distance = offset - offset.substitute({lane: ZERO})
    if distance.variables - {lane}:
        return None
    pattern = tuple(distance.evaluate([number]) for number in range(lanes))
    return pattern if max(pattern) - min(pattern) < MAX_SPREAD * lanes else None


@lru_cache(CACHE_SIZE)
def minor_axis(index: Shape, loop: Variable, lanes: int) -> int | None:
    """The axis of a tensor that a vector along the loop stays close along: one element at a time, carries aside, or
    else in a pattern."""
    stepping = [axis for axis, position in enumerate(index) if position.terms.get((loop,)) == 1]
    moving = [axis for axis, position in enumerate(index) if lane_stride(position, loop, lanes) != 0]
    if not stepping and len(moving) == 1 and lane_pattern(index[moving[0]], loop, lanes):
        return moving[0]
    return max(stepping, default=None)


def follows_axis(offset: Expr, position: Expr, loop: Variable, lanes: int) -> bool:
    """Whether the lanes lie as close in memory as they do along their minor axis."""
    if position.terms.get((loop,)) == 1:
        return lane_stride(offset, loop, lanes) == 1
    return lane_pattern(offset, loop, lanes) == lane_pattern(position, loop, lanes)


def is_broadcast(index: Shape, loop: Variable, lanes: int) -> bool:
    """Whether all the lanes of a vector read one element."""
    return all(lane_stride(position, loop, lanes) == 0 for position in index)
