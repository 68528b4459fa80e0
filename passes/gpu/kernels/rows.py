"""Some threads for each row: reductions along it and the maps between them, as in softmax and layer norm.

A short row stays in registers from its load to its store. A long one is read again for each reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.nest import loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.passes.gpu.contraction import MIN_DEPTH, has_window, is_unpacked
from aicomp.passes.gpu.kernel import Kernel, Step
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.maps import accumulate, with_total
from aicomp.passes.gpu.kernels.thread import inside, is_zero, lane
from aicomp.symbolic import ZERO, Expr, Shape, Variable, ceil_divide, product, unflatten

MAX_CHUNKS = 8  # Vectors of a row that a thread keeps in registers.
CHUNKS_IN_FLIGHT = 4  # Vectors in each trip over a longer row.


@dataclass(frozen=True)
class Stage:
    """A step in terms of the row and the column, with the steps before it written out."""

    step: Step
    index: Shape
    body: Scalar
    term: Scalar | None
    is_full: bool  # It has an element for each column.


@dataclass(frozen=True)
class Rows:
    count: Expr
    length: Expr
    stages: tuple[Stage, ...]

    @property
    def row(self) -> Variable:
        return Variable("r", 0, self.count)

    @property
    def column(self) -> Variable:
        return Variable("r", 1, self.length)


def runs_along_rows(kernel: Kernel, step: Step) -> bool:
    """Whether it is a reduction over neighbours in memory, for which threads should work together."""
    nest = step.nest
    if not nest.reduction or (load := kernel.main_load(nest.term_loads)) is None or has_window(nest, load):
        return False
    if nest.factors and product(nest.reduction.shape).constant in range(1, MIN_DEPTH):
        return False
    offsets = [kernel.offset(each) for each in (nest.term_loads if nest.factors else [load])]
    if any(map(is_unpacked, nest.factors)):  # Words and scales are shared by neighbours.
        stored = kernel.offset(loads_in(next(filter(is_unpacked, nest.factors)))[0])
        return any(
            factor == 1 and max(nest.axes_of(Expr({term: 1})), default=-1) >= nest.type.rank
            for term, factor in stored.terms.items()
        )
    return all(any(kernel.pitch(offset, loop) == 1 for loop in nest.loops[nest.type.rank :]) for offset in offsets)


def _total(step: Step) -> Scalar:
    assert step.nest.reduction
    return Scalar("total", step.nest.reduction.term.dtype, (), step.result)


def as_rows(steps: Sequence[Step]) -> Rows | None:
    """The steps as one pass over rows, if each reads of the others only what the same thread computes."""
    anchor = next(step.nest for step in steps if step.nest.reduction)
    rows = Rows(anchor.type.size, product(anchor.extents[anchor.type.rank :]), ())
    row, column = ZERO if rows.count == 1 else rows.row.expr, rows.column.expr
    stages: dict[int, Stage] = {}
    for step in steps:
        nest = step.nest
        is_full = nest.type.size != rows.count
        if nest.reduction and (is_full or product(nest.reduction.shape) != rows.length):
            return None
        if is_full and nest.type.size != rows.count * rows.length:
            return None
        index = unflatten(row * rows.length + column if is_full else row, nest.type.shape)
        point = (*index, *unflatten(column, nest.reduction.shape)) if nest.reduction else index
        roots = [step.at(root, point) for root in nest.roots]
        for node in scalar.walk(*roots):
            if node.op == "load" and node.data.operand in stages and node.data.index != stages[node.data.operand].index:
                return None
        if nest.reduction:
            roots[-1] = with_total(roots[-1], _total(step))

        def inline(node: Scalar) -> Scalar | None:
            return stages[node.data.operand].body if node.op == "load" and node.data.operand in stages else None

        *term, body = [scalar.transform(root, inline) for root in roots]
        stages[step.result] = Stage(step, index, body, term[0] if term else None, is_full)
    return Rows(rows.count, rows.length, tuple(stages.values()))


@dataclass(frozen=True)
class RowSchedule:
    width: int  # Elements in a vector.
    threads: int
    team: int  # Threads for each row.

    def emit(self, block: Block, kernel: Kernel) -> None:
        rows = as_rows(kernel.steps)
        assert rows
        _RowWriter(block, kernel, rows, self).write()


class _RowWriter:
    def __init__(self, block: Block, kernel: Kernel, rows: Rows, schedule: RowSchedule) -> None:
        self.block, self.kernel, self.rows, self.width, self.team = block, kernel, rows, schedule.width, schedule.team
        teams = schedule.threads // self.team
        block.start(ceil_divide(rows.count, teams), schedule.threads)
        row = block.number * teams + block.id // self.team
        self.is_real, self.row = inside((row, rows.count)), block.clamp(row, rows.count)
        self.vectors = rows.length // self.width
        self.chunks = ceil_divide(self.vectors, self.team)
        is_short = self.chunks.is_constant and self.chunks.constant <= MAX_CHUNKS
        self.resident = [self._chunk(ZERO + number) for number in range(int(self.chunks))] if is_short else None
        self.totals: dict[Scalar, Scalar] = {}

    def _chunk(self, number: Expr) -> tuple[Expr, Scalar]:
        """This thread's columns in a chunk of the row, and whether the row is that long."""
        vector = number * self.team + self.block.id % self.team
        return self.block.clamp(vector, self.vectors) * self.width + lane(self.width), inside((vector, self.vectors))

    def _at(self, root: Scalar, column: Expr = ZERO) -> Scalar:
        placed = scalar.substitute(root, {self.rows.row: self.row, self.rows.column: column})
        return scalar.transform(placed, self.totals.get)

    def _index(self, stage: Stage, column: Expr = ZERO) -> Shape:
        return tuple(part.substitute({self.rows.row: self.row, self.rows.column: column}) for part in stage.index)

    def _sweep(self, visit: Callable[..., list[Scalar]], carried: list[Scalar]) -> list[Scalar]:
        """`carried = visit(chunks, *carried)`, for all of the row."""
        if self.resident is not None:
            return visit(self.resident, *carried)

        def trip(counter: Expr, *values: Scalar) -> list[Scalar]:
            return visit([self._chunk(counter * CHUNKS_IN_FLIGHT + turn) for turn in range(CHUNKS_IN_FLIGHT)], *values)

        return self.block.loop(ceil_divide(self.chunks, CHUNKS_IN_FLIGHT), trip, carried)

    def _reduce(self, term: Scalar, combiner: str) -> Scalar:
        neutral = elementwise.identity(combiner, term.dtype)

        def visit(chunks: list[tuple[Expr, Scalar]], total: Scalar) -> list[Scalar]:
            for column, exists in chunks:
                total = accumulate(combiner, total, scalar.select(exists, self._at(term, column), neutral))
            return [total]

        (total,) = self._sweep(visit, [self.block.join([neutral] * self.width)])
        parts = self.block.split(total, self.width)
        while len(parts) > 1:
            parts = [elementwise.combine(combiner, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return self.block.combine(combiner, parts[0], self.team)

    def write(self) -> None:
        block, stages = self.block, self.rows.stages
        roots = [stage.body if stage.term is None else stage.term for stage in stages]
        needed = [self._at(root, column) for column, _ in self.resident or () for root in roots]
        needed += [self._at(stage.body) for stage in stages if stage.term is not None]
        block.await_inputs(*needed)
        for node in needed:  # No load should have to wait for a reduction.
            block.fetch(node)
        for stage in stages:
            if stage.term is not None and (reduction := stage.step.nest.reduction):
                self.totals[_total(stage.step)] = self._reduce(stage.term, reduction.combiner)
            if not stage.is_full:
                block.value(self._at(stage.body))
        stored = [stage for stage in stages if stage.step.result in self.kernel.buffers]
        for stage in stored:
            if not stage.is_full:
                is_first = self.is_real & is_zero(block.id % self.team)
                block.store(stage.step.result, self._index(stage), self._at(stage.body), is_first)

        def visit(chunks: list[tuple[Expr, Scalar]]) -> list[Scalar]:
            points = [(stage, *chunk) for stage in stored if stage.is_full for chunk in chunks]
            bodies = [self._at(stage.body, column) for stage, column, _ in points]
            for body in bodies:
                block.value(body)
            for (stage, column, exists), body in zip(points, bodies, strict=True):
                block.store(stage.step.result, self._index(stage, column), body, exists & self.is_real)
            return []

        self._sweep(visit, [])
