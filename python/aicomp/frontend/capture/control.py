"""Records `torch.cond` and `torch.while_loop`.

Either is a call of its function in `host`, with the traced branches among the arguments. If everything in them can be
compiled for the CPU, the node is marked `is_control` in place of `host`, and becomes control flow in the IR.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from aicomp import importer
from aicomp.frontend import host
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.recorder import BOOKKEEPING, Recorder, UntraceableError

OPERATORS = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def record(recorder: Recorder, node: fx.Node, args: Any, example: Any, trace: Callable[[Any, Any], Any]) -> Any:
    """`example` is what the node gives on fake tensors. `trace(branch, operands)` gives a `Traced`."""
    if node.target is torch.ops.higher_order.cond:
        function: Callable[..., Any] = host.cond
        condition, *modules, operands = args
        before, after = [condition], [operands]
    else:
        function, before, modules, after = host.while_loop, [], args[:2], args[2:]
    fresh = fakes.tree_map_only(Tensor, lambda tensor: tensor.new_empty(tensor.shape), fakes.tree_leaves(after))
    branches = [trace(module, fresh) for module in modules]
    if any(branch.written for branch in branches):
        raise UntraceableError(f"a branch of {function.__name__} writes to its operands", node.stack_trace)
    result = fakes.tree_map_only(Tensor, torch.empty_like, example)
    nodes = [inner for branch in branches for inner in branch.graph.nodes]
    marks = {"may_fail": any(inner.meta.get("may_fail") or _is_fallback(inner) for inner in nodes)}
    marks["is_irreversible"] = any(inner.meta.get("is_irreversible") for inner in nodes)
    args = (*before, *branches, *after)
    if not _is_compilable(nodes, fakes.tree_leaves((before, result)), fakes.tree_leaves(after)):
        return recorder.add_host_call(function, args, {}, result, BOOKKEEPING, **marks)
    constants = [
        [recorder.add_constant(inner.meta["constant"], inner.meta.get("is_literal", False)) for inner in _held(branch)]
        for branch in branches
    ]
    recorder.add_call(function, args, {"constants": constants}, result).meta.update(marks, is_control=True)
    return result


def keep_on_host(graph: fx.Graph) -> None:
    """For a back end that has no control flow."""
    for node in graph.nodes:
        if node.target in (host.cond, host.while_loop):
            node.meta["host"] = BOOKKEEPING
            for branch in node.args:
                if hasattr(branch, "inputs"):
                    keep_on_host(branch.graph)  # type: ignore[union-attr]


def _held(branch: Any) -> list[fx.Node]:
    return [node for node in branch.graph.find_nodes(op="placeholder") if "constant" in node.meta]


def _is_fallback(node: fx.Node) -> bool:
    return bool(node.meta.get("host", BOOKKEEPING) != BOOKKEEPING)


def _is_compilable(nodes: Sequence[fx.Node], values: Sequence[Any], operands: Sequence[Any]) -> bool:
    """`values` are the condition and the results. Operands may also be sizes."""
    values = [*values, *[operand for operand in operands if not isinstance(operand, int | torch.SymInt)]]
    return all("host" not in node.meta for node in nodes) and all(map(_can_cross, values))


def _can_cross(value: Any) -> bool:
    """Whether it can go into, or come out of, a region."""
    if not isinstance(value, Tensor) or not value.is_cpu or not importer.has_kernels(value.dtype):
        return False
    return not (value.is_neg() or fakes.same_sizes([value.numel()], [0]))
