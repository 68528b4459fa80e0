"""A kernel as the generators see it: steps that read and write numbered tensors, of which some are in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph, scalar
from aicomp.dialects.function import input_ports, operations, output_ports, size_hints
from aicomp.dialects.linalg import Generic
from aicomp.dialects.nest import Nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Buffer, Tensor, get_attribute, loops
from aicomp.passes.lower.kernels import KernelBody
from aicomp.symbolic import ZERO, Expr, Shape, Size, Variable, expr, product, unflatten


@dataclass(frozen=True)
class Step:
    """A nest whose loads name the kernel's tensors."""

    nest: Nest
    result: int

    def at(self, root: Scalar, index: Iterable[Expr]) -> Scalar:
        """A part of the nest at a point of its loops, or of the first ones."""
        return scalar.substitute(root, dict(zip(self.nest.loops, index, strict=False)))


@dataclass(frozen=True)
class Special:
    """A graph op that has a generator of its own."""

    op: graph.Op
    operands: tuple[int, ...]
    result: int


@dataclass
class Kernel:
    hints: Sequence[int]
    buffers: dict[int, Buffer] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    special: Special | None = None
    steady: frozenset[int] = frozenset()  # The buffers that no kernel of the program writes.
    numbers: dict[ir.Value, int] = field(default_factory=dict)

    @property
    def results(self) -> list[int]:
        return [each.result for each in (*self.steps, self.special) if each and each.result in self.buffers]

    def number(self, value: ir.Value) -> int:
        return self.numbers.setdefault(value, len(self.numbers))

    def step(self, generic: Generic) -> Step:
        numbers = [self.number(value) for value in generic.inputs]

        def renumber(node: Scalar) -> Scalar | None:
            if node.op != "load":
                return None
            return scalar.load(numbers[node.data.operand], node.dtype, node.data.index, *node.args)

        nest = generic.nest.transform(renumber)
        if (
            reduction := nest.reduction
        ):  # Arithmetic on integers has no sign, but the total's type tells the combiner's.
            dtype = next((node.dtype for node in scalar.walk(nest.body) if node.op == "total"), reduction.term.dtype)
            nest = replace(nest, reduction=replace(reduction, term=reduction.term.to(dtype)))
        return Step(nest, self.number(generic.result))

    def measure(self, size: Size) -> int:
        """A size, in the call that is being compiled."""
        return int(expr(size).evaluate(self.hints))

    def element(self, number: int, type: Tensor, index: Shape) -> Scalar:
        """An element of a tensor that is in memory, or that a map of this kernel gives."""
        step = next((step for step in self.steps if step.result == number), None)
        return step.at(step.nest.body, index) if step else scalar.load(number, type.dtype, index)

    def offset(self, load: Scalar) -> Expr:
        return self.buffers[load.data.operand].at(load.data.index)

    def pitch(self, offset: Expr, variable: Variable) -> float:
        """How far a step of a loop moves an offset, on average."""
        origin = {other: ZERO for other in offset.variables if other.kind != "s"}
        steps = max(self.measure(variable.extent or 0) - 1, 1)
        return (
            abs(self.measure(offset.substitute({**origin, variable: expr(steps)}) - offset.substitute(origin))) / steps
        )

    def main_load(self, loads: Iterable[Scalar]) -> Scalar | None:
        """The one with most elements to go through, which a loop order should suit."""

        def reach(load: Scalar) -> int:
            return self.measure(product(v.extent for v in load.variables if v.kind == "d" and v.extent))

        return max((load for load in loads if load.data.operand in self.buffers), key=reach, default=None)

    def order(self, offset: Expr, shape: Shape, axes: Iterable[int]) -> tuple[int, ...]:
        """The axes, from the one that moves the offset most to the one that moves it least."""
        return tuple(sorted(axes, key=lambda axis: -self.pitch(offset, loops(shape)[axis])))


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def scatter_index(shape: Shape, *parts: tuple[Sequence[int], Expr]) -> Shape:
    """The index at which each group of axes, taken as one, is at the given position."""
    index = [ZERO] * len(shape)
    for axes, position in parts:
        for axis, digit in zip(axes, unflatten(position, [shape[axis] for axis in axes]), strict=True):
            index[axis] = digit
    return tuple(index)


def whole_function(function: func.FuncOp) -> Kernel:
    """A function whose kernels are not yet formed, as one. Only its inputs and results have buffers so far."""
    kernel = Kernel(size_hints(function.operation.parent))
    kernel.buffers = {
        kernel.number(value): port.buffer for value, port in (*input_ports(function), *output_ports(function))
    }
    return kernel


def read_kernel(function: func.FuncOp) -> Kernel:
    """The tensors in memory are numbered like the function's buffers."""
    kernel, body = Kernel(size_hints(function.operation.parent)), KernelBody(function)
    for tensor in sorted(body.arguments, key=lambda tensor: body.arguments[tensor].arg_number):
        kernel.buffers[kernel.number(tensor)] = body.buffer(tensor)
    kernel.steady = frozenset(get_attribute(function.operation, "steady", ()))
    kernel.steps = [kernel.step(generic) for generic in body.generics]
    for op in map(graph.Op, filter(graph.is_graph_op, operations(function.entry_block))):
        kernel.special = Special(op, tuple(map(kernel.number, op.operands)), kernel.number(op.result))
    return kernel
