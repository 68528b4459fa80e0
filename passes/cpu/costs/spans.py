"""Which part of each tensor one task of a kernel needs.

A task computes one tile of the kernel's result. Every other nest in the kernel is a stage, computed just
before on the part that is read of it, halo and all. The cost model asks this for arrays of candidate tiles,
and the code generator for the one that won.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.passes.cpu.costs.register_tiles import Vectorised
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.symbolic import ZERO, Atom, Expr, Quotient, Shape, Variable, ceil_divide, expr, product, round_up

LARGEST_BLOCK = 64  # What a stage's start may be rounded down to a multiple of.


class Span(NamedTuple):
    start: Expr  # It depends on the task, and may reach past the tensor's ends.
    size: Any  # Infinite for the whole of an axis whose size is symbolic.
    step: Any  # What the start is always a multiple of; 0 if it is 0.


class Stage(NamedTuple):
    vectorised: Vectorised
    sources: tuple[int, ...]  # For each operand, the number of an earlier stage, or else a negative one.


Measure = Callable[[Expr], float]


def at_most(size: Expr) -> float:
    """What can be relied on for every call."""
    return size.constant if size.is_constant else math.inf


def whole(extent: Expr, measure: Measure = at_most) -> Span:
    return Span(ZERO, measure(extent), 0)


def clip(span: Span, extent: Expr, measure: Measure = at_most) -> Span:
    """A span that is as long as its axis is that axis."""
    covers = np.asarray(span.size >= measure(extent))
    if covers.all():
        return whole(extent, measure)
    return (
        Span(span.start, np.minimum(span.size, measure(extent)), np.where(covers, 0, span.step))
        if covers.any()
        else span
    )


def task_sizes(stages: Sequence[Stage], task: Sequence[Any], measure: Callable[[Expr], Any]) -> list[Any]:
    """The size of a task along each axis of the result, from `aicomp.task`.

    Where only the rows of a matrix are cut and their number is symbolic, the attribute is just the most that a task
    may have: each call cuts them evenly, into a multiple of the number of threads.
    """
    root = stages[-1].vectorised
    shape, threads = root.nest.type.shape, root.target.threads
    if len(shape) != 2 or shape[0].is_constant:
        return list(task)
    (most, columns), rows, unit = task, measure(shape[0]), row_unit(stages)
    adapts = (most >= unit) & (most % unit == 0) & (columns == 0)
    if np.ndim(adapts) == 0:
        return [
            round_up(ceil_divide(rows, ceil_divide(rows, most * threads) * threads), unit) if adapts else most,
            columns,
        ]
    evenly = round_up(ceil_divide(rows, ceil_divide(rows, np.maximum(most, 1) * threads) * threads), unit)
    return [np.where(adapts, evenly, most), columns]


def row_unit(stages: Sequence[Stage]) -> int:
    """What an even cut is rounded up to."""
    has_vectors = any(stage.vectorised.lanes == 0 or stage.vectorised.unroll for stage in stages)
    return lane_count(stages[-1].vectorised.target) if has_vectors else 2


def loop_spans(nest: Nest, result: Sequence[Span], measure: Measure = at_most) -> list[Span]:
    return [*result, *[whole(extent, measure) for extent in nest.extents[len(result) :]]]


def _read_spans(nest: Nest, load: Scalar, loops: Sequence[Span], measure: Measure = at_most) -> list[Span]:
    axes = zip(load.data.index, nest.operands[load.data.operand].shape, strict=True)
    return [clip(_span_of(position, loops, measure), extent, measure) for position, extent in axes]


def operand_spans(nest: Nest, operand: int, loops: Sequence[Span], measure: Measure = at_most) -> list[Span]:
    """What all the loads of one operand read."""
    reads = [_read_spans(nest, load, loops, measure) for load in nest.loads if load.data.operand == operand]
    return reduce(lambda first, second: _union(first, second, nest.operands[operand].shape, measure), reads)


def stage_spans(stages: Sequence[Stage], task: Sequence[Span]) -> list[list[Span]]:
    """The last stage is the kernel's result."""
    spans: dict[int, list[Span]] = {len(stages) - 1: list(task)}
    for number, (vectorised, sources) in reversed(list(enumerate(stages))):
        nest = vectorised.nest
        for axis, unit in enumerate(vectorised.alignment):
            if unit > 1:
                blocks = _blocks(spans[number][axis], expr(unit), unit)
                spans[number][axis] = clip(Span(*(part * unit for part in blocks)), nest.extents[axis])
        loops = loop_spans(nest, spans[number])
        for operand, source in enumerate(sources):
            if source >= 0:
                read, shape = operand_spans(nest, operand, loops), nest.operands[operand].shape
                spans[source] = _union(spans[source], read, shape) if source in spans else read
    return [spans[number] for number in range(len(stages))]


def _union(first: Sequence[Span], second: Sequence[Span], shape: Shape, measure: Measure = at_most) -> list[Span]:
    def join(a: Span, b: Span, extent: Expr) -> Span:
        if not (distance := b.start - a.start).is_constant:
            return clip(_cover(a, b) or _cover(b, a) or _UNKNOWN, extent, measure)
        shift = distance.constant
        size = np.maximum(a.size, b.size + shift) - min(shift, 0)
        return clip(Span(a.start + min(shift, 0), size, np.gcd(np.gcd(a.step, b.step), shift)), extent, measure)

    return [join(*axis) for axis in zip(first, second, shape, strict=True)]


_UNKNOWN = Span(ZERO, math.inf, 0)


def _cover(earlier: Span, later: Span) -> Span | None:
    """Both, if one starts a little before the other, as when it is rounded out to whole blocks."""
    distance = later.start - earlier.start
    most = distance.extreme(upper=True) if distance.is_nonnegative() else None
    if most is None or not most.is_constant or most.constant >= LARGEST_BLOCK:
        return None
    unit = np.maximum(np.gcd(earlier.step, later.step), 1)
    return earlier._replace(size=np.maximum(earlier.size, later.size + most.constant // unit * unit))


def _span_of(position: Expr, loops: Sequence[Span], measure: Measure) -> Span:
    start, size, step = ZERO, 1, 0
    for monomial, factor in position.terms.items():
        moving = [atom for atom in monomial if not atom.expr.is_size]
        coefficient = product(atom.expr for atom in monomial if atom not in moving) * factor
        if len(moving) > 1 or math.isinf(scale := abs(measure(coefficient))):
            return _UNKNOWN
        part = _atom_span(moving[0], loops, measure) if moving else Span(expr(1), 1, 1)
        if factor < 0 and moving:
            if isinstance(moving[0], Quotient):  # A remainder, which wraps unless its quotient stands still.
                part = part._replace(size=np.where(part.size > 1, math.inf, 1))
            elif np.ndim(part.size) == 0 and math.isfinite(part.size):
                part = Span(part.start + int(part.size) - 1, part.size, 1)
            else:  # Among many candidates, only the size matters.
                part = part._replace(step=1)
        start, size = start + part.start * coefficient, size + (part.size - 1) * scale
        step = np.gcd(step, part.step * int(scale))
    return Span(start, size, step)


def _atom_span(atom: Atom, loops: Sequence[Span], measure: Measure) -> Span:
    if isinstance(atom, Variable):
        return loops[atom.number] if atom.kind == "d" else _UNKNOWN
    assert isinstance(atom, Quotient)
    if math.isinf(divisor := measure(atom.divisor)):
        return _UNKNOWN
    return _blocks(_span_of(atom.dividend, loops, measure), atom.divisor, int(divisor))


def _blocks(span: Span, block: Expr, length: int) -> Span:
    """The blocks of that length that the span touches."""
    furthest = length - np.gcd(span.step, length)  # Into its block, that the start can lie.
    size = np.floor((span.size - 1 + furthest) / length) + 1
    return Span(span.start // block, size, np.where(furthest, 1, span.step // length))
