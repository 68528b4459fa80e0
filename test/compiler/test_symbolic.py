"""Symbolic expressions against Python's integers. Each formula is built twice, from variables and from their values."""

import json
import operator
import pickle
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aicomp import symbolic
from aicomp.symbolic import Expr, dense_strides, dot, expr, loop, symbol

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)

ROWS, COLUMNS = symbol(0), symbol(1)
LOOPS = (loop(2, ROWS), loop(3, 4 * COLUMNS), loop(4, 6))
VARIABLES = (ROWS, COLUMNS, *[variable.expr for variable in LOOPS])


class Formula(NamedTuple):
    combine: object
    left: object
    right: object


def build(formula, values, number=int):
    """A leaf is an integer, or the number of a variable as a string."""
    if isinstance(formula, Formula):
        return formula.combine(build(formula.left, values, number), build(formula.right, values, number))
    return values[int(formula)] if isinstance(formula, str) else number(formula)


def formulas(names, operators=(operator.add, operator.sub, operator.mul), least=-9):
    positive = st.sampled_from([1, 2, 3, 4, 6, 8, 16, "0", "1"])
    divisors = positive | st.builds(Formula, st.sampled_from([operator.add, operator.mul]), positive, positive)
    return st.recursive(
        st.sampled_from(names) | st.integers(least, 17),
        lambda parts: (
            st.builds(Formula, st.sampled_from(operators), parts, parts)
            | st.builds(Formula, st.sampled_from([operator.floordiv, operator.mod]), parts, divisors)
        ),
        max_leaves=7,
    )


INDICES, SIZES = formulas("01234"), formulas("01")
NATURAL_SIZES = formulas("01", (operator.add, operator.mul), least=0)
# Bounds fail at the ends of a range first, so the loops take both ends and a point between.
POINTS = [
    (rows, columns, first, second, third)
    for rows, columns in [(1, 1), (1, 7), (2, 3), (5, 1), (16, 16), (17, 4), (47, 33)]
    for first in {0, rows // 2, rows - 1}
    for second in {0, columns + 1, 4 * columns - 1}
    for third in (0, 3, 5)
]


def as_expression(formula) -> Expr:
    return build(formula, VARIABLES, expr)


@seeded
@given(INDICES)
def test_arithmetic_is_that_of_integers(formula):
    value = as_expression(formula)
    assert [value.evaluate(point) for point in POINTS] == [build(formula, point) for point in POINTS]


@seeded
@given(INDICES, st.sampled_from(POINTS))
def test_substituting_every_variable_gives_the_number(formula, point):
    values = {variable.atoms[0]: expr(value) for variable, value in zip(VARIABLES, point, strict=True)}
    assert as_expression(formula).substitute(values) == build(formula, point)


@seeded
@given(INDICES)
def test_extremes_bound_every_value(formula):
    least, greatest = (as_expression(formula).extreme(upper) for upper in (False, True))
    for point in POINTS:
        assert least is None or least.evaluate(point[:2]) <= build(formula, point)
        assert greatest is None or greatest.evaluate(point[:2]) >= build(formula, point)


@seeded
@given(INDICES)
def test_is_nonnegative_never_claims_a_falsehood(formula):
    values = [build(formula, point) for point in POINTS]
    assert not (as_expression(formula) - min(values) - 1).is_nonnegative()
    assert not (max(values) - 1 - as_expression(formula)).is_nonnegative()


def test_a_factor_of_a_symbolic_divisor_cancels():
    row, column, tap = VARIABLES[2:]
    assert (row * 6 + tap) // (6 * COLUMNS) == row // COLUMNS
    assert (row * 4 * COLUMNS + column) // (8 * COLUMNS) == row // 2


def test_is_nonnegative_proves_what_the_passes_need():
    row, column, tap = VARIABLES[2:]
    facts = [ROWS - 1, ROWS * COLUMNS - ROWS, ROWS - 1 - row, column % 16, COLUMNS - 1 - column // 4, 5 - tap]
    assert [fact for fact in facts if not fact.is_nonnegative()] == []


@seeded
@given(st.lists(NATURAL_SIZES, min_size=1, max_size=4))
def test_upper_bound_is_at_least_each_size(sizes):
    bound = symbolic.upper_bound(map(as_expression, sizes))
    for point in {point[:2] for point in POINTS}:
        assert bound.evaluate(point) >= max(build(size, point) for size in sizes)


def test_upper_bound_of_ordered_sizes_is_the_greatest():
    assert symbolic.upper_bound(map(expr, (3, 70, 8))) == 70
    assert symbolic.upper_bound([4 * ROWS, 16 * ROWS, expr(16)]) == 16 * ROWS


@seeded
@given(SIZES)
def test_sizes_survive_json_and_pickle(formula):
    size = as_expression(formula)
    assert symbolic.from_json(json.loads(json.dumps(size.to_json()))) == size
    assert pickle.loads(pickle.dumps(size)) == size


@pytest.mark.parametrize("shape", [(ROWS, 24 * COLUMNS), (ROWS, COLUMNS, 3, 8), (2, 12, COLUMNS, ROWS)])
def test_an_index_that_a_reshape_took_apart_adds_up_again(shape):
    offset = dot(VARIABLES[2:], dense_strides(variable.extent for variable in LOOPS))
    assert dot(symbolic.unflatten(offset, shape), dense_strides(shape)) == offset


def test_strides():
    row, column, _ = VARIABLES[2:]
    offset = row * COLUMNS + column // 4
    assert [offset.stride(variable) for variable in LOOPS] == [COLUMNS, None, 0]


def test_a_symbol_is_no_integer():
    with pytest.raises(TypeError, match="s0 is not known until run time"):
        int(ROWS)
