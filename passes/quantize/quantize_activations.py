"""
    matmul(x, w)      becomes      matmul(dequantize(quantize(x)), w)

if the module has `aicomp.activations`. The module's `aicomp.ranges` lists a weight's position, and the least and the
greatest input of the layers that read it. Any other layer finds the range at each call: of each row for a matmul, and
of each sample for a convolution, so that no result depends on the rest of its batch.
"""

from collections import defaultdict

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.array import Array
from aicomp.dialects.function import functions
from aicomp.dialects.graph import Op
from aicomp.dialects.types import get_attribute
from aicomp.dtypes import DType
from aicomp.passes.quantize import grids
from aicomp.passes.quantize.grids import Grid
from aicomp.passes.quantize.layers import Layer, float_layers, is_entry
from aicomp.passes.registry import define_pass


def _rounded(values: Array, grid: Grid) -> ir.Value:
    return grid.dequantize(grid.quantize(values, DType.uint8), values.dtype).value


def _at_each_call(layer: Layer) -> None:
    values = Array(layer.input)
    axes = range(1, values.rank) if layer.op.name == "conv" else [layer.input_axis]
    with layer.editing():
        layer.op.operation.operands[1 - layer.side] = _rounded(values, grids.spanning(values, axes, 0, 255))


def _is_residual_sum(operation: ir.Operation) -> bool:
    return bool(operation.name == "graph.binary" and Op(operation)["fn"] == "add")


def _calibrated(layers: list[Layer], bounds: list[float]) -> None:
    """The layers share an input. If only shortcuts around convolutions read it besides, no float copy is kept."""
    value, readers = layers[0].input, [layer.op.operation for layer in layers]
    uses = [(use.owner.operation, use.operand_number) for use in value.uses]
    is_shared = layers[0].op.name == "conv" and all(user in readers or _is_residual_sum(user) for user, _ in uses)
    source = graph.producer(value)
    point = ir.InsertionPoint.after(source.operation) if source else ir.InsertionPoint(layers[0].op.operation)
    with point, layers[0].op.operation.location:
        rounded = _rounded(Array(value), grids.between(min(bounds), max(bounds)))
    for user, number in uses:
        if user in readers or (is_shared and source):
            user.operands[number] = rounded


@define_pass
def quantize_activations(module: ir.Operation) -> None:
    """Round the inputs of matmuls and convolutions on weights to uint8, if the module asks for it."""
    if not get_attribute(module, "activations"):
        return
    ranges = {position: bounds for position, *bounds in get_attribute(module, "ranges", ())}
    for function in functions(module):
        sharing: dict[ir.Value, list[Layer]] = defaultdict(list)
        for layer in float_layers(function):
            if layer.op.name != "gather":
                if layer.origins.isdisjoint(ranges) or not is_entry(function):
                    _at_each_call(layer)
                else:
                    sharing[layer.input].append(layer)
        for layers in sharing.values():
            _calibrated(layers, [bound for layer in layers for n in layer.origins for bound in ranges.get(n, ())])
