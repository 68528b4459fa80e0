"""Finds the matmuls, convolutions and embeddings that read weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph
from aicomp.dialects.array import Array
from aicomp.dialects.function import input_ports, operations, returned
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import get_attribute, symbol_count, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import ELEMENTWISE
from aicomp.passes.graph.views import VIEWS, read

# With fewer input channels, as in a depthwise convolution or one on an image's colours, there is next to nothing to
# save, and no sum for the errors to cancel in.
LEAST_DEPTH = 8
LEAST_TABLE_WIDTH = 32  # Narrower tables hold such things as attention's biases.
# What @prepare can compute. An op that may fail or has a kernel of its own runs at each call.
_PREPARED = {*ELEMENTWISE, *VIEWS, "dequantize", "unpack", "pad", "concat", "reduce", "normalize", "matmul", "full"}

Origins = dict[ir.Value, frozenset[int]]


@dataclass(frozen=True)
class Layer:
    op: Op
    side: int  # Which operand is the weight.
    origins: frozenset[int]  # The inputs of the function that the weight is computed from.

    @property
    def weight(self) -> ir.Value:
        return self.op.operands[self.side]

    @property
    def input(self) -> ir.Value:
        return self.op.operands[1 - self.side]

    @property
    def input_axis(self) -> int:
        """The axis of the input that is summed over."""
        return 1 if self.op.name == "conv" else type_of(self.input).rank - (1 if self.side else 2)

    def matrix(self) -> Array:
        """The weight as [..., outputs, inputs], or a convolution's as it is. Tied weights give one value."""
        if self.op.name != "matmul":
            return Array(self.weight)
        weight = Array(self.weight)
        weight = weight.swap(-1, -2) if self.side else weight
        compact = Array(read(weight.value).compact())
        return compact.fit((*compact.shape[:-2], *weight.shape[-2:]))

    @contextmanager
    def editing(self) -> Iterator[None]:
        with ir.InsertionPoint(self.op.operation), self.op.operation.location:
            yield


def steady_values(function: func.FuncOp) -> Origins:
    """What depends on weights alone, and the positions of those among the function's tensors."""
    results = set(returned(function))  # A result is written at each call.
    found = {value: frozenset([n]) for n, (value, port) in enumerate(input_ports(function)) if port.is_weight}
    for op in map(Op, filter(graph.is_graph_op, operations(function.entry_block))):
        is_known = op.name in _PREPARED or (op.name == "index" and not symbol_count(op["map"].results))
        is_known &= op.result not in results
        if is_known and all(operand in found for operand in op.operands) and not symbol_count(op.type.shape):
            found[op.result] = frozenset().union(*[found[operand] for operand in op.operands])
    return found


def is_entry(function: func.FuncOp) -> bool:
    """Whether the module's attributes number its tensors, as they do not those of a branch or a loop's body."""
    return "sym_visibility" not in function.attributes


def is_deep(op: Op) -> bool:
    """Whether a matmul or a convolution sums over enough channels to gain by narrow operands."""
    depth = type_of(op.operands[1]).shape[1 if op.name == "conv" else -2]
    return depth.is_constant and depth.constant >= LEAST_DEPTH


def _is_embedding(op: Op) -> bool:
    table = type_of(op.input)
    is_rows = table.rank == 2 and op["axis"] == 0 and op.type.shape[1] == table.shape[1]
    return is_rows and int(table.shape[1]) >= LEAST_TABLE_WIDTH and not read(op.operands[1]).varies_along(1)


def float_layers(function: func.FuncOp) -> list[Layer]:
    """The layers that can be quantised, and are not yet. `aicomp.exact` on an op keeps it out."""
    steady, layers = steady_values(function), []

    def origins(value: ir.Value) -> frozenset[int]:
        reading = read(value)
        sizes = [size for axis, size in enumerate(reading.shape) if reading.varies_along(axis)]
        if symbol_count((*sizes, *reading.at, *reading.shape[-2:])) or producer(reading.source, "dequantize"):
            return frozenset()
        return steady.get(reading.source, frozenset())

    for operation in operations(function.entry_block):
        if operation.name in ("graph.matmul", "graph.conv", "graph.gather") and not get_attribute(operation, "exact"):
            op = Op(operation)
            if op.result in steady or type_of(op.input).dtype.widened != DType.float32:
                continue
            for side in {"matmul": (1, 0), "conv": (1,), "gather": (0,)}[op.name]:
                if (found := origins(op.operands[side])) and (_is_embedding if op.name == "gather" else is_deep)(op):
                    layers.append(Layer(op, side, found))
                    break
    return layers
