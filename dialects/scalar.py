"""The arithmetic in the body of a loop nest, as an immutable graph of Python values.

Equal expressions are one object, so identity is equality and common subexpressions come for free. A node
is an `arith` or `math` op by its MLIR name, or one of these:

    constant   `data` is the number
    index      an index expression, as an int64
    holds      whether an index expression is not negative
    load       element `data.index` of operand `data.operand`; variable "i<k>" in the index stands for `args[k]`
    guard      `args[1]` if `args[0]` else `args[2]`; unlike a select, it does not touch the other's memory
    check      `args[1]`, and the call fails with the status `data` unless `args[0]`
    total      the result of the nest's reduction
    word       the int32 whose fields are `args`, the lowest first
    dot        the sum of the products of two words' fields, whose types are `data`

Nothing here knows whether it will run on scalars, vector lanes or GPU threads.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from aicomp.dialects.types import float_bits
from aicomp.dtypes import DType
from aicomp.runtime.program import Status
from aicomp.symbolic import Expr, Shape, Variable

# The order of MLIR's enumerations.
FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13, "unordered": 14}
SIGNED_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
UNSIGNED_PREDICATES = {"eq": 0, "ne": 1, "lt": 6, "le": 7, "gt": 8, "ge": 9}


class Access(NamedTuple):
    operand: int
    index: Shape  # type: ignore[assignment]


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Scalar, Operand], Scalar]:
    def method(self: Scalar, other: Operand) -> Scalar:
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        return apply(f"arith.{on_floats if self.dtype.is_float else on_integers}", *operands)

    return method


def _comparison(predicate: str) -> Callable[[Scalar, Operand], Scalar]:
    return lambda self, other: compare(predicate, self, self.like(other))


class Scalar:
    __slots__ = ("__weakref__", "args", "data", "dtype", "op", "variables")
    _interned: ClassVar[weakref.WeakValueDictionary[Any, Scalar]] = weakref.WeakValueDictionary()
    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    data: Any
    variables: frozenset[Variable]  # The loops and sizes that it depends on.

    def __new__(cls, op: str, dtype: DType, args: tuple[Scalar, ...] = (), data: Any = None) -> Scalar:
        key = (op, dtype, args, float_bits(data) if type(data) is float else data)
        if (self := cls._interned.get(key)) is None:
            self = super().__new__(cls)
            self.op, self.dtype, self.args, self.data = op, dtype, args, data
            own = data.index if op == "load" else (data,) if isinstance(data, Expr) else ()
            self.variables = frozenset().union(*[part.variables for part in (*args, *own)])
            self = cls._interned.setdefault(key, self)
        return self

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, [self.data] * (self.data is not None) + [a.op for a in self.args]))})"

    def __bool__(self) -> bool:
        raise TypeError("a scalar's value is not known until run time: use select")

    def like(self, other: Operand) -> Scalar:
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    __add__, __radd__ = _operator("addf", "addi"), _operator("addf", "addi", reflected=True)
    __sub__, __rsub__ = _operator("subf", "subi"), _operator("subf", "subi", reflected=True)
    __mul__, __rmul__ = _operator("mulf", "muli"), _operator("mulf", "muli", reflected=True)
    __truediv__, __rtruediv__ = _operator("divf", ""), _operator("divf", "", reflected=True)
    __or__, __xor__, __lshift__ = _operator("", "ori"), _operator("", "xori"), _operator("", "shli")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __and__(self, other: Operand) -> Scalar:
        return apply("arith.andi", self, self.like(other))

    def __rshift__(self, other: Operand) -> Scalar:
        return apply("arith.shrsi" if self.dtype.is_signed else "arith.shrui", self, self.like(other))

    def __neg__(self) -> Scalar:
        return apply("arith.negf", self) if self.dtype.is_float else self.like(0) - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __abs__(self) -> Scalar:
        if not self.dtype.is_signed:
            return self
        return apply("math.absf", self) if self.dtype.is_float else select(self < 0, -self, self)

    def bitcast(self, dtype: DType) -> Scalar:
        return Scalar("arith.bitcast", dtype, (self,))

    def to(self, dtype: DType) -> Scalar:
        """Convert as C does, but to bool by comparing with 0."""
        source = self.dtype
        if source == dtype:
            return self
        if dtype == DType.bool:
            return self.to(source.widened).differs(0)
        if dtype.widened != dtype and source != dtype.widened:
            return self.to(dtype.widened).to(dtype)
        if source.widened != source and dtype != source.widened:
            return self.to(source.widened).to(dtype)
        if source.is_float and dtype.is_float:
            return Scalar("arith.extf" if dtype.bits > source.bits else "arith.truncf", dtype, (self,))
        if dtype.is_float:
            return Scalar("arith.sitofp" if source.is_signed else "arith.uitofp", dtype, (self,))
        if source.is_float:
            # Out of range, LLVM's conversion is poison, and x86's gives the least integer.
            wide = DType.int64 if dtype.bits == 64 or dtype == DType.uint8 else DType.int32
            least = wide.limits[0]
            return Scalar("arith.fptosi", wide, (select(abs(self) < -least, self, self.like(least)),)).to(dtype)
        if dtype.bits == source.bits:
            return self.bitcast(dtype)
        widen = "arith.extsi" if source.is_signed else "arith.extui"
        return Scalar(widen if dtype.bits > source.bits else "arith.trunci", dtype, (self,))


Operand = Scalar | float


def constant(value: float, dtype: DType) -> Scalar:
    if dtype.is_float:
        return Scalar("constant", dtype, (), float(value))
    least = int(dtype.limits[0])
    return Scalar("constant", dtype, (), (int(value) - least) % (1 << dtype.bits) + least)


TRUE, FALSE = constant(1, DType.bool), constant(0, DType.bool)


def index(value: Expr) -> Scalar:
    return constant(value.constant, DType.int64) if value.is_constant else Scalar("index", DType.int64, (), value)


def holds(*values: Expr) -> Scalar:
    """Whether none of the index expressions is negative."""
    result = TRUE
    for value in values:
        if (-value - 1).is_nonnegative():
            return FALSE
        if not value.is_nonnegative():
            result &= Scalar("holds", DType.bool, (), value)
    return result


def load(operand: int, dtype: DType, at: Iterable[Expr], *indirect: Scalar) -> Scalar:
    return Scalar("load", dtype, indirect, Access(operand, tuple(at)))


def total(dtype: DType) -> Scalar:
    return Scalar("total", dtype)


def apply(op: str, *args: Scalar) -> Scalar:
    """An op whose result has the type of its last operand."""
    return rebuild(op, args[-1].dtype, args, None)


def select(condition: Scalar, then: Scalar, otherwise: Operand) -> Scalar:
    return apply("arith.select", condition, then, then.like(otherwise))


def lesser(first: Scalar, second: Scalar) -> Scalar:
    """It is cheaper than a minimum, because it gives the second if either is NaN."""
    return select(first < second, first, second)


def guard(condition: Scalar, then: Scalar, otherwise: Operand) -> Scalar:
    return apply("guard", condition, then, then.like(otherwise))


def check(condition: Scalar, value: Scalar, status: Status) -> Scalar:
    return rebuild("check", value.dtype, (condition, value), status)


def fma(first: Scalar, second: Operand, addend: Operand) -> Scalar:
    return apply("math.fma", first, first.like(second), first.like(addend))


def word(*fields: Scalar) -> Scalar:
    return Scalar("word", DType.int32, fields)


def dot(first: Scalar, second: Scalar, fields: tuple[DType, ...]) -> Scalar:
    return Scalar("dot", DType.float32 if fields[0].is_float else DType.int32, (first, second), fields)


def compare(predicate: str, first: Scalar, second: Scalar) -> Scalar:
    if first.dtype.is_float:
        return Scalar("arith.cmpf", DType.bool, (first, second), FLOAT_PREDICATES[predicate])
    predicates = SIGNED_PREDICATES if first.dtype.is_signed else UNSIGNED_PREDICATES
    return Scalar("arith.cmpi", DType.bool, (first, second), predicates[predicate])


def is_nan(value: Scalar) -> Scalar:
    return compare("unordered", value, value) if value.dtype.is_float else FALSE


def rebuild(op: str, dtype: DType, args: tuple[Scalar, ...], data: Any) -> Scalar:
    """A node, or what it comes to where a condition is known."""
    if op in ("guard", "arith.select") and args[0].op == "constant":
        return args[1] if args[0] is TRUE else args[2]
    if op == "check" and args[0] is TRUE:
        return args[1]
    if op == "arith.andi" and dtype == DType.bool:
        for known, other in (args, args[::-1]):
            if known.op == "constant":
                return other if known is TRUE else FALSE
    return Scalar(op, dtype, args, data)


def transform(
    root: Scalar, change: Callable[[Scalar], Scalar | None], done: dict[Scalar, Scalar] | None = None
) -> Scalar:
    """Rebuild from the leaves up, with `change(node)` in place of each node for which it gives something."""
    results = {} if done is None else done

    def visit(node: Scalar) -> Scalar:
        if (result := results.get(node)) is None:
            if node.op in ("guard", "arith.select") and (condition := visit(node.args[0])).op == "constant":
                result = visit(node.args[1 if condition is TRUE else 2])
            else:
                args = tuple([visit(arg) for arg in node.args])
                result = node if args == node.args else rebuild(node.op, node.dtype, args, node.data)
                if result.op == node.op and result.args == args and (changed := change(result)) is not None:
                    result = changed
            results[node] = result
        return result

    return visit(root)


def substitute(root: Scalar, values: Mapping[Variable, Expr], total: Scalar | None = None) -> Scalar:
    """The same arithmetic at another point of the loops, and with that point's total if it is given."""

    def change(node: Scalar) -> Scalar | None:
        if node.op == "load":
            return load(node.data.operand, node.dtype, [i.substitute(values) for i in node.data.index], *node.args)
        if node.op in ("index", "holds"):
            return (index if node.op == "index" else holds)(node.data.substitute(values))
        return total if node.op == "total" else None

    return transform(root, change)


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each node once, after its arguments."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *[(arg, False) for arg in reversed(node.args)]]
