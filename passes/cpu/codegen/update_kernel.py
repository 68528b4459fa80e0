"""The kernel of `graph.update`. It is one task, as it seldom has more than a few rows to write."""

from collections.abc import Callable, Mapping

from mlir import ir
from mlir.dialects import arith, scf

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.body import create
from aicomp.dialects.graph import Op, broadcast_index
from aicomp.dialects.scalar import TRUE, Scalar, holds
from aicomp.dialects.types import compose, type_of
from aicomp.passes.cpu.codegen.emitter import Emitter, Mask, is_vector
from aicomp.passes.cpu.codegen.segments import UNBOUNDED
from aicomp.passes.cpu.codegen.task_writer import Memory
from aicomp.symbolic import ZERO, Shape, ceil_divide


def _each(emitter: Emitter, shape: Shape, in_vectors: bool, body: Callable[[Shape, Scalar], None]) -> None:
    """Calls `body(index, tail)` within loops over the shape, in order."""

    def descend(index: Shape) -> None:
        if len(index) == len(shape):
            body(index, holds(shape[-1] - 1 - index[-1]) if in_vectors else TRUE)
            return
        size, has_lanes = shape[len(index)], in_vectors and len(index) == len(shape) - 1
        if size == 1:
            descend((*index, ZERO))
            return
        trips = ceil_divide(size, emitter.lanes) if has_lanes else size
        step, lane = (emitter.lanes, emitter.lane.expr) if has_lanes else (1, ZERO)
        emitter.repeat([trips], lambda counter: descend((*index, counter * step + lane)))

    descend(())


def write_update(emitter: Emitter, op: Op, memories: Mapping[ir.Value, Memory]) -> None:
    """Copies the input, unless the result is in its place already, and then writes the updates."""
    source, indices, updates, result = places = [memories[value] for value in (*op.operands, op.result)]
    emitter.memories, axis, shape = [place.memref for place in places], op["axis"], type_of(op.operands[2]).shape

    def load(place: Memory, index: Shape) -> Scalar:
        tensor = place.buffer.tensor
        return scalar.load(places.index(place), tensor.dtype, [place.at(broadcast_index(tensor.shape, index))])

    def copy(index: Shape, tail: Scalar) -> None:
        emitter.store(load(source, index), result.memref, result.at(index), tail)

    def update(index: Shape, tail: Scalar) -> None:
        number = emitter.value(load(indices, index), Mask(tail=tail))
        type = emitter.vector(emitter.index) if is_vector(number) else emitter.index
        position = emitter.define(create("arith.index_cast", type, number), UNBOUNDED)
        lines = (*shape[:axis], UNBOUNDED, *shape[axis + 1 :])
        at = compose(op["map"].over(lines), lines, (*index[:axis], position, *index[axis + 1 :]))
        value = load(updates, index)
        if op["combiner"] != "replace":
            value = elementwise.combine(op["combiner"], load(result, at), value)
        emitter.store(value, result.memref, result.at(at), tail)

    old, new = (create("memref.extract_aligned_pointer_as_index", emitter.index, p.memref) for p in (source, result))
    with emitter.inside(scf.IfOp(arith.cmpi(arith.CmpIPredicate.ne, old, new)).then_block):
        _each(emitter, op.type.shape, op.type.shape[-1:] not in ((), (1,)), copy)
        scf.YieldOp([])
    _each(emitter, shape, axis != len(shape) - 1 and shape[-1] != 1, update)
