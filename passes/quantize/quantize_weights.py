"""
    matmul(x, w)      becomes      matmul(x, dequantize(quantize(w), scale(w), zero(w)))

as the module's `aicomp.weights` and `aicomp.group_size` ask. The stored integers, scales and zero points depend on
the weights alone, so @prepare computes them. The summed axis is padded with zeros to whole groups and words.
"""

from typing import NamedTuple

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.array import Array, positions, replace
from aicomp.dialects.function import functions
from aicomp.dialects.graph import NIBBLES
from aicomp.dialects.types import get_attribute, type_of
from aicomp.dtypes import DType
from aicomp.errors import CompileError
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.views import read
from aicomp.passes.quantize import grids
from aicomp.passes.quantize.grids import Grid
from aicomp.passes.quantize.layers import Layer, float_layers
from aicomp.passes.registry import define_pass, target_of
from aicomp.symbolic import round_up
from aicomp.target import CpuTarget


class Scheme(NamedTuple):
    bits: int
    group_size: int  # 0 for a whole channel.
    has_zero_points: bool

    def __str__(self) -> str:
        return f"int{self.bits} " + (f"in groups of {self.group_size}" if self.group_size else "per channel")


class Stored(NamedTuple):
    """A quantised weight. Its grid has a value for each group, or for each channel."""

    values: Array
    grid: Grid
    axis: int

    def spread_grid(self, size: int) -> Grid:
        """With a value for each of that many positions along the axis."""

        def spread(values: Array) -> Array:
            count = int(values.shape[self.axis]) if values.rank else 1
            return values if count == 1 else values.along(self.axis, size, lambda i: i // (size // count))

        return self.grid._replace(scale=spread(self.grid.scale), zero=spread(self.grid.zero))

    def dequantize(self, dtype: DType) -> Array:
        steps = self.values
        if steps.dtype == DType.int32:
            steps = Array(graph.unpack(steps.value, self.axis, DType.float32))
        return self.spread_grid(int(steps.shape[self.axis])).dequantize(steps, dtype)


def schemes(module: ir.Operation, layers: list[Layer]) -> list[Scheme]:
    if (kind := get_attribute(module, "weights")) not in ("int8", "int4"):
        raise CompileError(f'aicomp.weights must be "int8" or "int4", not {kind!r}')
    asked = Scheme(int(kind[-1]), get_attribute(module, "group_size", 0), not get_attribute(module, "activations"))
    tables = {read(layer.weight).source for layer in layers if layer.op.name == "gather"}

    def choose(layer: Layer) -> Scheme:
        if read(layer.weight).source in tables and asked.bits == 4:
            # As int4, a table that is tied to the last layer causes a third of a language model's whole error.
            return Scheme(8, 0, True)
        if layer.op.name == "conv" and asked[:2] == (8, 0):
            return Scheme(8, 0, False)  # Zero points would take a sum over each window of the input.
        return asked

    return [choose(layer) for layer in layers]


def _padded(values: Array, axis: int, size: int) -> Array:
    return values.pad([0] * values.rank, replace(values.shape, axis, size))


def _store(weight: Array, axis: int, scheme: Scheme) -> Stored:
    least, greatest, unit = (0, 15, NIBBLES) if scheme.bits == 4 else (-128, 127, 1)
    size = round_up(int(weight.shape[axis]), unit)
    group = min(round_up(scheme.group_size, unit), size)
    is_grouped = group and group != weight.count(range(axis + 1, weight.rank)) * size
    weight = _padded(weight, axis, size := round_up(size, group or 1))
    if is_grouped:
        # In bfloat16, the scales and zero points of groups of 32 cost one bit for each weight.
        groups = weight.reshape(replace(weight.shape, axis, size // group, group))
        grid = grids.spanning(groups, [axis + 1], least, greatest, DType.bfloat16)
        shape = replace(weight.shape, axis, size // group)
        grid = grid._replace(scale=grid.scale.reshape(shape), zero=grid.zero.reshape(shape))
    elif scheme.has_zero_points:
        grid = grids.spanning(weight, range(axis, weight.rank), least, greatest)
    else:
        grid = grids.symmetric(weight, range(axis, weight.rank))
    steps = Stored(weight, grid, axis).spread_grid(size).quantize(weight, DType.int8 if unit == 1 else DType.int32)
    return Stored(steps if unit == 1 else _packed(steps, axis), grid, axis)


def _packed(steps: Array, axis: int) -> Array:
    shape = replace(steps.shape, axis, steps.shape[axis] // NIBBLES)
    nibbles = steps.reshape(replace(steps.shape, axis, shape[axis], NIBBLES))
    shifts = (positions(NIBBLES, axis + 1, nibbles.rank) * 4).to(DType.int32)
    return nibbles.apply("shift_left", shifts).reduce("add", [axis + 1]).reshape(shape)


def _embedding(layer: Layer, scheme: Scheme) -> Array:
    stored, places = _store(layer.matrix(), 1, scheme), Array(layer.input)

    def rows(table: Array) -> Array:
        if not table.rank:
            return table
        return table.gather(0, places.along(1, table.shape[1], lambda _: 0))

    grid = stored.grid._replace(scale=rows(stored.grid.scale), zero=rows(stored.grid.zero))
    return Stored(rows(stored.values), grid, 1).dequantize(layer.op.type.dtype).slice(1, 0, places.shape[1])


def _product(layer: Layer, scheme: Scheme, is_cpu: bool) -> Array:
    """A CPU multiplies in float32, so it widens 16-bit inputs once, and never narrows a weight."""
    op, axis = layer.op, layer.input_axis
    input, matrix = Array(layer.input).wide if is_cpu else Array(layer.input), layer.matrix()
    weight = _store(matrix, 1 if op.name == "conv" else matrix.rank - 1, scheme).dequantize(input.dtype)
    if op.name == "conv":
        groups, depth = input.shape[1] // matrix.shape[1], int(weight.shape[1])
        if depth != matrix.shape[1]:
            grouped = input.reshape(replace(input.shape, 1, groups, matrix.shape[1]))
            input = _padded(grouped, 2, depth).reshape(replace(input.shape, 1, groups * depth))
        return Array(op.rebuild(input.value, weight.value))
    input = _padded(input, axis, int(weight.shape[-1]))
    operands = (input, weight.swap(-1, -2)) if layer.side else (weight, input)
    return Array(graph.matmul(*[operand.value for operand in operands])).fit(op.type.shape)


@define_pass
def quantize_weights(module: ir.Operation) -> None:
    """Store the weights of matmuls, convolutions and embeddings as int8 or int4, if the module asks for it."""
    if not get_attribute(module, "weights"):
        return
    is_cpu = isinstance(target_of(module), CpuTarget)
    for function in functions(module):
        layers = float_layers(function)
        # From the last to the first, so that no layer has an input that has been replaced.
        for layer, scheme in reversed(list(zip(layers, schemes(module, layers), strict=True))):
            with layer.editing():
                result = _embedding(layer, scheme) if layer.op.name == "gather" else _product(layer, scheme, is_cpu)
            assert type_of(result.value) == layer.op.type
            layer.op.result.replace_all_uses_with(result.value)
    graph_dce(module)
    graph_cse(module)
