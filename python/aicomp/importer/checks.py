"""Operators that fail on some values: a bad index, or an integer divisor of zero.

A kernel tests such an operand as it goes, but only for the elements that something needs, and eager PyTorch tests them
all. So unless the whole result is sure to be computed, a check of the operand becomes a result that is discarded.
"""

from collections.abc import Sequence

import torch
from mlir import ir
from torch import Tensor, fx

from aicomp.dialects import graph
from aicomp.dialects.array import Array
from aicomp.dialects.function import operations
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType

_INDEXING = {
    *("embedding", "index", "index_select", "gather", "take", "put", "masked_scatter"),
    *("index_put", "index_add", "index_copy", "index_fill", "index_reduce", "scatter", "scatter_add", "scatter_reduce"),
    *("_grouped_mm", "grouped_mm_fallback"),
}
_DIVIDING = {"div", "floor_divide", "remainder", "fmod"}
_DIVISIONS = ("trunc_divide", "floor_divide", "remainder", "fmod")
# To give all of their results, these read all of their operands.
_THOROUGH = {
    *("unary", "binary", "cast", "reshape", "transpose", "concat", "reduce", "scan", "sort", "scatter"),
    *("matmul", "grouped_matmul", "recurrence", "normalize", "softmax"),
}


def may_fail(node: fx.Node) -> bool:
    """Whether the operator raises an error for some values of its arguments."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    name, result = node.target.overloadpacket.__name__, node.meta["val"]
    if name in _DIVIDING and isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex()):
        return not (isinstance(node.args[1], int) and node.args[1])
    return name in _INDEXING or (name == "searchsorted" and node.kwargs.get("sorter") is not None)


def add_checks(block: ir.Block, results: Sequence[ir.Value], suspects: Sequence[ir.Location]) -> list[ir.Value]:
    """Gives the values that must be computed besides the results. `suspects` locate the operators that may fail."""
    ops = [graph.Op(op) for op in operations(block) if graph.is_graph_op(op)] if suspects else []
    whole = set(results)
    for op in reversed(ops):
        if op.result in whole and op.type.size:
            whole.update(_read_in_full(op))
    checks = []
    for op in ops:
        if op.result not in whole and op.type.size and _can_fail(op) and op.operation.location in suspects:
            with ir.InsertionPoint(op.operation), op.operation.location:
                checks.append(_check(op).value)
    return checks


def _read_in_full(op: graph.Op) -> Sequence[ir.Value]:
    if op.name == "view":
        source = type_of(op.input)
        fits = source.rank <= op.type.rank and all(
            size in (1, other) for size, other in zip(source.shape[::-1], op.type.shape[::-1], strict=False)
        )
        is_broadcast = fits and op["map"].over(op.type.shape) == graph.broadcast_index(source.shape, op.type.index)
        return op.operands if is_broadcast else ()
    return op.operands if op.name in _THOROUGH else op.operands[1:] if op.name == "gather" else ()


def _can_fail(op: graph.Op) -> bool:
    if op.name == "binary":
        return op["fn"] in _DIVISIONS and not op.type.dtype.is_float
    return op.name in ("gather", "scatter")


def _check(op: graph.Op) -> Array:
    """One element, which fails as the op would."""
    operand = Array(op.operands[1])
    if op.name == "binary":
        is_zero = _anywhere(operand.equals(0))
        return is_zero.apply("trunc_divide", 1 - is_zero)
    is_outside = _anywhere((operand < 0) | (operand >= type_of(op.input).shape[op["axis"]]))
    return is_outside.gather(0, is_outside)


def _anywhere(condition: Array) -> Array:
    return condition.to(DType.int32).reduce("max", range(condition.rank)).reshape([1])
