"""Gives the narrow factors of a contraction the form that the processor multiplies fastest.

    y[m, n] = sum_k(float(x[m, k]) * float(w[n, k]))      becomes      X[m, j] = word(x[m, 2 j], x[m, 2 j + 1])
                                                                       y[m, n] = sum_j(dot(X[m, j], W[n, j]))

Words are int32, so the later passes lay them out, broadcast and transpose them like any other element. Where there is
no dot-product instruction, an activation is widened once instead of in each product.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions, input_ports, is_unused
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.nest import Nest, Reduction, copy_nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import IndexMap, Tensor, loop_index, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.choose_lanes import may_pack
from aicomp.passes.cpu.words import field_count, in_words, port_in_words, replaced
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.fuse_elementwise import only_moves
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.symbolic import ONE, Shape, Variable, ceil_divide, expr, product
from aicomp.target import DotProduct

# The bfloat16 instructions treat subnormal numbers as zero. Eager PyTorch uses them only for more products than this.
FEW_PRODUCTS = 16**3
REUSE = 8  # Products that each element must take part in, for a pass over its tensor to pay.

Change = Callable[[Nest], Nest]


class Factor(NamedTuple):
    """A factor that is an element of a narrow tensor, widened."""

    value: ir.Value
    dtype: DType
    at: Shape
    is_reused: bool
    is_constant: bool


class Words(NamedTuple):
    """Where a factor's words are: the axis that they run along, and the index of one."""

    axis: int
    at: Shape


def _find_words(factor: Factor, nest: Nest, loop: int, extents: Shape, count: int) -> Words | None:
    """None unless each `count` steps of the loop read one whole word."""
    field = Variable("f", 0, expr(count))
    step = {nest.loops[loop]: loop_index(extents)[loop] * count + field.expr}
    index = tuple(position.substitute(step) for position in factor.at)
    axes = [axis for axis, position in enumerate(index) if field in position.variables]
    if len(axes) != 1 or index[axis := axes[0]] % count != field.expr:
        return None
    # Past the end of the loop, the last word must hold zeros.
    is_whole = factor.at[axis] == nest.index[loop] and type_of(factor.value).shape[axis] == nest.extents[loop]
    if nest.extents[loop] % count and not is_whole:
        return None
    return Words(axis, replaced(index, axis, index[axis] // count))


def _converted(nest: Nest, dtype: DType) -> Nest:
    """Unsigned bytes become signed ones by losing 128."""
    body = nest.body.to(nest.type.dtype)
    return Nest(Tensor(nest.type.shape, dtype), nest.operands, (body ^ 128 if dtype == DType.int8 else body).to(dtype))


def _sums_of(nest: Nest, factor: Scalar) -> Nest:
    """The reduction of one factor alone."""
    assert nest.reduction
    shape = tuple(size if axis in nest.axes_of(factor) else ONE for axis, size in enumerate(nest.type.shape))
    reduction = replace(nest.reduction, term=factor)
    return Nest(Tensor(shape, factor.dtype), nest.operands, scalar.total(factor.dtype), reduction)


class Packer:
    def __init__(self, flow: Dataflow, instructions: tuple[DotProduct, ...]) -> None:
        self.flow, self.instructions = flow, instructions
        # The weights that must not be copied.
        self.pinned = {} if may_pack(flow) else {v: port for v, port in input_ports(flow.function) if port.is_weight}
        self.copies: dict[tuple[ir.Value, Nest], ir.Value] = {}

    def run(self) -> None:
        for generic in reversed(self.flow.generics):
            if is_unused(generic.result):
                generic.erase()
            elif generic.nest.factors and generic.result not in self.flow.constants:
                first, second = [self._factor(generic, node) for node in generic.nest.factors]
                if not (first and second and self._use_words(generic, first, second)):
                    self._widen(generic, first, second)

    def _factor(self, generic: Generic, node: Scalar) -> Factor | None:
        nest, load = generic.nest, node.args[0] if node.op.startswith("arith.ext") else node
        if load.op != "load" or load.args or load.dtype.bytes >= 4 or node is load:
            return None
        reuse = product(size for axis, size in enumerate(nest.extents) if axis not in nest.axes_of(load))
        is_reused = not reuse.is_constant or reuse.constant >= REUSE
        value = generic.inputs[load.data.operand]
        return Factor(value, load.dtype, load.data.index, is_reused, value in self.flow.constants)

    def _widen(self, generic: Generic, *factors: Factor | None) -> None:
        inputs, widened = list(generic.inputs), {}
        for node, factor in zip(generic.nest.factors, factors, strict=True):
            if factor and factor.is_reused and not factor.is_constant:
                widened[node] = scalar.load(len(inputs), node.dtype, factor.at)
                inputs.append(self._copy(factor.value, partial(_converted, dtype=node.dtype)))
        if widened:
            nest = replace(generic.nest.transform(widened.get), operands=tuple(map(type_of, inputs)))
            generic.replace(nest, inputs, self.flow.sizes)

    def _instruction(self, first: Factor, second: Factor) -> DotProduct | None:
        dtypes = first.dtype, second.dtype
        options = [instruction for instruction in DotProduct if instruction.value == dtypes]
        if dtypes == DotProduct.MIXED_BYTES.value:
            options.append(DotProduct.SIGNED_BYTES)
        if not first.dtype.is_float and first.is_reused and second.is_reused:  # It doubles the bytes to be read.
            options.append(DotProduct.INT16)
        pays = all(factor.is_constant or factor.is_reused for factor in (first, second))
        return next((option for option in options if option in self.instructions and pays), None)

    def _use_words(self, generic: Generic, *factors: Factor) -> bool:
        nest, inputs, rank = generic.nest, list(generic.inputs), generic.nest.type.rank
        dtype, instruction = nest.factors[0].dtype, self._instruction(*factors)
        work = product(nest.extents)
        if (
            instruction is None
            or dtype.bytes != 4
            or (dtype.is_float and work.is_constant and int(work) <= FEW_PRODUCTS)
        ):
            return False
        count = field_count(instruction.value[0])
        for loop in reversed(range(rank, len(nest.extents))):
            extents = replaced(nest.extents, loop, ceil_divide(nest.extents[loop], count))
            found = [words for factor in factors if (words := _find_words(factor, nest, loop, extents, count))]
            if len(found) == 2:
                break
        else:
            return False
        parts = list(zip(factors, found, instruction.value, strict=True))
        if any(f.value in self.pinned and not port_in_words(self.pinned[f.value], words.axis) for f, words, _ in parts):
            return False

        loads, body = [], nest.body
        for factor, words, field in parts:
            conversion = [partial(_converted, dtype=field)] * (field != factor.dtype)
            loads.append(scalar.load(len(inputs), DType.int32, words.at))
            inputs.append(self._copy(factor.value, *conversion, partial(in_words, axis=words.axis)))
        if (factors[0].dtype, instruction) == (DType.uint8, DotProduct.SIGNED_BYTES):
            with ir.InsertionPoint(generic.parts[0]), generic.operation.location:
                sums = write_nest(_sums_of(nest, nest.factors[1]), generic.inputs, self.flow.sizes)
            total = scalar.total(dtype) + scalar.load(len(inputs), dtype, sums.nest.type.index) * 128
            body = scalar.transform(body, lambda node: total if node.op == "total" else None)
            inputs.append(sums.result)
        reduction = Reduction(extents[rank:], "add", scalar.dot(loads[0], loads[1], instruction.value))
        marks = {} if generic.reach is None else {"reach": IndexMap((generic.reach // count,), rank)}
        generic.replace(Nest(nest.type, tuple(map(type_of, inputs)), body, reduction), inputs, self.flow.sizes, **marks)
        return True

    def _copy(self, value: ir.Value, *changes: Change) -> ir.Value:
        """Changed copies, one of the other. The first takes the place of a producer that only pads."""
        nest, inputs, reader = copy_nest(type_of(value)), [value], self.flow.consumers[value][0]
        producer = self.flow.producers.get(value)
        if producer and len(producer.nest.loads) == 1 and only_moves(producer.nest) and not producer.attributes:
            nest, inputs = producer.nest, producer.inputs
        for change in changes:
            if (key := (value, change(nest))) not in self.copies:
                with ir.InsertionPoint(reader.parts[0]), reader.operation.location:
                    self.copies[key] = write_nest(key[1], inputs, self.flow.sizes).result
            value = self.copies[key]
            nest, inputs = copy_nest(type_of(value)), [value]
        return value


@define_pass
def pack_factors(module: ir.Operation) -> None:
    """Pack narrow factors into words for the processor's dot products, or else widen them once."""
    instructions = cpu_target_of(module).dot_products if is_enabled(module, "dot-products") else ()
    for function in functions(module):
        Packer(Dataflow(function), instructions).run()
