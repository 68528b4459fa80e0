"""Toom and Cook's algorithm F(m, r): m results of a filter of r taps, from m + r - 1 products.

    y = A' ((G w) * (B' x))

G and A evaluate polynomials at some points, and B' comes from interpolation at them. A filter with a stride is a sum of
filters without one, each over every so many inputs and taps.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import NamedTuple

from aicomp.dialects import scalar
from aicomp.dialects.scalar import Scalar

Vector = Sequence[Scalar]
Matrix = list[list[Fraction]]  # It has a row for each point.
# For each order, with their negatives and infinity. Among eighths, they have about the least `error_growth`.
_POINTS = {
    3: (1,),
    4: (0, 1),
    5: (0.5, 1.25),
    6: (0, 0.625, 1.5),
    7: (0.25, 0.75, 2),
    8: (0, 0.5, 1, 2),
}
MAX_ORDER = max(_POINTS)  # A higher one loses much accuracy.


class _Matrices(NamedTuple):
    weight: Matrix  # G
    input: Matrix  # B'
    output: Matrix  # A


@cache
def _matrices(outputs: int, taps: int) -> _Matrices:
    order = outputs + taps - 1
    if taps == 1:
        identity = [[Fraction(row == column) for column in range(order)] for row in range(order)]
        return _Matrices([[Fraction(1)]] * order, identity, identity)
    points = [*dict.fromkeys(sign * Fraction(point) for point in _POINTS[order] for sign in (1, -1))]
    others = [[other for other in points if other != point] for point in points]

    def with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
        polynomial = [Fraction(1), *[Fraction(0)] * (order - 1)]
        for root in roots:
            polynomial = [
                lower - root * own for lower, own in zip([Fraction(0), *polynomial], polynomial, strict=False)
            ]
        return polynomial

    def powers(count: int) -> Matrix:
        return [[p**n for n in range(count)] for p in points] + [[Fraction(n == count - 1) for n in range(count)]]

    divisors = [*(math.prod(p - other for other in rest) for p, rest in zip(points, others, strict=True)), 1]
    weight = [[power / divisor for power in row] for row, divisor in zip(powers(taps), divisors, strict=True)]
    return _Matrices(weight, [*map(with_roots, others), with_roots(points)], powers(outputs))


def _sum(terms: Iterable[tuple[Fraction, Scalar]]) -> Scalar:
    def add(total: Scalar, term: tuple[Fraction, Scalar]) -> Scalar:
        factor, value = term
        return (
            total + value if factor == 1 else total - value if factor == -1 else scalar.fma(value, float(factor), total)
        )

    (factor, first), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    return reduce(add, rest, first if factor == 1 else first * float(factor))


def _to_points(matrix: Matrix, values: Vector) -> Vector:
    """The rows of p and -p differ in the sign of their odd or even terms, so those are summed apart and shared."""

    def halves(row: list[Fraction]) -> Iterable[tuple[Fraction, Scalar]]:
        for start in range(2):
            if terms := [term for term in zip(row[start::2], values[start::2], strict=True) if term[0]]:
                scale = terms[-1][0]
                yield scale, _sum((factor / scale, value) for factor, value in terms)

    return [_sum(halves(row)) for row in matrix]


def _from_points(matrix: Matrix, values: Vector) -> Vector:
    """The transpose. What p and -p give is added or subtracted first, and so shared."""

    def paired(column: Sequence[Fraction]) -> Iterable[tuple[Fraction, Scalar]]:
        terms = list(zip(column, values, strict=True))
        while terms:
            factor, value = terms.pop(0)
            if terms and factor and abs(terms[0][0]) == abs(factor):
                other, partner = terms.pop(0)
                value = value + partner if other == factor else value - partner
            yield factor, value

    return [_sum(paired(column)) for column in zip(*matrix, strict=True)]


@dataclass(frozen=True)
class Algorithm:
    outputs: int
    taps: int
    stride: int = 1

    @property
    def order(self) -> int:
        """The most points of one interpolation, which decides the accuracy."""
        return self.outputs + math.ceil(self.taps / self.stride) - 1

    @property
    def span(self) -> int:
        """The number of inputs that it reads, and of products. The stride is less than the number of taps."""
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def error_growth(self) -> float:
        """The rounding error of its worst result over that of a direct sum, for random inputs and taps of one size."""

        def variance(each: _Matrices, result: int) -> Fraction:
            rows = zip(each.weight, each.input, each.output, strict=True)
            return sum((sum(x * x for x in g) * sum(x * x for x in b) * a[result] ** 2 for g, b, a in rows), Fraction())

        worst = max(sum(variance(each, result) for each in self._phases) for result in range(self.outputs))
        return math.sqrt(worst / self.taps)

    def weight(self, taps: Vector) -> Vector:
        return [x for n, each in enumerate(self._phases) for x in _to_points(each.weight, taps[n :: self.stride])]

    def input(self, inputs: Vector) -> Vector:
        return [x for n, each in enumerate(self._phases) for x in _to_points(each.input, inputs[n :: self.stride])]

    def output(self, products: Vector) -> Vector:
        phases = [_from_points(each.output, own) for each, own in self._split(products)]
        return [reduce(Scalar.__add__, parts) for parts in zip(*phases, strict=True)]

    @property
    def _phases(self) -> list[_Matrices]:
        return [_matrices(self.outputs, len(range(phase, self.taps, self.stride))) for phase in range(self.stride)]

    def _split(self, products: Vector) -> list[tuple[_Matrices, Vector]]:
        rest = iter(products)
        return [(each, [next(rest) for _ in each.input]) for each in self._phases]
