"""How the lanes of a vector walk through a tensor."""

from functools import lru_cache

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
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


def minor_axis(index: Shape, loop: Variable, step: int = 1) -> int | None:
    """The axis of a tensor that the loop goes along `step` elements at a time, carries aside."""
    return max((axis for axis, position in enumerate(index) if position.terms.get((loop,)) == step), default=None)


@lru_cache(CACHE_SIZE)
def lane_step(nest: Nest, load: Scalar, lanes: int) -> int:
    """How many elements apart the lanes of a contiguous load are: one, or a word if that is what each lane takes."""
    for node in scalar.walk(*nest.roots):
        if node.op == "word" and load in node.args and minor_axis(load.data.index, nest.loops[lanes]) is None:
            return len(node.args)
    return 1
