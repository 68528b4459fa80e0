"""How the lanes of a vector walk through a tensor."""

import itertools
from functools import lru_cache

from aicomp.symbolic import CACHE_SIZE, ZERO, Expr, Shape, Variable, ceil_divide, dense_strides, dot, expr
from aicomp.target import CpuTarget

NO_LANES = -1  # In `aicomp.lanes`, for a nest with nothing to vectorise.
MAX_ORDERS = 6  # Those of three axes.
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
def inner_axes(index: Shape, shape: Shape, loop: Variable, lanes: int) -> tuple[int, ...]:
    """The axes of a tensor that must lie innermost, in this order, for a vector along the loop not to be a gather.

    There are several where a vector may run on into the next row, and none where no layout would do.
    """
    stepping = [axis for axis, position in enumerate(index) if position.terms.get((loop,)) == 1]
    moving = tuple(axis for axis, position in enumerate(index) if lane_stride(position, loop, lanes) != 0)
    if not stepping:
        return moving if len(moving) == 1 and lane_pattern(index[moving[0]], loop, lanes) else ()
    minor, outer = stepping[-1], [axis for axis in moving if axis != stepping[-1]]
    if not all(shape[axis].is_constant for axis in moving):
        return (*outer, minor)
    for others in itertools.islice(itertools.permutations(outer), MAX_ORDERS):
        order = (*others, minor)
        offset = dot([index[axis] for axis in order], dense_strides(shape[axis] for axis in order))
        if lane_stride(offset, loop, lanes) == 1:
            return order
    return ()


def minor_axis(index: Shape, shape: Shape, loop: Variable, lanes: int) -> int | None:
    """The last of those."""
    return next(reversed(inner_axes(index, shape, loop, lanes)), None)


def follows_axis(offset: Expr, position: Expr, loop: Variable, lanes: int) -> bool:
    """Whether the lanes lie as close in memory as they do along their minor axis."""
    if position.terms.get((loop,)) == 1:
        return lane_stride(offset, loop, lanes) == 1
    return lane_pattern(offset, loop, lanes) == lane_pattern(position, loop, lanes)


def is_broadcast(index: Shape, loop: Variable, lanes: int) -> bool:
    """Whether all the lanes of a vector read one element."""
    return all(lane_stride(position, loop, lanes) == 0 for position in index)
