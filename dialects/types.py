"""Tensor types, memory layouts and attributes as Python values.

A `?` forgets which sizes are equal, so a symbolic tensor's encoding spells its shape:
`tensor<?x8xf32, affine_map<()[s0] -> (s0, 8)>>`. Conversions go through text, which makes a cache
key that holds on to no context.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mlir import ir

from aicomp.dtypes import DType
from aicomp.errors import CompileError
from aicomp.symbolic import CACHE_SIZE, ZERO, Expr, Quotient, Shape, Size, Variable, expr, loop, product, symbol

RECENT_TYPES = 256  # Looking a type up is quicker than printing it, but keeps its context alive.


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return product(self.shape)

    @property
    def index(self) -> Shape:
        return loop_index(self.shape)

    def to_ir(self) -> ir.Type:
        return ir.Type.parse(_tensor_text(self))


@dataclass(frozen=True)
class Buffer:
    """A tensor in memory: the element at `tensor.index` lies `offset` elements from the start."""

    tensor: Tensor
    offset: Expr

    @property
    def bytes(self) -> Expr:
        """No stride is negative, so the last element lies furthest."""
        last = self.at(size - 1 for size in self.tensor.shape)
        return (last + 1) * self.tensor.dtype.bytes if self.tensor.size else ZERO

    def at(self, index: Iterable[Expr]) -> Expr:
        return compose((self.offset,), self.tensor.shape, tuple(index))[0]

    def to_ir(self) -> ir.Type:
        return ir.Type.parse(f"memref<{_shape_text(self.tensor)}, {map_text((self.offset,), self.tensor.rank)}>")


@dataclass(frozen=True)
class IndexMap:
    """Index expressions in the loops over some shape. An attribute does not hold that shape: see `over`."""

    results: Shape
    rank: int = 0

    def over(self, shape: Shape) -> Shape:
        return _bind(self.results, shape)


def tensor(shape: Iterable[Size], dtype: DType) -> Tensor:
    return Tensor(tuple(map(expr, shape)), dtype)


@lru_cache(CACHE_SIZE)
def loops(shape: Shape) -> tuple[Variable, ...]:
    return tuple(loop(number, extent) for number, extent in enumerate(shape))


@lru_cache(CACHE_SIZE)
def loop_index(shape: Shape) -> Shape:
    """The index of any element of the shape: a loop variable for each axis, or 0 where that is all there is."""
    return tuple(ZERO if variable.extent == 1 else variable.expr for variable in loops(shape))


@lru_cache(CACHE_SIZE)
def compose(results: Shape, shape: Shape, index: Shape) -> Shape:
    """Expressions in the loops over `shape`, at the given index."""
    values = dict(zip(loops(shape), index, strict=True))
    return tuple(result.substitute(values) for result in results)


def type_of(value: ir.Value) -> Tensor:
    return _recent_tensor(value.type)


@lru_cache(RECENT_TYPES)
def _recent_tensor(type: ir.Type) -> Tensor:
    return _parse_tensor(str(type))


def buffer_of(memref: ir.Value, shape: Shape) -> Buffer:
    """A memref type has no room for symbolic sizes, so the shape comes from the tensor that it holds."""
    memref_type = ir.MemRefType(memref.type)
    (offset,) = parse_map(str(memref_type.layout)).over(shape)
    return Buffer(Tensor(shape, DType(str(memref_type.element_type))), offset)


def element_type(dtype: DType) -> ir.Type:
    """The type that arithmetic ops take, which has no sign."""
    return ir.Type.parse(dtype.value.removeprefix("u"))


def symbol_count(results: Iterable[Expr]) -> int:
    return max((v.number + 1 for result in results for v in result.variables if v.kind == "s"), default=0)


@lru_cache(CACHE_SIZE)
def map_text(results: Shape, rank: int = 0) -> str:
    symbols = ", ".join(f"s{number}" for number in range(symbol_count(results)))
    head = f"({', '.join(f'd{number}' for number in range(rank))})" + (f"[{symbols}]" if symbols else "")
    return f"affine_map<{head} -> ({', '.join(map(_affine_text, results))})>"


@lru_cache(CACHE_SIZE)
def parse_map(text: str) -> IndexMap:
    affine_map = ir.AffineMapAttr(ir.Attribute.parse(text)).value
    return IndexMap(tuple(map(_from_affine, affine_map.results)), affine_map.n_dims)


def to_attribute(value: Any) -> ir.Attribute:
    """Booleans, numbers, strings, index maps, sizes, and tuples and dictionaries of those."""
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get_f64(value)
        case str():
            return ir.StringAttr.get(value)
        case Expr():
            return to_attribute(value.constant if value.is_constant else IndexMap((value,)))
        case IndexMap():
            return ir.Attribute.parse(map_text(value.results, value.rank))
        case dict():
            return ir.DictAttr.get({name: to_attribute(item) for name, item in value.items()})
    if all(type(item) is int for item in value):
        return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`, except that a size comes back as an `int` or a map: see `to_size`."""
    if isinstance(attribute, ir.AffineMapAttr):
        return parse_map(str(attribute))
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(from_attribute, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    return getattr(attribute, "value", True)  # A unit attribute has none.


def to_size(value: Size | IndexMap) -> Expr:
    return value.results[0] if isinstance(value, IndexMap) else expr(value)


def get_attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    """One of our own attributes, `aicomp.<name>`, which carry decisions from one pass to another."""
    attributes, key = op.attributes, f"aicomp.{name}"
    return from_attribute(attributes[key]) if key in attributes else default


def set_attributes(op: ir.Operation, **values: Any) -> None:
    for name, value in values.items():
        op.attributes[f"aicomp.{name}"] = to_attribute(value)


def float_bits(value: float) -> bytes:
    """A key under which NaN equals itself, and 0.0 differs from -0.0."""
    return struct.pack("d", value)


@lru_cache(CACHE_SIZE)
def _bind(results: Shape, shape: Shape) -> Shape:
    index = loop_index(shape)
    values = {v: index[v.number] for result in results for v in result.variables if v.kind != "s"}
    return tuple(result.substitute(values) for result in results)


def _shape_text(type: Tensor) -> str:
    return "".join(f"{size}x" if size.is_constant else "?x" for size in type.shape) + type.dtype.value


@lru_cache(CACHE_SIZE)
def _tensor_text(type: Tensor) -> str:
    encoding = "" if all(size.is_constant for size in type.shape) else f", {map_text(type.shape)}"
    return f"tensor<{_shape_text(type)}{encoding}>"


@lru_cache(CACHE_SIZE)
def _parse_tensor(text: str) -> Tensor:
    parsed = ir.Type.parse(text)
    if not isinstance(parsed, ir.RankedTensorType) or str(parsed.element_type) not in DType._value2member_map_:
        raise CompileError(f"expected a ranked tensor of {', '.join(dtype.value for dtype in DType)}, not {text}")
    encoding = parsed.encoding
    shape = parse_map(str(encoding)).results if isinstance(encoding, ir.AffineMapAttr) else parsed.shape
    result = tensor(shape, DType(str(parsed.element_type)))
    dynamic = ir.ShapedType.get_dynamic_size()
    if not (parsed.has_static_shape or encoding) or parsed.shape != [
        size.constant if size.is_constant and size.constant >= 0 else dynamic for size in result.shape
    ]:
        raise CompileError(f"{text} needs an encoding that spells its shape, such as affine_map<()[s0] -> (s0, 8)>")
    return result


def _affine_text(value: Expr) -> str:
    def factor_text(atom: Any) -> str:
        if isinstance(atom, Quotient):
            return f"(({_affine_text(atom.dividend)}) floordiv ({_affine_text(atom.divisor)}))"
        return f"{'s' if atom.kind == 's' else 'd'}{atom.number}"

    terms = [" * ".join([*map(factor_text, monomial), str(factor)]) for monomial, factor in value.terms.items()]
    return " + ".join(terms) or "0"


_AFFINE_OPERATORS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ir.AffineAddExpr: Expr.__add__,
    ir.AffineMulExpr: Expr.__mul__,
    ir.AffineModExpr: Expr.__mod__,
    ir.AffineFloorDivExpr: Expr.__floordiv__,
    ir.AffineCeilDivExpr: lambda dividend, divisor: (dividend + divisor - 1) // divisor,
}


def _from_affine(value: ir.AffineExpr) -> Expr:
    if isinstance(value, ir.AffineConstantExpr):
        return expr(value.value)
    if isinstance(value, ir.AffineSymbolExpr):
        return symbol(value.position)
    if isinstance(value, ir.AffineDimExpr):
        return Variable("u", value.position).expr
    return _AFFINE_OPERATORS[type(value)](_from_affine(value.lhs), _from_affine(value.rhs))
