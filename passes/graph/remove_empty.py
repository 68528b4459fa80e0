from mlir import ir

from aicomp.dialects import elementwise, graph
from aicomp.dialects.graph import Op
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern()
def drop_empty(op: Op) -> ir.Value | None:
    if op.name == "full":
        return None
    if not op.type.size:
        return graph.full(0, op.type.shape, op.type.dtype)
    kept = [operand for operand in op.operands if type_of(operand).size]
    if len(kept) == len(op.operands):
        return None
    if op.name == "concat":
        return op.rebuild(*kept)
    if op.name == "scatter":
        return op.input
    if op.name in ("reduce", "pool"):
        return graph.full(elementwise.identity(op["combiner"], op.type.dtype).data, op.type.shape, op.type.dtype)
    if op.name in ("pad", "matmul", "conv"):
        return graph.full(op["value"] if op.name == "pad" else 0, op.type.shape, op.type.dtype)
    return None


@define_pass
def remove_empty(module: ir.Operation) -> None:
    """Remove the ops that give or take a tensor with no elements."""
    rewrite(module, [drop_empty])
