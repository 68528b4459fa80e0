"""Which part of each tensor one task of a kernel needs.

A task computes one tile of the kernel's result. Every other nest in the kernel is a stage, computed just
before on the part that is read of it, halo and all. The cost model asks this for arrays of candidate tiles,
and the code generator for the one that won.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.symbolic import ZERO, Atom, Expr, Quotient, Shape, Variable, product


class Span(NamedTuple):
    start: Expr  # It depends on the task, and may reach past the tensor's ends.
    size: Any  # Infinite for the whole of an axis whose size is symbolic.
    step: Any  # What the start is always a multiple of; 0 if it is 0.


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


def loop_spans(nest: Nest, result: Sequence[Span], measure: Measure = at_most) -> list[Span]:
    return [*result, *[whole(extent, measure) for extent in nest.extents[len(result) :]]]


def read_spans(nest: Nest, load: Scalar, loops: Sequence[Span], measure: Measure = at_most) -> list[Span]:
    axes = zip(load.data.index, nest.operands[load.data.operand].shape, strict=True)
    return [clip(_span_of(position, loops, measure), extent, measure) for position, extent in axes]


def stage_spans(nests: Sequence[Nest], sources: Sequence[Sequence[int]], task: Sequence[Span]) -> list[list[Span]]:
    """The last nest is the result, and `sources` says which stage, if not negative, each operand is."""
    spans: dict[int, list[Span]] = {len(nests) - 1: list(task)}
    for number, nest in reversed(list(enumerate(nests))):
        loops = loop_spans(nest, spans[number])
        for load in nest.loads:
            if (source := sources[number][load.data.operand]) >= 0:
                read = read_spans(nest, load, loops)
                spans[source] = union(spans[source], read, nests[source].type.shape) if source in spans else read
    return [spans[number] for number in range(len(nests))]


def union(first: Sequence[Span], second: Sequence[Span], shape: Shape, measure: Measure = at_most) -> list[Span]:
    def join(a: Span, b: Span, extent: Expr) -> Span:
        if not (distance := b.start - a.start).is_constant:
            return whole(extent, measure)
        shift = distance.constant
        size = np.maximum(a.size, b.size + shift) - min(shift, 0)
        return clip(Span(a.start + min(shift, 0), size, np.gcd(np.gcd(a.step, b.step), shift)), extent, measure)

    return [join(*axis) for axis in zip(first, second, shape, strict=True)]


_UNKNOWN = Span(ZERO, math.inf, 0)


def _span_of(position: Expr, loops: Sequence[Span], measure: Measure) -> Span:
    start, size, step = ZERO, 1, 0
    for monomial, factor in position.terms.items():
        moving = [atom for atom in monomial if not atom.expr.is_size]
        coefficient = product(atom.expr for atom in monomial if atom not in moving) * factor
        if len(moving) > 1 or math.isinf(scale := abs(measure(coefficient))):
            return _UNKNOWN
        part = _atom_span(moving[0], loops, measure) if moving else Span(ZERO + 1, 1, 1)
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
    inner = _span_of(atom.dividend, loops, measure)
    furthest = divisor - np.gcd(inner.step, int(divisor))  # Into its block, that the start can lie.
    size = np.floor((inner.size - 1 + furthest) / divisor) + 1
    return Span(inner.start // atom.divisor, size, np.where(furthest, 1, inner.step // int(divisor)))
