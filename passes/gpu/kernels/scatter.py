"""Scatter as two launches: a copy of the input, and then a thread for each update."""

from dataclasses import dataclass, replace

from mlir.dialects import llvm

from aicomp.dialects import elementwise, graph, scalar
from aicomp.dialects.nest import Nest, indirect
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernel import Kernel, Step, scatter_index
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.thread import inside
from aicomp.runtime.program import Status
from aicomp.symbolic import Expr, ceil_divide

_ATOMIC_TYPES = (DType.int32, DType.int64, DType.float32, DType.float64)


def initial_copy(kernel: Kernel) -> Kernel:
    scatter = kernel.special
    assert scatter
    type = scatter.op.type
    copy = Nest(type, (type,), kernel.element(scatter.operands[0], type, type.index))
    return replace(kernel, steps=[Step(copy, scatter.result)], special=None)


@dataclass(frozen=True)
class ScatterSchedule:
    """As in PyTorch, updates to one element come in any order. What has no atomic form is done by a single thread."""

    threads: int

    def emit(self, block: Block, kernel: Kernel) -> None:
        scatter = kernel.special
        assert scatter
        op, (_, indices, updates) = scatter.op, map(type_of, scatter.op.operands)
        axis, combiner, dtype = op["axis"], op["combiner"], op.type.dtype
        is_atomic = combiner == "add" and dtype in _ATOMIC_TYPES
        serial = [] if is_atomic or combiner == "replace" else [axis]
        parallel = [other for other in range(updates.rank) if other not in serial]
        length = updates.shape[axis] if serial else 1
        items = updates.size // length
        block.start(ceil_divide(items, self.threads), self.threads)
        item = block.number * self.threads + block.id
        block.await_inputs()

        def update(step: Expr) -> None:
            index = scatter_index(updates.shape, (parallel, block.name(item, items)), (serial, step))
            position = kernel.element(scatter.operands[1], indices, graph.broadcast_index(indices.shape, index))
            is_valid = (position >= 0) & (position < scalar.index(op.type.shape[axis]))
            checked = scalar.check(is_valid, scalar.select(is_valid, position, 0), Status.INDEX_OUT_OF_RANGE)
            offset = kernel.buffers[scatter.result].at((*index[:axis], indirect(0), *index[axis + 1 :]))
            pointer = block.address(scatter.result, offset, [block.value(checked)])
            value = kernel.element(scatter.operands[2], updates, index)
            if is_atomic:
                add = llvm.AtomicBinOp.fadd if dtype.is_float else llvm.AtomicBinOp.add
                llvm.atomicrmw(add, pointer, block.value(value), llvm.AtomicOrdering.monotonic, syncscope="device")
            else:
                block.write(
                    pointer, elementwise.combine(combiner, block.read(pointer, dtype), value) if serial else value
                )

        with block.when(inside((item, items))):
            block.repeat(length, update)
