"""The code by which threads work on one task together, for a kernel that has `aicomp.shared_rows`.

Its task function takes two more numbers, `member` and `members`. They are 0 and 1 when a thread has the task to itself.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, func, memref, scf

from aicomp.dialects import scalar
from aicomp.dialects.linalg import Generic
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.passes.cpu.codegen.segments import UNBOUNDED, Range
from aicomp.symbolic import Expr, ceil_divide

MEET = "meet"  # (status, members): a barrier, which build-entry defines.
PAGE = 4096  # Prefetchers stay within one, so threads that are a page apart leave each other alone.
SCRATCH_PAGES = 1  # The word after the status holds the distance between two threads' scratch memory.


def is_shared(root: Generic) -> scalar.Scalar:
    """Whether this call has few enough rows."""
    return scalar.holds(root.attributes["shared_rows"] - root.nest.type.shape[0])


class Team:
    """The threads that are running one task."""

    def __init__(self, emitter: Emitter, member: ir.Value, members: ir.Value) -> None:
        self.emitter, self.member, self.members = emitter, member, members

    def task_rows(self, root: Generic, alone: Expr) -> Expr:
        """All of them, if the task is shared."""
        emitter, rows = self.emitter, root.nest.type.shape[0]
        chosen = arith.select(emitter.value(is_shared(root)), emitter.position(rows), emitter.position(alone))
        return emitter.define(chosen, UNBOUNDED)

    def scratch_offset(self) -> Expr:
        """From this thread's scratch memory to that of the first member, which they all use."""
        emitter = self.emitter
        pages = arith.index_cast(emitter.index, memref.load(emitter.status, [emitter.position(SCRATCH_PAGES)]))
        return emitter.define(pages) * emitter.define(self.member) * -PAGE

    def meet(self) -> None:
        emitter = self.emitter
        assert emitter.status
        emitter.library[MEET] = ir.FunctionType.get([emitter.status.type, emitter.index], [])
        has_company = arith.cmpi(arith.CmpIPredicate.ugt, self.members, emitter.position(1))
        with emitter.inside(scf.IfOp(has_company).then_block):
            func.CallOp([], MEET, [emitter.status, self.members])
            scf.YieldOp([])

    def share(self, stage: Generic, ranges: Sequence[Range]) -> list[Range]:
        """This member's part of a stage, in whole tiles. Every member computes a stage that has no axis to cut."""
        shape, tile = stage.nest.type.shape, stage.attributes["tile"]
        columns = [
            a for a in stage.attributes["loops"] if ranges[a].length.is_constant and int(ranges[a].length) > tile[a]
        ]
        rows = [axis for axis, extent in enumerate(shape) if not extent.is_constant]
        if not (axes := columns + rows if stage.nest.factors else rows + columns):
            return list(ranges)
        return [self.part(span, tile[axis]) if axis == axes[0] else span for axis, span in enumerate(ranges)]

    def part(self, span: Range, tile: int) -> Range:
        emitter, tiles = self.emitter, ceil_divide(span.length, tile)
        member = emitter.define(self.member)
        first, end = [
            emitter.define(emitter.integer("divui", emitter.position(tiles * (member + side)), self.members), UNBOUNDED)
            for side in (0, 1)
        ]
        limit = emitter.integer("minsi", emitter.position(end * tile), emitter.position(span.length))
        length = emitter.integer("maxsi", emitter.position(emitter.define(limit) - first * tile), emitter.position(0))
        lengths = span.lengths and frozenset(
            n for whole in span.lengths for cut in range(0, whole + 1, tile) for n in (cut, whole - cut)
        )
        return Range(span.start + first * tile, emitter.define(length, span.length + 1), lengths)
