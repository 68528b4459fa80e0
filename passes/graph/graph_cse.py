from collections.abc import Hashable

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import functions, operations
from aicomp.passes.registry import define_pass


@define_pass
def graph_cse(module: ir.Operation) -> None:
    """Compute equal graph ops once."""
    for function in functions(module):
        first: dict[Hashable, ir.Value] = {}
        for op in operations(function.entry_block):
            if graph.is_graph_op(op):
                attributes = op.attributes
                key = (op.name, op.result.type, *op.operands, *[attributes[name] for name in attributes])
                if (original := first.setdefault(key, op.result)) != op.result:
                    op.result.replace_all_uses_with(original)
                    op.erase()
