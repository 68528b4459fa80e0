"""
    matmul -> reshape -> add(bias)      becomes      matmul -> add(bias) -> reshape

Only an op with the shape of a reduction's result can be its epilogue. The view sinks until it meets a
consumer whose indexing absorbs it. Row-wise ops follow too, so that a model that keeps folding and
unfolding its batch and token axes works on one shape throughout.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import type_of
from aicomp.passes.graph.rewrite import ELEMENTWISE, has_one_use, pattern, rewrite
from aicomp.passes.registry import define_pass
from aicomp.symbolic import ONE

SEARCH_DEPTH = 12  # How many ops back a reduction is looked for: longer than any activation function.


def _follows_reduction(value: ir.Value, depth: int = SEARCH_DEPTH) -> bool:
    if not depth or not has_one_use(value) or not (op := producer(value)):
        return False
    if op.name in (*ELEMENTWISE, "reshape", "transpose"):
        inputs = [operand for operand in op.operands if type_of(operand).size == op.type.size]
        return any(_follows_reduction(operand, depth - 1) for operand in inputs)
    return op.name in ("matmul", "conv", "pool", "reduce")


def _kept_axes(view: Op) -> int:
    """How many of the last axes a reshape leaves alone."""
    pairs = list(zip(reversed(view.type.shape), reversed(type_of(view.input).shape), strict=False))
    return next((count for count, (after, before) in enumerate(pairs) if after != before), len(pairs))


def _unfolds_rows(view: Op) -> bool:
    source = producer(view.input, *ELEMENTWISE, "matmul", "reduce")
    return (
        view.name == "reshape" and source is not None and 1 < source.type.rank < view.type.rank and _kept_axes(view) > 0
    )


def _undo(view: Op, operand: ir.Value) -> ir.Value:
    """The operand as it lines up with the view's input."""
    shape, source = type_of(operand).shape, type_of(view.input).shape
    shape = (ONE,) * (view.type.rank - len(shape)) + shape
    if operand == view.result:
        return view.input
    if all(size == 1 for size in shape):
        return graph.reshape(operand, ())
    if view.name == "transpose":
        order = view["permutation"]
        return graph.transpose(graph.reshape(operand, shape), [order.index(axis) for axis in range(len(order))])
    kept = _kept_axes(view)
    split = len(shape) - kept
    if all(size == 1 for size in shape[:split]):
        return graph.reshape(operand, shape[split:])
    if shape[:split] == view.type.shape[:split]:
        return graph.reshape(operand, source[: len(source) - kept] + shape[split:])
    return graph.reshape(graph.broadcast(operand, view.type.shape), source)


def _views_to_pass(value: ir.Value) -> list[Op]:
    views = []
    while (view := producer(value, "reshape", "transpose")) and (_unfolds_rows(view) or _follows_reduction(value)):
        views.append(view)
        value = view.input
    return views


@pattern(*ELEMENTWISE)
def hoist_map(op: Op) -> ir.Value | None:
    for operand in op.operands:
        if type_of(operand).shape == op.type.shape and (views := _views_to_pass(operand)):
            operands = op.operands
            for view in views:
                operands = [_undo(view, other) for other in operands]
            result = op.rebuild(*operands)
            for view in reversed(views):
                result = view.rebuild(result)
            return result
    return None


@pattern("reduce")
def hoist_row_reduction(op: Op) -> ir.Value | None:
    view = producer(op.input, "reshape")
    if view and _unfolds_rows(view) and min(op["axes"], default=-1) >= op.type.rank - _kept_axes(view):
        lost = op.type.rank - type_of(view.input).rank
        return graph.reshape(op.rebuild(view.input, axes=[axis - lost for axis in op["axes"]]), op.type.shape)
    return None


@define_pass
def hoist_elementwise(module: ir.Operation) -> None:
    """Move elementwise ops above reshapes and transposes, where they can be epilogues."""
    # An op is moved once: between two operands with different views, it would go back and forth for ever.
    rewrite(module, [hoist_map, hoist_row_reduction], revisit=False)
