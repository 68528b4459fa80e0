"""Describes the factors of a contraction to Hopper's copy engine (TMA), where their indexing allows it.

The engine brings a box of a tensor into shared memory as swizzled rows of 128 bytes, with zeros for what lies outside.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aicomp.dialects import scalar
from aicomp.dialects.scalar import TRUE, Scalar
from aicomp.dtypes import DType
from aicomp.passes.gpu.contraction import Axes, Contraction, as_load
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels.fragments import QUAD
from aicomp.passes.gpu.kernels.thread import ACCESS_BYTES, is_multiple
from aicomp.symbolic import ONE, ZERO, Expr, Shape, Variable, ceil_divide, dot, expr, product, unflatten

ROW_BYTES = 128
MAX_RANK = 5
MAX_STRIDE = 8  # Of a convolution.
MAX_CORNER = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}  # By the number of an image's axes: how far a window may reach.


@dataclass(frozen=True)
class Copy:
    """One instruction's worth of a tile."""

    start: int  # Bytes from the start of the tile.
    coordinates: Shape  # Innermost first.
    window: Shape = ()  # For an image, the position in the window.


@dataclass(frozen=True)
class Operand:
    slot: int
    dtype: DType
    offset: Expr

    @property
    def row(self) -> int:
        return ROW_BYTES // self.dtype.bytes

    def _map(self, sizes: Shape, strides: Shape, box: tuple[int, ...], **more: Any) -> dict[str, Any]:
        """What the runtime encodes. `strides` are those of all axes but the innermost."""
        scale = self.dtype.bytes
        layout = {"offset": self.offset * scale, "sizes": sizes, "strides": tuple(stride * scale for stride in strides)}
        return {"buffer": self.slot, "dtype": self.dtype.name, **layout, "box": box, **more}


@dataclass(frozen=True)
class Matrix(Operand):
    length: Expr  # Its rows or columns in the product.
    depth: Expr
    pitch: Expr
    is_transposed: bool  # Memory runs along its length, not along its depth.
    batches: tuple[tuple[int, Expr, Expr], ...]  # An axis of the nest, its extent, and its stride.

    def can_shuffle(self, run: int) -> bool:
        return not (self.is_transposed or self.batches or self.length % (QUAD * run))

    def tensor_map(self, length: int, run: int = 2) -> dict[str, Any]:
        if run > 2:  # See `fragments.shuffled`.
            sizes = (self.depth, *map(expr, (2, QUAD, run // 2)), self.length // (QUAD * run))
            strides = tuple(self.pitch * step for step in (1, run, 2, QUAD * run))
            return self._map(sizes, strides, (self.row, 2, QUAD, run // 2, length // (QUAD * run)))
        sizes = (self.length, self.depth) if self.is_transposed else (self.depth, self.length)
        box = (self.row, self.row if self.is_transposed else length, *[1] * len(self.batches))
        extents, steps = [extent for _, extent, _ in self.batches], [stride for _, _, stride in self.batches]
        return self._map((*sizes, *extents), (self.pitch, *steps), box)

    def copies(self, index: Shape, first: Expr, length: int, depth: Expr, run: int = 2) -> list[Copy]:
        if run > 2:
            return [Copy(0, (depth, ZERO, ZERO, ZERO, first // (QUAD * run)))]
        outer = [index[axis] for axis, _, _ in self.batches]
        if self.is_transposed:
            return [Copy(start * ROW_BYTES, (first + start, depth, *outer)) for start in range(0, length, self.row)]
        return [Copy(0, (depth, first, *outer))]

    @property
    def steps(self) -> Expr:
        return expr(ceil_divide(self.depth, self.row))

    def depth_at(self, step: Expr) -> Expr:
        return step * self.row


@dataclass(frozen=True)
class Image(Operand):
    """The input of a convolution, with its channels innermost. The engine gathers the windows (im2col)."""

    shape: Shape  # Batch, channels, and then the spatial axes, like the strides.
    strides: Shape
    results: Shape  # The rest is for the spatial axes.
    window: Shape
    steps_between: tuple[int, ...]
    dilations: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]  # Where the last window begins, from the last pixel.
    is_transposed = False

    def tensor_map(self, length: int) -> dict[str, Any]:
        sizes, strides = (self.shape[1], *self.shape[:1:-1], self.shape[0]), (*self.strides[:1:-1], self.strides[0])
        corners = {"low": self.low[::-1], "high": self.high[::-1], "steps": (1, *self.steps_between[::-1], 1)}
        return self._map(sizes, strides, (self.row, length), **corners)

    def copies(self, index: Shape, step: Expr) -> list[Copy]:
        *window, chunk = unflatten(step, (*self.window, self._chunks))
        pixel = [i * stride + low for i, stride, low in zip(index[2:], self.steps_between, self.low, strict=False)]
        reach = [position * dilation for position, dilation in zip(window, self.dilations, strict=True)]
        return [Copy(0, (chunk * self.row, *pixel[::-1], index[0]), tuple(reach[::-1]))]

    @property
    def _chunks(self) -> Expr:
        return expr(ceil_divide(self.shape[1], self.row))

    @property
    def steps(self) -> Expr:
        return product(self.window) * self._chunks

    def depth_at(self, step: Expr) -> Expr:
        return step // self._chunks * self.shape[1] + step % self._chunks * self.row


def _is_stride(stride: Expr | None, dtype: DType) -> bool:
    return stride is not None and (stride - 1).is_nonnegative() and is_multiple(stride * dtype.bytes, ACCESS_BYTES)


def as_matrix(kernel: Kernel, part: Contraction, factor: Scalar, axes: Axes) -> Matrix | None:
    if factor.op != "load" or factor.args:
        return None
    nest, dtype = part.step.nest, factor.dtype
    along, deep = Variable("p", 0, part.size(axes)), Variable("p", 1, part.size(part.depth))
    index = (
        part.index(row=along.expr, depth=deep.expr)
        if axes == part.rows
        else part.index(ZERO, ZERO, along.expr, deep.expr)
    )
    point = [nest.index[axis] if axis in part.batch else position for axis, position in enumerate(index)]
    offset = kernel.offset(part.step.at(factor, point))
    variables = [along, deep, *[nest.loops[axis] for axis in part.batch]]
    strides = [stride for variable in variables if (stride := offset.stride(variable)) is not None and stride.is_size]
    if len(strides) < len(variables) or len(variables) > MAX_RANK:
        return None
    start = offset - dot([variable.expr for variable in variables], strides)
    is_transposed = strides[0] == 1 and dtype.bytes == 2
    pitch, unit = strides[:2][::-1] if is_transposed else strides[:2]
    if unit != 1 or not is_multiple(start * dtype.bytes, ACCESS_BYTES):
        return None
    if not all(_is_stride(stride, dtype) for stride in (pitch, *strides[2:])):
        return None
    batches = tuple((axis, nest.extents[axis], stride) for axis, stride in zip(part.batch, strides[2:], strict=True))
    return Matrix(
        factor.data.operand, dtype, start, part.size(axes), part.size(part.depth), pitch, is_transposed, batches
    )


def as_image(kernel: Kernel, part: Contraction) -> Image | None:
    nest, rank = part.step.nest, part.step.nest.type.rank
    spatial = range(2, rank)
    if not (found := as_load(part.left)) or found[0].args or len(spatial) not in MAX_CORNER:
        return None
    (load, condition), buffer = found, kernel.buffers[found[0].data.operand]
    at, shape = load.data.index, buffer.tensor.shape
    is_ordered = part.columns == (1,) and all(list(axes) == sorted(axes) for axes in (part.rows, part.depth))
    if not is_ordered or len(at) != rank or len(nest.extents) != 2 * rank - 1 or part.batch:
        return None
    if at[:2] != (nest.index[0], nest.index[-1]) or shape[1] != nest.extents[-1]:
        return None
    geometry = []
    for axis in spatial:
        loops = nest.loops[axis], nest.loops[rank + axis - 2]
        stride, dilation = (at[axis].stride(loop) or ONE for loop in loops)
        low = at[axis] - stride * nest.index[axis] - dilation * nest.index[rank + axis - 2]
        high = (nest.extents[axis] - 1) * stride + low - (shape[axis] - 1)
        reaches = (low, high, dilation * (nest.extents[rank + axis - 2] - 1))
        if not all(value.is_constant and abs(value.constant) < MAX_CORNER[len(spatial)] for value in reaches):
            return None
        if not (stride.is_constant and dilation.is_constant and 0 < int(stride) <= MAX_STRIDE and int(dilation) > 0):
            return None
        geometry.append((int(stride), int(dilation), int(low), int(high)))
    bounds = scalar.holds(*[margin for axis in spatial for margin in (at[axis], shape[axis] - 1 - at[axis])])
    if _conjuncts(condition) != _conjuncts(bounds):
        return None
    strides = [buffer.offset.stride(Variable("d", axis, size)) for axis, size in enumerate(shape)]
    known = tuple(stride or buffer.tensor.size for stride in strides)  # An axis of one element may have any.
    if (
        strides[1] != 1
        or None in strides
        or not all(_is_stride(stride, load.dtype) for stride in known[:1] + known[2:])
    ):
        return None
    stride_list, dilations, lows, highs = zip(*geometry, strict=True)
    sizes = nest.extents[2:rank], nest.extents[rank:-1]
    return Image(load.data.operand, load.dtype, ZERO, shape, known, *sizes, stride_list, dilations, lows, highs)


def _conjuncts(condition: Scalar) -> set[Scalar]:
    if condition.op == "arith.andi":
        return _conjuncts(condition.args[0]) | _conjuncts(condition.args[1])
    return {condition} - {TRUE}


def as_operands(kernel: Kernel, part: Contraction) -> tuple[Matrix | Image, Matrix] | None:
    left = as_matrix(kernel, part, part.left, part.rows) or as_image(kernel, part)
    right = as_matrix(kernel, part, part.right, part.columns)
    return (left, right) if left and right else None
