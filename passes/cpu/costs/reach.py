"""Where the loops of a kernel's stages may stop early, as those over the keys of causal attention do.

    aicomp.reach = (batch, head, query, feature) -> query        the last step of the reduction that matters

A task stops the reduction at the reach of its last row, and the stages before compute only what is then read.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from aicomp.dialects.nest import Nest
from aicomp.passes.cpu.costs.spans import Stage
from aicomp.passes.lower.dataflow import can_fail
from aicomp.symbolic import Expr

Lasts = dict[int, frozenset[Expr]]  # For a loop or an axis, it may stop after the greatest of these.


def last_iterations(stages: Sequence[Stage], last_row: Callable[[int, int], Expr | None]) -> list[Lasts]:
    """`last_row(stage, axis)` is where the task's part of that axis ends, or None if it has all of it."""
    found: list[Lasts] = []
    reads: dict[int, list[Lasts]] = defaultdict(list)
    for number, (vectorised, sources) in reversed(list(enumerate(stages))):
        nest, reach, lasts = vectorised.nest, vectorised.reach, {}
        if reads[number] and not (vectorised.picks_points or can_fail(nest)):
            axes = set.intersection(*map(set, reads[number]))
            lasts = {axis: frozenset().union(*[read[axis] for read in reads[number]]) for axis in axes}
        if reach is not None:
            rows = {
                nest.loops[axis]: row for axis in nest.axes_of(reach) if (row := last_row(number, axis)) is not None
            }
            if len(rows) == len(nest.axes_of(reach)):
                lasts[nest.type.rank] = frozenset([reach.substitute(rows)])
        for load in nest.loads:
            ends = [_last_read(nest, position, lasts) for position in load.data.index]
            reads[sources[load.data.operand]].append({axis: end for axis, end in enumerate(ends) if end})
        found.append(lasts)
    return found[::-1]


def _last_read(nest: Nest, position: Expr, lasts: Lasts) -> frozenset[Expr]:
    """None at all, unless the position grows with one loop alone, and that one stops early."""
    loop = next((loop for loop in nest.loops if position.variables == {loop} and loop.number in lasts), None)
    if loop is None or not position.is_monotonic:
        return frozenset()
    return frozenset(position.substitute({loop: last}) for last in lasts[loop.number])
