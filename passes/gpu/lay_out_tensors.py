"""
    y = conv(x, w)      becomes      p = copy(w) {aicomp.layout = OHWI}; y = conv(x, p) {aicomp.layout = NHWC}

A product is written with its columns innermost, and every other nest keeps the order of what it reads, so images stay
channels-last from the first convolution on. A factor that cannot be copied in 16-byte pieces along its depth is
repacked first, if that can be done ahead or the product is large. A quantised weight stays narrow.
"""

from dataclasses import replace

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph, scalar
from aicomp.dialects.function import functions, operations
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.nest import Nest, Reduction, copy_nest, loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, IndexMap, Tensor, set_attributes, type_of
from aicomp.passes.gpu.contraction import Axes, Contraction, as_contraction, as_load, has_window, is_unpacked
from aicomp.passes.gpu.kernel import Step, long_axes, whole_function
from aicomp.passes.gpu.kernels.thread import ACCESS_BYTES
from aicomp.passes.gpu.kernels.tiles import is_copyable
from aicomp.passes.gpu.tensor_maps import as_matrix
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import cuda_target_of, define_pass
from aicomp.symbolic import ZERO, Expr, dense_strides, dot, product, round_up

LARGE_PRODUCT = 1 << 28  # Multiply-adds from which faster loads save more than another launch costs.
TOKENS_OUTSIDE_HEADS = (0, 2, 1, 3)  # So attention's result is the left factor of the projection that follows it.


def _in_order(type: Tensor, order: Axes) -> Expr:
    return dot([type.index[axis] for axis in order], dense_strides(type.shape[axis] for axis in order))


class _Planner:
    def __init__(self, function: func.FuncOp, has_copy_engine: bool) -> None:
        self.flow, self.has_copy_engine = Dataflow(function), has_copy_engine
        self.kernel = whole_function(function)
        self.constants = {self.kernel.number(value) for value in self.flow.from_weights}
        self.copies: dict[tuple[Nest, Expr], int] = {}
        self.rewrites: list[tuple[Generic, Nest]] = []
        for op in operations(function.entry_block):
            if graph.is_graph_op(op):
                type = type_of(op.result)
                self._assign(
                    op, _in_order(type, TOKENS_OUTSIDE_HEADS if op.name == "graph.attention" else (*range(type.rank),))
                )
            elif len(op.results) == 1 and (generic := self.flow.producers.get(op.result)):
                self._place(generic)
        for generic, nest in reversed(
            self.rewrites
        ):  # Last first, so that the values which each one reads still stand.
            generic.replace(*self._operands(nest), self.flow.sizes)

    def _assign(self, op: ir.Operation, offset: Expr) -> None:
        if (number := self.kernel.number(op.result)) not in self.kernel.buffers:
            type = type_of(op.result)
            self.kernel.buffers[number] = Buffer(type, offset)
            set_attributes(op, layout=IndexMap((offset,), type.rank))

    def _place(self, generic: Generic) -> None:
        kernel, step = self.kernel, self.kernel.step(generic)
        nest, order = step.nest, tuple(long_axes(step.nest.type.shape))
        if part := as_contraction(kernel, step, frozenset(self.constants)):
            self._assign(generic.operation, _in_order(nest.type, (*part.batch, *part.rows, *part.columns)))
            with ir.InsertionPoint(generic.parts[0]), generic.operation.location:
                packed = self._pack_factors(step)
            if packed != step:
                self.rewrites.append((generic, packed.nest))
            return
        load = kernel.main_load(load for load in nest.loads if not load.args)
        if load is not None and nest.axes_of(load) >= set(order):
            order = kernel.order(kernel.offset(load), nest.extents, order)
        self._assign(generic.operation, _in_order(nest.type, order))

    def _pack_factors(self, step: Step) -> Step:
        for is_left in (True, False):
            part = as_contraction(self.kernel, step)
            assert part
            factor, axes = (part.left, part.rows) if is_left else (part.right, part.columns)
            if self._should_pack(part, factor, axes):
                is_image = has_window(step.nest, factor) and is_left
                packed = self._channels_last(part, factor) if is_image else self._packed(part, factor, axes)
                dtype, other = step.nest.factors[0].dtype, part.right if is_left else part.left
                term = packed.to(dtype) * other.to(dtype)
                reduction = Reduction(step.nest.extents[step.nest.type.rank :], "add", term)
                step = Step(replace(step.nest, reduction=reduction), step.result)
        return step

    def _should_pack(self, part: Contraction, factor: Scalar, axes: Axes) -> bool:
        def source(position: Expr, depth: Expr) -> Scalar:
            along = {"row" if axes == part.rows else "column": position}
            return part.step.at(factor, part.index(depth=depth, **along))

        if is_unpacked(factor) or is_copyable(
            self.kernel.offset, source, (part.size(axes), part.size(part.depth)), ACCESS_BYTES // factor.dtype.bytes
        ):
            return False
        if self.flow.prepares and self.constants >= {load.data.operand for load in loads_in(factor)}:
            return True
        if self.has_copy_engine and as_matrix(self.kernel, part, factor, axes):
            return False
        return part.is_convolution or self.kernel.measure(product(part.step.nest.extents)) >= LARGE_PRODUCT

    def _channels_last(self, part: Contraction, image: Scalar) -> Scalar:
        """The same factor from a copy with the channels innermost, if they make whole vectors."""
        channel = part.step.nest.index[-1]
        if not (found := as_load(image)) or not channel or channel not in (load := found[0]).data.index:
            return image
        type, axis = self.kernel.buffers[load.data.operand].tensor, load.data.index.index(channel)
        if type.shape[axis] * type.dtype.bytes % ACCESS_BYTES:
            return image
        order = (*[other for other in range(type.rank) if other != axis], axis)
        body = scalar.load(load.data.operand, type.dtype, type.index)
        copy = self._copy(replace(copy_nest(type), body=body), _in_order(type, order))
        return scalar.guard(found[1], scalar.load(copy, type.dtype, load.data.index, *load.args), 0)

    def _packed(self, part: Contraction, factor: Scalar, axes: Axes) -> Scalar:
        """The factor from a copy that is a batch of matrices, with rows that start on 16 bytes."""
        nest = part.step.nest
        outer = (*part.batch, *[axis for axis in axes if axis in nest.axes_of(factor)])
        type = Tensor(tuple(nest.extents[axis] for axis in (*outer, *part.depth)), factor.dtype)
        point = dict(zip((*outer, *part.depth), type.index, strict=True))
        body = part.step.at(factor, [point.get(axis, ZERO) for axis in range(len(nest.extents))])
        pitch = round_up(part.size(part.depth), ACCESS_BYTES // factor.dtype.bytes)
        offset = _in_order(type, (*range(len(outer)),)) * pitch + _in_order(type, (*range(len(outer), type.rank),))
        copy = self._copy(Nest(type, (), body), offset)
        return scalar.load(copy, type.dtype, [nest.index[axis] for axis in (*outer, *part.depth)])

    def _operands(self, nest: Nest) -> tuple[Nest, list[ir.Value]]:
        values = list(self.kernel.numbers)
        types = {load.data.operand: self.kernel.buffers[load.data.operand].tensor for load in nest.loads}
        return replace(nest, operands=tuple(types.get(number, nest.type) for number in range(len(values)))), values

    def _copy(self, nest: Nest, offset: Expr) -> int:
        if (nest, offset) not in self.copies:
            written = write_nest(*self._operands(nest), self.flow.sizes)
            self._assign(written.operation, offset)
            self.copies[nest, offset] = self.kernel.number(written.result)
        return self.copies[nest, offset]


@define_pass
def lay_out_tensors(module: ir.Operation) -> None:
    """Choose the order of each tensor's axes in GPU memory, and repack the factors that need it."""
    for function in functions(module):
        _Planner(function, cuda_target_of(module).chip == "sm_90a")
