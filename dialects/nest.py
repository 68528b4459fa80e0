"""A loop nest over tensors, as a Python value: the form in which passes think about a `linalg.generic`.

A nest is a map, or a reduction with an epilogue. It names its operands by position, so equal nests are equal
values wherever they stand, which makes them keys for every cache in the compiler.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from aicomp.dialects import scalar
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, loop_index, loops
from aicomp.dtypes import DType
from aicomp.symbolic import Expr, Shape, Variable

PRODUCTS = ("arith.mulf", "arith.muli", "dot")


@dataclass(frozen=True)
class Reduction:
    shape: Shape  # The extents of its loops, which are numbered after those of the result.
    combiner: str
    term: Scalar


@dataclass(frozen=True)
class Nest:
    """`result[i] = body(i)`, where `total` in the body is `term(i, j)` combined over all `j`."""

    type: Tensor
    operands: tuple[Tensor, ...]
    body: Scalar
    reduction: Reduction | None = None

    def __hash__(self) -> int:
        return hash((self.body, self.type.shape, self.reduction and self.reduction.term))

    @cached_property
    def extents(self) -> Shape:
        return self.type.shape + (self.reduction.shape if self.reduction else ())

    @property
    def loops(self) -> tuple[Variable, ...]:
        return loops(self.extents)

    @property
    def index(self) -> Shape:
        return loop_index(self.extents)

    @property
    def roots(self) -> tuple[Scalar, ...]:
        return (self.reduction.term, self.body) if self.reduction else (self.body,)

    @cached_property
    def loads(self) -> tuple[Scalar, ...]:
        return loads_in(*self.roots)

    @cached_property
    def term_loads(self) -> tuple[Scalar, ...]:
        return loads_in(self.reduction.term) if self.reduction else ()

    @property
    def is_view(self) -> bool:
        return self.body.op == "load" and not self.body.args

    @cached_property
    def factors(self) -> tuple[Scalar, ...]:
        """The two factors of a contraction, which is a sum of products of different things; otherwise none."""
        if self.reduction and self.reduction.combiner == "add" and self.reduction.term.op in PRODUCTS:
            first, second = self.reduction.term.args
            if first.variables != second.variables and loads_in(first) and loads_in(second):
                return first, second
        return ()

    def operand_of(self, factor: Scalar) -> int:
        """The one that holds its elements, rather than their scales or positions."""
        return int(max(reversed(loads_in(factor)), key=lambda load: len(load.variables)).data.operand)

    def axes_of(self, value: Scalar | Expr) -> frozenset[int]:
        """The loops that a part of the nest depends on."""
        return frozenset(variable.number for variable in value.variables if variable.kind == "d")

    def transform(self, change: Callable[[Scalar], Scalar | None]) -> Nest:
        done: dict[Scalar, Scalar] = {}
        reduction = self.reduction
        if reduction:
            term = scalar.transform(reduction.term, change, done)
            is_unsigned = reduction.term.dtype == DType.uint8  # Arithmetic that is read from the IR has no sign.
            reduction = dataclasses.replace(reduction, term=term.to(DType.uint8) if is_unsigned else term)
        return Nest(self.type, self.operands, scalar.transform(self.body, change, done), reduction)

    def compact[T](self, operands: Sequence[T]) -> tuple[Nest, list[T]]:
        """Number the operands in the order of their first use, without those that are unused or given twice."""
        positions: dict[T, int] = {}
        types: list[Tensor] = []
        for load in self.loads:
            if positions.setdefault(operands[load.data.operand], len(positions)) == len(types):
                types.append(self.operands[load.data.operand])

        def renumber(node: Scalar) -> Scalar | None:
            if node.op != "load":
                return None
            return scalar.load(positions[operands[node.data.operand]], node.dtype, node.data.index, *node.args)

        return dataclasses.replace(self.transform(renumber), operands=tuple(types)), list(positions)


def loads_in(*roots: Scalar) -> tuple[Scalar, ...]:
    return tuple(node for node in scalar.walk(*roots) if node.op == "load")


def copy_nest(type: Tensor) -> Nest:
    return Nest(type, (type,), scalar.load(0, type.dtype, type.index))


def indirect(number: int) -> Expr:
    """In the index of a load, the value of its argument of that number."""
    return Variable("i", number).expr
