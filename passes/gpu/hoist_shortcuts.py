"""
    a = conv(x); b = conv(a); s = conv(x); y = b + s      becomes      a = conv(x); s = conv(x); b = conv(a); y = b + s

The last product before a sum takes it as its epilogue. So in the second order the shortcut is off the critical path,
and runs beside the first product.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import functions, operations
from aicomp.passes.registry import define_pass


@define_pass
def hoist_shortcuts(module: ir.Operation) -> None:
    """Move each convolution up to the one before it that reads the same image."""
    for function in functions(module):
        readers: dict[ir.Value, ir.Operation] = {}
        for op in operations(function.entry_block):
            if op.name == "graph.conv":
                image, weight = op.operands
                if image in readers and graph.producer(weight) is None:
                    op.move_after(readers[image])
                readers[image] = op
