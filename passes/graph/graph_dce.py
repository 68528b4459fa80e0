from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import functions, is_unused, operations
from aicomp.passes.registry import define_pass


@define_pass
def graph_dce(module: ir.Operation) -> None:
    """Remove the graph ops whose results nothing needs."""
    for function in functions(module):
        for op in reversed(operations(function.entry_block)):
            if graph.is_graph_op(op) and is_unused(op.result):
                op.erase()
