"""A kernel function once it is outlined, and before a target has lowered it."""

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.function import operations
from aicomp.dialects.linalg import Generic, read_nests
from aicomp.dialects.types import Buffer, buffer_of, type_of


class KernelBody:
    def __init__(self, function: func.FuncOp) -> None:
        self.generics = read_nests(function.entry_block)
        self.arguments: dict[ir.Value, ir.Value] = {}  # The memref of each tensor that it reads or writes.
        self.results: list[ir.Value] = []
        for op in operations(function.entry_block):
            if op.name == "bufferization.to_tensor":
                self.arguments[op.result] = op.operands[0]
            elif op.name == "bufferization.materialize_in_destination":
                self.arguments[op.operands[0]] = op.operands[1]
                self.results.append(op.operands[0])

    def buffer(self, tensor: ir.Value) -> Buffer:
        return buffer_of(self.arguments[tensor], type_of(tensor).shape)

    def stages(self, result: ir.Value) -> list[Generic]:
        """The nests that one result needs, its own last; none if it comes from a graph op."""
        needed, stages = {result}, []
        for generic in reversed(self.generics):
            if generic.result in needed:
                needed.update(generic.inputs)
                stages.append(generic)
        return stages[::-1]
