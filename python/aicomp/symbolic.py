"""Integer expressions for sizes and indices: polynomials over variables and floor divisions.

The form is canonical, so `==` decides equality. `x % d` is kept as `x - d * (x // d)`; that way the
pieces of an index that a reshape took apart add up to the whole again by plain arithmetic.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any

Monomial = tuple["Atom", ...]
CACHE_SIZE = 1 << 16


class Atom:
    """A factor of a polynomial. Its key identifies and orders it."""

    __slots__ = ("_hash", "key", "variables")

    def __init__(self, key: tuple[Any, ...], variables: frozenset[Variable]) -> None:
        self.key, self.variables, self._hash = key, variables, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        return _single(self)

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        raise NotImplementedError

    def bounds(self) -> tuple[Expr, Expr | None] | None:
        """The least and the greatest value, if the atom is known not to be negative."""
        raise NotImplementedError


class Variable(Atom):
    """An unknown in `[0, extent)`, or any integer if it has no extent.

    Kind "d" is a loop of a nest. Kind "s" is a size that is given at run time, and is at least 1.
    """

    __slots__ = ("extent", "kind", "number")

    def __init__(self, kind: str, number: int, extent: Expr | None = None) -> None:
        self.kind, self.number, self.extent = kind, number, extent
        super().__init__((0, kind, number, () if extent is None else extent.key), frozenset())
        self.variables = frozenset([self])

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return self.expr if (value := values.get(self)) is None else value

    def bounds(self) -> tuple[Expr, Expr | None] | None:
        if self.kind == "s":
            return ONE, None
        return None if self.extent is None else (ZERO, self.extent - 1)

    def __repr__(self) -> str:
        return f"{self.kind}{self.number}"


class Quotient(Atom):
    """`dividend // divisor`, for a positive divisor."""

    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Expr, divisor: Expr) -> None:
        self.dividend, self.divisor = dividend, divisor
        super().__init__((1, dividend.key, divisor.key), dividend.variables | divisor.variables)

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return self.dividend.substitute(values) // self.divisor.substitute(values)

    def bounds(self) -> tuple[Expr, Expr | None] | None:
        if not self.dividend.is_nonnegative():
            return None
        if self.dividend.is_size:
            least = self.dividend.evaluate_at(1) // self.divisor.constant if self.divisor.is_constant else 0
            return expr(max(least, 0) if self.dividend.is_monotonic else 0), None
        greatest = self.dividend.extreme(upper=True)
        return ZERO, None if greatest is None else greatest // self.divisor

    def __repr__(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"


class Expr:
    """An immutable polynomial with integer coefficients. A constant one equals, and hashes as, its `int`."""

    __slots__ = ("_hash", "constant", "is_constant", "key", "terms", "variables")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in sorted(terms.items()) if factor}
        self.constant = self.terms.get((), 0)
        self.variables: frozenset[Variable] = frozenset().union(*[a.variables for m in self.terms for a in m])
        self.is_constant = len(self.terms) == bool(self.constant)
        self.key = tuple([(tuple([a.key for a in monomial]), factor) for monomial, factor in self.terms.items()])
        self._hash = hash(self.constant if self.is_constant else tuple(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self is other or (self._hash == other._hash and self.key == other.key)
        return self.is_constant and self.constant == other

    def __int__(self) -> int:
        if not self.is_constant:
            raise TypeError(f"{self} is not known until run time")
        return self.constant

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Size) -> Expr:
        return _add(self, expr(other))

    def __mul__(self, other: Size) -> Expr:
        return _multiply(self, expr(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Size) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Size) -> Expr:
        return _divide(self, expr(other))

    def __mod__(self, other: Size) -> Expr:
        return self - self // other * other

    def __repr__(self) -> str:
        terms = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [repr(atom) for atom in monomial])
            for monomial, factor in self.terms.items()
        ]
        return " + ".join(terms) or "0"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self.to_json(),)

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def is_size(self) -> bool:
        """Whether it depends on nothing but the run-time sizes."""
        return all(variable.kind == "s" for variable in self.variables)

    @property
    def is_monotonic(self) -> bool:
        """Whether it never falls when a variable grows."""
        return all(factor > 0 for monomial, factor in self.terms.items() if monomial) and all(
            atom.divisor.is_constant and atom.dividend.is_monotonic for atom in self.atoms if isinstance(atom, Quotient)
        )

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        total = ZERO
        for monomial, factor in self.terms.items():
            term = expr(factor)
            for atom in monomial:
                term = _multiply(term, atom.substitute(values))
            total = _add(total, term)
        return total

    def evaluate(self, sizes: Any) -> Any:
        """The value when the variable of number `i` is `sizes[i]`."""

        def value(atom: Any) -> Any:
            if isinstance(atom, Quotient):
                return atom.dividend.evaluate(sizes) // atom.divisor.evaluate(sizes)
            return sizes[atom.number]

        if self.is_constant:
            return self.constant
        return sum(factor * math.prod(map(value, monomial)) for monomial, factor in self.terms.items())

    def evaluate_at(self, size: int) -> int:
        return int(self.evaluate({variable.number: size for variable in self.variables}))

    def stride(self, variable: Variable) -> Expr | None:
        """The coefficient of the variable, or None if the expression is not linear in it."""
        return _stride(self, variable)

    def extreme(self, upper: bool) -> Expr | None:
        """A bound over all values of the loop variables, in terms of the sizes."""
        return _extreme(self, upper)

    def is_nonnegative(self) -> bool:
        """Whether that can be proved for all values of the variables."""
        return self.constant >= 0 if self.is_constant else _is_nonnegative(self)

    def to_json(self) -> Any:
        """For a size: nested lists of integers, which `from_json` reads."""

        def encode(atom: Any) -> Any:
            return [atom.dividend.to_json(), atom.divisor.to_json()] if isinstance(atom, Quotient) else atom.number

        return self.constant if self.is_constant else [[f, *map(encode, m)] for m, f in self.terms.items()]


Size = Expr | int
Shape = tuple[Expr, ...]


def expr(value: Size) -> Expr:
    return value if isinstance(value, Expr) else _constant(value)


def symbol(number: int) -> Expr:
    """A size of at least 1 that is given at run time."""
    return Variable("s", number).expr


def loop(number: int, extent: Size) -> Variable:
    return Variable("d", number, expr(extent))


def product(sizes: Iterable[Size]) -> Expr:
    return math.prod(sizes, start=ONE)  # type: ignore[return-value]


def dot(first: Iterable[Size], second: Iterable[Size]) -> Expr:
    return sum((expr(a) * b for a, b in zip(first, second, strict=True)), start=ZERO)


def ceil_divide(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


def round_up(size: Any, step: Any) -> Any:
    return ceil_divide(size, step) * step


def dense_strides(shape: Iterable[Size]) -> Shape:
    sizes = list(shape)
    return tuple(product(sizes[axis + 1 :]) for axis in range(len(sizes)))


def unflatten(offset: Expr, shape: Iterable[Size]) -> Shape:
    """The row-major index of an offset that lies within the shape."""
    index, rest = [], offset
    for stride in dense_strides(shape):
        index.append(rest // stride)
        rest -= index[-1] * stride
    return tuple(index)


def upper_bound(sizes: Iterable[Expr]) -> Expr:
    """At least each of the sizes, none of which is negative: their maximum, if they are constant."""
    greatest = ZERO
    for size in sizes:
        if (size - greatest).is_nonnegative():
            greatest = size
        elif (greatest - size).is_nonnegative():
            continue
        elif any(atom.bounds() is None for atom in (*size.atoms, *greatest.atoms)):
            greatest += size
        else:
            monomials = size.terms.keys() | greatest.terms.keys()
            greatest = Expr({m: max(size.terms.get(m, 0), greatest.terms.get(m, 0)) for m in monomials})
    return greatest


def from_json(data: Any) -> Expr:
    def decode(atom: Any) -> Expr:
        return symbol(atom) if isinstance(atom, int) else from_json(atom[0]) // from_json(atom[1])

    if isinstance(data, int):
        return expr(data)
    return sum((factor * product(map(decode, atoms)) for factor, *atoms in data), start=ZERO)


@lru_cache(CACHE_SIZE)
def _constant(value: int) -> Expr:
    return Expr({(): int(value)})


@lru_cache(CACHE_SIZE)
def _single(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


@lru_cache(CACHE_SIZE)
def _add(first: Expr, second: Expr) -> Expr:
    terms = dict(first.terms)
    for monomial, factor in second.terms.items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return Expr(terms)


@lru_cache(CACHE_SIZE)
def _multiply(first: Expr, second: Expr) -> Expr:
    terms: dict[Monomial, int] = {}
    for left, left_factor in first.terms.items():
        for right, right_factor in second.terms.items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return Expr(terms)


@lru_cache(CACHE_SIZE)
def _stride(value: Expr, variable: Variable) -> Expr | None:
    terms = {}
    for monomial, factor in value.terms.items():
        dependent = [atom for atom in monomial if variable in atom.variables]
        if dependent == [variable]:
            terms[tuple(atom for atom in monomial if atom != variable)] = factor
        elif dependent:
            return None
    return Expr(terms)


def _split(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that `dividend == whole * divisor + rest`, by long division."""
    leading = max(divisor.terms, key=lambda monomial: (len(monomial), monomial))
    whole, rest = ZERO, dividend
    for monomial in sorted(dividend.terms, key=lambda monomial: (len(monomial), monomial), reverse=True):
        factor, atoms = rest.terms.get(monomial, 0), list(monomial)
        if all(atoms.count(atom) >= leading.count(atom) for atom in leading):
            for atom in leading:
                atoms.remove(atom)
            if factor % divisor.terms[leading] == 0 or not monomial:
                part = Expr({tuple(atoms): factor // divisor.terms[leading]})
                whole, rest = whole + part, rest - part * divisor
    return whole, rest


def _lies_below(value: Expr, limit: Size) -> bool:
    return value.is_nonnegative() and (limit - 1 - value).is_nonnegative()


def _common_factors(dividend: Expr, divisor: Expr) -> list[Expr]:
    """What each term of the dividend shares with all those of the divisor, the largest first."""
    content, atoms = math.gcd(*divisor.terms.values()), reduce(Counter.__and__, map(Counter, divisor.terms))
    common = {
        (tuple(sorted((Counter(monomial) & atoms).elements())), math.gcd(factor, content))
        for monomial, factor in dividend.terms.items()
        if monomial
    }
    ranked = sorted(common - {((), 1)}, key=lambda term: (len(term[0]), term[1], term[0]), reverse=True)
    return [Expr({monomial: factor}) for monomial, factor in ranked]


@lru_cache(CACHE_SIZE)
def _divide(dividend: Expr, divisor: Expr) -> Expr:
    if not divisor:
        return ZERO  # Only the indices of an empty tensor get here.
    whole, rest = _split(dividend, divisor)
    if not rest or _lies_below(rest, divisor):
        return whole
    if _lies_below(rest + divisor, divisor):
        return whole - 1
    for step in _common_factors(rest, divisor):  # (g * a + b) // (g * d) is a // d when 0 <= b < g.
        coarse, fine = _split(rest, step)
        if _lies_below(fine, step):
            return whole + coarse // _split(divisor, step)[0]
    (monomial, factor), *others = rest.terms.items()
    if not others and factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Quotient):
        return whole + inner.dividend // (inner.divisor * divisor)
    return whole + Quotient(rest, divisor).expr


@lru_cache(CACHE_SIZE)
def _extreme(value: Expr, upper: bool) -> Expr | None:
    # The two terms of a remainder move together, so they are bounded together.
    for atom in value.atoms:
        if isinstance(atom, Quotient) and not atom.dividend.is_size and atom.divisor.is_constant:
            factor, step = value.terms.get((atom,), 0), atom.divisor.constant
            if factor < 0 and factor % step == 0:
                rest = value + atom.dividend % step * (factor // step)
                if rest.variables.isdisjoint(atom.variables):
                    bound = rest.extreme(upper)
                    reach = -factor // step * (step - 1) if upper else 0
                    return None if bound is None else bound + reach
    sized: dict[Monomial, Expr] = {}
    for monomial, factor in value.terms.items():
        loops = tuple(atom for atom in monomial if any(v.kind != "s" for v in atom.variables))
        sized[loops] = sized.get(loops, ZERO) + Expr({tuple(a for a in monomial if a not in loops): factor})
    total = sized.pop((), ZERO)
    for loops, coefficient in sized.items():
        grows = coefficient.is_nonnegative()
        if not grows and not (-coefficient).is_nonnegative():
            return None
        for atom in loops:
            bounds = atom.bounds()
            if bounds is None or (end := bounds[grows == upper]) is None:
                return None
            coefficient *= end
        total += coefficient
    return total


@lru_cache(CACHE_SIZE)
def _is_nonnegative(value: Expr) -> bool:
    least = value if value.is_size else value.extreme(upper=False)
    if least is None:
        return False
    # Write each atom as its least value plus something that is not negative.
    shifted = ZERO
    for monomial, factor in least.terms.items():
        term = expr(factor)
        for atom in monomial:
            if (bounds := atom.bounds()) is None:
                return False
            term *= atom.expr + bounds[0]
        shifted += term
    return all(factor >= 0 for factor in shifted.terms.values())


ZERO, ONE = expr(0), expr(1)
