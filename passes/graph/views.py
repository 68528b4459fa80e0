"""Looks through a chain of reshapes, transposes and views to the tensor that it reads."""

from typing import NamedTuple

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, broadcast_index, producer
from aicomp.dialects.types import compose, loop_index, loops, type_of
from aicomp.symbolic import ONE, ZERO, Shape, dense_strides, dot, unflatten

VIEWS = ("reshape", "transpose", "view")


def source_index(op: Op) -> Shape:
    """Where a view reads its input, in the loops over its result."""
    index = op.type.index
    if op.name == "reshape":
        return unflatten(dot(index, dense_strides(op.type.shape)), type_of(op.input).shape)
    if op.name == "transpose":
        return tuple(index[op["permutation"].index(axis)] for axis in range(len(index)))
    found: Shape = op["map"].over(op.type.shape)
    return found


class Reading(NamedTuple):
    """The tensor of that shape whose elements are `source[at]`."""

    source: ir.Value  # It is no view.
    at: Shape
    shape: Shape

    def of(self, operand: ir.Value) -> "Reading":
        """The same for an operand of the elementwise op that gives the source."""
        return _follow(operand, broadcast_index(type_of(operand).shape, self.at), self.shape)

    def varies_along(self, axis: int) -> bool:
        return any(loops(self.shape)[axis] in position.variables for position in self.at)

    def compact(self) -> ir.Value:
        """A single view of the source, with size 1 on each axis along which it only repeats."""
        if constant := producer(self.source, "full"):
            return graph.full(constant["value"], [1] * len(self.shape), constant.type.dtype)
        shape = tuple(size if self.varies_along(axis) else ONE for axis, size in enumerate(self.shape))
        while len(shape) > 2 and shape[0] == 1 and type_of(self.source).rank < len(shape):
            shape = shape[1:]
        at = compose(self.at, self.shape, (ZERO,) * (len(self.shape) - len(shape)) + loop_index(shape))
        source = type_of(self.source)
        is_same = (shape, at) == (source.shape, source.index)
        return self.source if is_same else graph.reindex(self.source, shape, lambda *_: at)


def read(value: ir.Value) -> Reading:
    described = type_of(value)
    return _follow(value, described.index, described.shape)


def known_number(value: ir.Value) -> float | None:
    """The value of every element, if the IR gives it."""
    while view := producer(value, *VIEWS):
        value = view.input
    return constant["value"] if (constant := producer(value, "full")) else None


def with_source(value: ir.Value, source: ir.Value) -> ir.Value:
    """The same views, of another tensor of the same shape."""
    return view.rebuild(with_source(view.input, source)) if (view := producer(value, *VIEWS)) else source


def _follow(value: ir.Value, at: Shape, shape: Shape) -> Reading:
    while view := producer(value, *VIEWS):
        value, at = view.input, compose(source_index(view), view.type.shape, at)
    return Reading(value, at, shape)
