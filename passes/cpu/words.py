"""Tensors of narrow elements as tensors of int32 words, each of which holds neighbours along one axis."""

from aicomp.dialects import scalar
from aicomp.dialects.function import Port
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor
from aicomp.dtypes import DType
from aicomp.symbolic import ONE, Expr, Shape, ceil_divide, dense_strides


def field_count(dtype: DType) -> int:
    return 4 // dtype.bytes


def replaced(shape: Shape, axis: int, size: Expr) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _words_type(tensor: Tensor, axis: int) -> Tensor:
    return Tensor(replaced(tensor.shape, axis, ceil_divide(tensor.shape[axis], field_count(tensor.dtype))), DType.int32)


def in_words(nest: Nest, axis: int) -> Nest:
    """A map that gives the elements of another in words. Zeros fill the last one up."""
    type, loop, count = _words_type(nest.type, axis), nest.loops[axis], field_count(nest.type.dtype)
    positions = [type.index[axis] * count + field for field in range(count)]

    def words(node: Scalar) -> Scalar:
        if node.op == "guard" and loop not in node.args[0].variables:  # Padding applies to whole words.
            return scalar.guard(node.args[0], *map(words, node.args[1:]))
        fields = [(scalar.holds(nest.extents[axis] - 1 - at), scalar.substitute(node, {loop: at})) for at in positions]
        return scalar.word(*[scalar.guard(inside, field, 0) for inside, field in fields])

    return Nest(type, nest.operands, words(nest.body))


def port_in_words(port: Port, axis: int) -> Port | None:
    """The same memory as words, if that is how it lies."""
    shape, count = port.type.shape, field_count(port.type.dtype)
    strides = port.strides or dense_strides(shape)
    others = tuple(stride * (size != 1) for stride, size in zip(strides, shape, strict=True))
    if strides[axis] != 1 or any(length % count for length in replaced(others, axis, shape[axis])):
        return None
    return Port(_words_type(port.type, axis), replaced(tuple(n // count for n in others), axis, ONE), port.is_weight)


def field_of(load: Scalar, axis: int) -> Scalar:
    """The same element, from an operand that has become words."""
    index, count = load.data.index, field_count(load.dtype)
    word = scalar.load(load.data.operand, DType.int32, replaced(index, axis, index[axis] // count), *load.args)
    shifted = word >> scalar.index(index[axis] % count * load.dtype.bits).to(DType.int32)
    return shifted.to(DType.int16).bitcast(load.dtype) if load.dtype.is_float else shifted.to(load.dtype)
