"""A tensor in the graph dialect with NumPy's manners, so that a converter reads like the formula that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from mlir import ir

from aicomp.dialects import elementwise, graph, scalar
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Size, expr, product


def _binary(fn: str, reflected: bool = False) -> Callable[[Array, Operand], Array]:
    return lambda self, other: self.like(other).apply(fn, self) if reflected else self.apply(fn, other)


class Array:
    """Arithmetic widens 16-bit floats. The operands of an operator have one type, or one of them is a number."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        described = type_of(value)
        self.shape, self.dtype, self.rank = described.shape, described.dtype, described.rank

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known until run time")

    @property
    def size(self) -> Expr:
        return product(self.shape)

    @property
    def wide(self) -> Array:
        return self.to(self.dtype.widened)

    def to(self, dtype: DType) -> Array:
        return self if dtype == self.dtype else Array(graph.cast(self.value, dtype))

    def like(self, other: Operand) -> Array:
        return other if isinstance(other, Array) else number(other, self.dtype.widened)

    def apply(self, fn: str, other: Operand | None = None) -> Array:
        """One of the functions in `dialects.elementwise`."""
        if other is None:
            return Array(graph.unary(self.wide.value, fn))
        return Array(graph.binary(*_aligned(self.wide, self.like(other).wide), fn))

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    equals, differs, maximum, minimum = _binary("eq"), _binary("ne"), _binary("max"), _binary("min")

    def __neg__(self) -> Array:
        return self.apply("neg")

    def __invert__(self) -> Array:
        return self.apply("not")

    def __abs__(self) -> Array:
        return self.apply("abs")

    def __matmul__(self, other: Array) -> Array:
        if not self.shape[-1]:
            return full(0, (*self.shape[:-1], other.shape[-1]), self.dtype.widened)
        other = other.fit((*self.shape[:-2][: other.rank - 2], self.shape[-1], other.shape[-1]))
        return Array(graph.matmul(self.value, other.value))

    def scaled(self, factor: Operand) -> Array:
        return self if not isinstance(factor, Array) and factor == 1 else self * factor

    def clamp(self, least: Operand, greatest: Operand) -> Array:
        return self.maximum(least).minimum(greatest)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def reindex(self, shape: Iterable[Size], at: Callable[..., Iterable[Size]]) -> Array:
        return Array(graph.reindex(self.value, shape, at))

    def along(self, axis: int, size: Size, at: Callable[[Expr], Size]) -> Array:
        """The view whose position `i` on the axis is position `at(i)` of this one."""
        return self.reindex(replace(self.shape, axis, size), lambda *i: replace(i, axis, at(i[axis])))

    def slice(self, axis: int, start: Size, size: Size, step: Size = 1) -> Array:
        if start == 0 and step == 1 and self.shape[axis] == size:
            return self
        return self.along(axis, size, lambda i: i * step + start)

    def fit(self, shape: Iterable[Size]) -> Array:
        """Broadcasts to the shape. Other sizes that differ are equal by some guard, or else are cut off."""
        sizes = tuple(map(expr, shape))
        return self if sizes == self.shape else self.reindex(sizes, lambda *i: graph.broadcast_index(self.shape, i))

    def reshape(self, shape: Iterable[Size]) -> Array:
        sizes = tuple(map(expr, shape))
        return self if sizes == self.shape else Array(graph.reshape(self.value, sizes))

    def spread(self, axis: int, rank: int) -> Array:
        """A vector as a tensor of that rank which broadcasts along all the other axes."""
        return self.reshape((self.size, *[1] * (rank - axis - 1)))

    def permute(self, order: Sequence[int]) -> Array:
        return self if list(order) == sorted(order) else Array(graph.transpose(self.value, tuple(order)))

    def swap(self, first: int, second: int) -> Array:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def pad(self, low: Sequence[Size], shape: Iterable[Size], value: float = 0) -> Array:
        """Element `i` is `self[i - low]`, or the value where there is none."""
        sizes = tuple(map(expr, shape))
        if not self.size:
            return full(value, sizes, self.dtype)
        if sizes == self.shape and not any(low):
            return self
        return Array(graph.pad(self.value, tuple(low), _literal(value, self.dtype), sizes))

    def reduce(self, combiner: str, axes: Sequence[int]) -> Array:
        """The reduced axes stay, with size 1."""
        source = self.wide
        if not self.size:
            shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
            return full(elementwise.identity(combiner, source.dtype).data, shape, source.dtype)
        if all(self.shape[axis] == 1 for axis in axes):
            return source
        return Array(graph.reduce(source.value, combiner, tuple(sorted(axes))))

    def count(self, axes: Sequence[int]) -> Expr:
        return product(self.shape[axis] for axis in axes)

    def mean(self, axes: Sequence[int]) -> Array:
        return self.reduce("add", axes) / self.count(axes)

    def gather(self, axis: int, positions: Array) -> Array:
        return Array(graph.gather(self.value, positions.to(DType.int64).value, axis))

    def take(self, axis: int, positions: Array) -> Array:
        """The axis gives way to the axes of `positions`."""
        flat = positions.spread(axis, self.rank).fit(replace(self.shape, axis, positions.size))
        return self.gather(axis, flat).reshape(replace(self.shape, axis, *positions.shape))


Operand = Array | Expr | float


def replace(sizes: Sequence[Size], axis: int, *others: Size) -> Shape:
    return tuple(map(expr, (*sizes[:axis], *others, *sizes[axis + 1 :])))


def common_shape(*arrays: Array) -> Shape:
    rank = max(array.rank for array in arrays)
    columns = zip(*[(ONE,) * (rank - array.rank) + array.shape for array in arrays], strict=True)
    return tuple(next((size for size in column if size != 1), ONE) for column in columns)


def _aligned(*arrays: Array) -> list[ir.Value]:
    """The values, with one spelling for sizes that only a guard knows to be equal."""
    shape = common_shape(*arrays)[::-1]
    fitting = [[own if own == 1 else size for own, size in zip(a.shape[::-1], shape, strict=False)] for a in arrays]
    return [array.fit(sizes[::-1]).value for array, sizes in zip(arrays, fitting, strict=True)]


def _literal(value: float, dtype: DType) -> float:
    return scalar.constant(bool(value) if dtype == DType.bool else value, dtype).data


def number(value: Operand, dtype: DType) -> Array:
    if isinstance(value, Array):
        return value.to(dtype)
    if isinstance(value, Expr) and not value.is_constant:
        return indices((), lambda: value).to(dtype)
    return Array(graph.number(_literal(int(value) if isinstance(value, Expr) else value, dtype), dtype))


def full(value: Operand, shape: Iterable[Size], dtype: DType) -> Array:
    if isinstance(value, Array | Expr):
        return number(value, dtype).fit(shape)
    return Array(graph.full(_literal(value, dtype), shape, dtype))


def indices(shape: Iterable[Size], at: Callable[..., Size]) -> Array:
    return Array(graph.indices(shape, at))


def positions(size: Size, axis: int = 0, rank: int = 1) -> Array:
    """0, 1, 2 and so on along one axis of a tensor of that rank."""
    return indices((size, *[1] * (rank - axis - 1)), lambda first, *_: first)


def where(condition: Array, then: Operand, otherwise: Operand) -> Array:
    dtype = next(operand.dtype for operand in (then, otherwise) if isinstance(operand, Array))
    return Array(graph.select(*_aligned(condition, number(then, dtype), number(otherwise, dtype))))


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    parts = [array.fit(replace(arrays[0].shape, axis, array.shape[axis])) for array in arrays if array.shape[axis]]
    return parts[0] if len(parts) == 1 else Array(graph.concat([part.value for part in parts], axis))


def offsets(rank: int, axis: int, offset: Size) -> Shape:
    return replace((ZERO,) * rank, axis, offset)
