"""A sum of products as a batch of matrix products, whatever its loops are: the view that tensor cores need."""

from __future__ import annotations

from dataclasses import dataclass

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest, loads_in
from aicomp.dialects.scalar import TRUE, Scalar
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernel import Kernel, Step, long_axes, scatter_index
from aicomp.symbolic import ZERO, Expr, Shape, product

MIN_DEPTH = 9  # Below this, a thread does better to add up its own products.
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Contraction:
    """`result[batch, row, column] = epilogue(sum(left[batch, row, depth] * right[batch, column, depth]))`.

    Each of the four stands for some of the nest's loops, outermost first.
    """

    step: Step
    left: Scalar
    right: Scalar
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes

    @property
    def dtype(self) -> DType:
        """Of the factors, before they are widened."""
        return self.left.dtype

    @property
    def is_convolution(self) -> bool:
        return len(self.step.nest.extents) - self.step.nest.type.rank > 1

    def size(self, axes: Axes) -> Expr:
        return product(self.step.nest.extents[axis] for axis in axes)

    def index(self, batch: Expr = ZERO, row: Expr = ZERO, column: Expr = ZERO, depth: Expr = ZERO) -> Shape:
        parts = (self.batch, batch), (self.rows, row), (self.columns, column), (self.depth, depth)
        return scatter_index(self.step.nest.extents, *parts)


def _narrowed(factor: Scalar) -> Scalar:
    if factor.op == "guard" and factor.args[2].op == "constant":
        inner = _narrowed(factor.args[1])
        return scalar.guard(factor.args[0], inner, 0) if factor.args[2].data == 0 else factor
    return factor.args[0] if factor.op == "arith.extf" and factor.args[0].dtype.bits == 16 else factor


def as_load(factor: Scalar) -> tuple[Scalar, Scalar] | None:
    """A factor that is a load where some condition holds and 0 elsewhere, as that load and that condition."""
    condition = TRUE
    while factor.op == "guard" and factor.args[2] is factor.like(0):
        condition, factor = condition & factor.args[0], factor.args[1]
    return (factor, condition) if factor.op == "load" else None


def is_unpacked(factor: Scalar) -> bool:
    """Whether it is a float that is made from stored integers, as a quantised weight is."""
    loads = loads_in(factor)
    return factor.dtype.is_float and bool(loads) and not loads[0].dtype.is_float and not any(it.args for it in loads)


def has_window(nest: Nest, factor: Scalar) -> bool:
    """Whether one position of its index moves with both the result and the sum, as an image's does."""
    axes = [nest.axes_of(position) for load in loads_in(factor) for position in load.data.index]
    return any(used and min(used) < nest.type.rank <= max(used) for used in axes)


def as_contraction(kernel: Kernel, step: Step, steady: frozenset[int] = frozenset()) -> Contraction | None:
    """If the result has no layout yet, its columns are those of the factor that reads only `steady` tensors."""
    nest = step.nest
    if not nest.factors or not nest.factors[0].dtype.is_float:
        return None
    first, second = map(_narrowed, nest.factors)
    if first.dtype != second.dtype:
        first, second = nest.factors
    result, axes = kernel.buffers.get(step.result), long_axes(nest.type.shape)
    order = kernel.order(result.offset, nest.type.shape, axes) if result else tuple(axes)

    def claim(factor: Scalar, other: Scalar) -> tuple[bool, bool, int]:
        is_steady = not result and steady >= {load.data.operand for load in loads_in(factor)}
        own = [number for number, axis in enumerate(order) if axis in nest.axes_of(factor) - nest.axes_of(other)]
        return not has_window(nest, factor), is_steady, max(own, default=-1)

    left, right = (first, second) if claim(second, first) > claim(first, second) else (second, first)
    batch = tuple(axis for axis in order if axis in nest.axes_of(left) & nest.axes_of(right))
    columns = tuple(axis for axis in order if axis in nest.axes_of(right) and axis not in batch)
    rows = tuple(axis for axis in order if axis not in (*batch, *columns))
    summed = [axis for axis in long_axes(nest.extents) if axis >= nest.type.rank]
    depth = kernel.order(kernel.offset(loads_in(left)[-1]), nest.extents, summed)
    found = Contraction(step, left, right, batch, rows, columns, depth)
    return found if rows and columns and kernel.measure(found.size(depth)) >= MIN_DEPTH else None


def as_contractions(kernel: Kernel) -> list[Contraction]:
    """A kernel's steps, if they are all contractions."""
    if any(step.result not in kernel.buffers for step in kernel.steps):
        return []
    parts = [part for step in kernel.steps if (part := as_contraction(kernel, step))]
    return parts if len(parts) == len(kernel.steps) else []
