"""A thread for each vector of the result: elementwise ops, stencils, pools, and reductions across rows."""

from dataclasses import dataclass
from itertools import product as combinations

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.scalar import Scalar
from aicomp.passes.gpu.kernel import Kernel, Step, long_axes, scatter_index
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.thread import inside, is_zero, lane
from aicomp.symbolic import Expr, Shape, ceil_divide, expr, product, unflatten

MAX_UNROLLED = 49  # The terms of a 7 x 7 window.
LOADS_IN_FLIGHT = 4  # Terms in each trip of a longer reduction.
NO_AXIS = -1


@dataclass(frozen=True)
class MapSchedule:
    width: int  # Elements in a vector.
    threads: int
    repeats: int = 1  # Vectors for each thread.
    repeat_axis: int = NO_AXIS  # They are neighbours along this axis, so that they share loads.
    across: int = NO_AXIS  # Threads run along this axis, which is an input's innermost: a transposition.
    slices: int = 1  # Threads that share each reduction.

    def emit(self, block: Block, kernel: Kernel) -> None:
        (step,) = kernel.steps
        nest, in_order = step.nest, self.repeats if self.repeat_axis == NO_AXIS else 1
        items, side = nest.type.size // (self.width * self.repeats // in_order), self.threads // self.slices
        block.start(ceil_divide(items, side * in_order), self.threads)
        points = []
        for turn in range(in_order):
            item = (block.number * in_order + turn) * side + block.id % side
            mask = inside((item, items)) & is_zero(block.id // side)
            points += [(index, mask) for index in self._indices(kernel, step, block.clamp(item, items))]
        bodies = [step.at(nest.body, index) for index, _ in points]
        if nest.reduction and self.slices == 1 and is_unrolled(product(nest.reduction.shape)):
            bodies = [with_total(body, _unrolled(step, at)) for body, (at, _) in zip(bodies, points, strict=True)]
            block.await_inputs(*bodies)
        elif nest.reduction:
            block.await_inputs(*bodies)
            block.fetch(bodies[0])
            bodies = [with_total(bodies[0], self._reduce(block, step, points[0][0]))]
        else:
            block.await_inputs(*bodies)
        for body in bodies:  # A store would hold up the loads after it.
            block.value(body)
        for (index, mask), body in zip(points, bodies, strict=True):
            block.store(step.result, index, body, mask)

    def _indices(self, kernel: Kernel, step: Step, item: Expr) -> list[Shape]:
        shape, position = list(step.nest.type.shape), item * self.width + lane(self.width)
        order = kernel.order(kernel.buffers[step.result].offset, tuple(shape), long_axes(tuple(shape)))
        if self.repeat_axis != NO_AXIS:
            shape[self.repeat_axis] //= self.repeats
        if self.across == NO_AXIS:
            index = list(scatter_index(tuple(shape), (order, position)))
        else:  # Two threads fill a 32-byte sector of the result, and their neighbours read beside them.
            run = self.width * (1 if shape[order[-1]] % (2 * self.width) else 2)
            shape[order[-1]] //= run
            order = (*[axis for axis in order if axis != self.across], self.across)
            index = list(scatter_index(tuple(shape), (order, position // run)))
            index[order[-2]] = index[order[-2]] * run + position % run
        if (axis := self.repeat_axis) == NO_AXIS:
            return [tuple(index)]
        return [(*index[:axis], index[axis] * self.repeats + turn, *index[axis + 1 :]) for turn in range(self.repeats)]

    def _reduce(self, block: Block, step: Step, index: Shape) -> Scalar:
        reduction = step.nest.reduction
        assert reduction
        length, combiner = product(reduction.shape), reduction.combiner
        neutral = elementwise.identity(combiner, reduction.term.dtype)
        side = self.threads // self.slices

        def trip(counter: Expr, total: Scalar) -> list[Scalar]:
            for turn in range(LOADS_IN_FLIGHT):
                position = (counter * LOADS_IN_FLIGHT + turn) * self.slices + block.id // side
                term = step.at(reduction.term, (*index, *unflatten(block.clamp(position, length), reduction.shape)))
                total = accumulate(combiner, total, scalar.select(inside((position, length)), term, neutral))
            return [total]

        start = block.join([neutral] * self.width)
        (total,) = block.loop(ceil_divide(length, self.slices * LOADS_IN_FLIGHT), trip, [start])
        if self.slices == 1:
            return total
        size = self.width * total.dtype.bytes
        partials = block.allocate(self.threads * size)
        block.write(block.shared(partials + block.id * size), total, self.width)
        block.barrier()
        places = [partials + (number * side + block.id % side) * size for number in range(self.slices)]
        return elementwise.combine(combiner, *[block.read(block.shared(at), total.dtype, self.width) for at in places])


def _unrolled(step: Step, index: Shape) -> Scalar:
    reduction = step.nest.reduction
    assert reduction
    total = elementwise.identity(reduction.combiner, reduction.term.dtype)
    for inner in combinations(*[map(expr, range(int(size))) for size in reduction.shape]):
        total = accumulate(reduction.combiner, total, step.at(reduction.term, (*index, *inner)))
    return total


def is_unrolled(length: Expr) -> bool:
    return length.is_constant and length.constant <= MAX_UNROLLED


def accumulate(combiner: str, total: Scalar, term: Scalar) -> Scalar:
    if combiner == "add" and term.op == "arith.mulf":
        return scalar.fma(term.args[0], term.args[1], total)
    return elementwise.combine(combiner, total, term)


def with_total(body: Scalar, total: Scalar) -> Scalar:
    return scalar.transform(body, lambda node: total if node.op == "total" else None)
