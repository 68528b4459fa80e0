"""
    matmul(x, w)      becomes      sparse_matmul(x, values(w), columns(w), starts(w))

where the module's `aicomp.densities` says that enough of a weight's blocks are zero. That is only a hint: the lists
come from the weights, in @prepare, and have room for every block. A pointwise convolution counts as a matmul.
"""

from collections.abc import Mapping

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.array import Array, full, indices, positions, where
from aicomp.dialects.function import functions, input_ports, size_hints
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.costs.sparse_tiles import Product, Tile, ranked_tiles
from aicomp.passes.decisions import Decisions
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.passes.graph.views import read
from aicomp.passes.quantize.layers import Layer, float_layers, is_entry
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.symbolic import Expr, ceil_divide, round_up

GAIN = 1.3  # What the estimate must promise, since a sparse product fuses with nothing.
MOST_WEIGHTS = 1 << 28  # Making the lists can take 24 bytes for each for a moment, and their places are int32s.
RIVALS = 6  # The tiles that tuning may try.

Densities = Mapping[tuple[int, int], float]


def _matrix(layer: Layer) -> Array | None:
    """The weight as [outputs, inputs], if the layer is such a product."""
    op, weight = layer.op, layer.matrix()
    if op.name == "conv":
        shape = type_of(layer.input).shape
        is_pointwise = weight.size == weight.shape[0] * shape[1] == weight.count([0, 1]) and not any(op["low"])
        if not is_pointwise or set(op["strides"]) != {1} or op.type.shape[2:] != shape[2:]:
            return None
    elif weight.rank != 2 or type_of(layer.input).shape[:-2] != op.type.shape[:-2]:
        return None
    return weight.reshape(weight.shape[:2]) if int(weight.size) <= MOST_WEIGHTS else None


def _densities(matrix: Array, hints: Mapping[ir.Value, Densities]) -> Densities:
    """Those of the weight or of its mask, by the outputs and the inputs in a block."""
    reading = read(matrix.value)
    while source := producer(reading.source, "cast", "binary"):
        if source.name == "binary" and source["fn"] != "mul":
            break
        factors = [reading.of(operand) for operand in source.operands]
        reading = min(factors, key=lambda factor: hints.get(factor.source, {}).get((1, 1), 2))
    found = hints.get(reading.source, {})
    is_transposed = found and not reading._replace(at=reading.at[:1]).varies_along(0)
    return {block[::-1]: density for block, density in found.items()} if is_transposed else found


def _running_sum(values: Array, axis: int) -> Array:
    return Array(graph.scan(values.value, "add", axis))


def _lists(matrix: Array, tile: Tile) -> tuple[Array, Array, Array]:
    """The blocks that are kept come first, list by list, and then the others. Zeros fill each list's last step."""
    count = round_up(matrix.shape[0], tile.band) // tile.outputs
    length = round_up(ceil_divide(matrix.shape[1], tile.inputs), tile.blocks)
    blocks = matrix.wide.pad((0, 0), (count * tile.outputs, length * tile.inputs))
    blocks = blocks.reshape((count, tile.outputs, length, tile.inputs))
    blocks = blocks.permute((0, 2, 1, 3) if tile.along == "inputs" else (0, 2, 3, 1))
    is_zero = blocks.equals(0).to(DType.int32).reduce("min", [2, 3]).reshape((count, length))
    zeros = _running_sum(is_zero, 1)
    filling = zeros.slice(1, length - 1, 1) & tile.blocks - 1
    skipped = (zeros - filling).maximum(0)  # In the list, up to and with each block.
    ends = _running_sum(int(length) - skipped.slice(1, length - 1, 1), 0)
    starts = ends.pad((1, 0), (count + 1, 1))
    start, kept = starts.slice(0, 0, count), starts.slice(0, count, 1)
    column = positions(length).to(DType.int32)
    later = kept + (positions(count, 0, 2) * length).to(DType.int32) - start + skipped - 1
    places = where(is_zero.equals(1) & (skipped > 0), later, start + column - skipped).to(DType.int64)

    def placed(items: Array) -> Array:
        flat = items.reshape((count * length, items.size // (count * length)))
        operands = full(0, [1, 1], flat.dtype), places.reshape((places.size, 1)), flat
        result = graph.scatter(*[operand.value for operand in operands], "replace", 0, flat.shape)
        set_attributes(result.owner.operation, in_range=True)
        return Array(result)

    columns = indices((count, length), lambda _, i: i).to(DType.int16 if int(length) < 2**15 else DType.int32)
    return placed(blocks), placed(columns).reshape([count * length]), starts.reshape([count + 1])


def _with_bias(layer: Layer, outputs: Expr) -> tuple[ir.Value, Array]:
    """The value to replace, and what it adds to each row of the product."""
    op = layer.op
    if op.name == "matmul" and layer.side and has_one_use(op.result):
        user = next(iter(op.result.uses)).owner.operation
        if user.name == "graph.binary" and Op(user)["fn"] == "add" and type_of(user.result) == op.type:
            bias = user.operands[1]
            if type_of(bias).shape == (outputs,) and isinstance(bias, ir.BlockArgument):
                return user.result, Array(bias)
    return op.result, full(0, [outputs], DType.float32)


def _rewrite(layer: Layer, matrix: Array, tile: Tile) -> None:
    input, axis = Array(layer.input).wide, layer.input_axis
    order = [*range(axis), *range(axis + 1, input.rank), axis]
    input = input.permute(order)
    rows = input.reshape((input.count(range(input.rank - 1)), input.shape[-1]))
    replaced, bias = _with_bias(layer, matrix.shape[0])
    operands = [operand.value for operand in (rows, *_lists(matrix, tile), bias)]
    result = Array(graph.sparse_matmul(*operands, tile._asdict())).reshape((*input.shape[:-1], matrix.shape[0]))
    replaced.replace_all_uses_with(result.permute([*map(order.index, range(input.rank))]).value)


def _choose(layer: Layer, matrix: Array, densities: Densities, decisions: Decisions) -> Tile | None:
    target, (outputs, inputs) = cpu_target_of(decisions.module), map(int, matrix.shape)
    product = Product(layer.op.type.size.evaluate(size_hints(decisions.module)) // outputs, outputs, inputs)
    tiles = {
        "x".join(map(str, tile)): (cycles, tile) for cycles, tile in ranked_tiles(product, densities, target)[:RIVALS]
    }
    options = {"dense": (product.dense_cycles(target, matrix.dtype.bytes) / GAIN, None), **tiles}
    names = sorted(options, key=lambda name: options[name][0])
    return options[decisions.choose(lambda: f"algorithm {type_of(layer.input)} to {layer.op.type}, pruned", names)][1]


@define_pass
def skip_zeros(module: ir.Operation) -> None:
    """Multiply by just the blocks of a pruned weight that are not zero, where that is estimated to be faster."""
    if not (listed := get_attribute(module, "densities")) or not is_enabled(module, "split-prepare"):
        return
    decisions = Decisions(module)
    for function in filter(is_entry, functions(module)):
        arguments = [value for value, _ in input_ports(function)]
        hints = {
            arguments[position]: {(down, across): percent / 100 for down, across, percent in blocks}
            for position, blocks in listed
        }
        for layer in reversed([layer for layer in float_layers(function) if layer.op.name != "gather"]):
            with layer.editing():
                densities = {} if (matrix := _matrix(layer)) is None else _densities(matrix, hints)
                if matrix is not None and densities and (tile := _choose(layer, matrix, densities, decisions)):
                    _rewrite(layer, matrix, tile)
    decisions.save()
    graph_dce(module)
    graph_cse(module)
