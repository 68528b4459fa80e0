"""Cuts a graph with several results into branches, each of which is one step to autograd.

As one step, a graph would send zeros back from the results that the loss does not use, which a `sqrt` turns into NaN
and an optimiser into weight decay; and a result that feeds another would not get that one's gradient. A branch is a
run of operators that all lead to the same results, so autograd visits it just when it would visit them.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch.fx.passes.split_module import split_module

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.lineage import results_reached
from aicomp.frontend.capture.retrace import fake_value
from aicomp.frontend.plan import Runner

# These draw no random numbers and update no statistics.
_PURE = {
    *("linear", "addmm", "matmul", "add", "sub", "mul", "truediv", "neg", "pow", "mean", "rsqrt", "cat", "stack", "to"),
    *("view", "reshape", "transpose", "permute", "unsqueeze", "expand", "flatten", "contiguous", "getitem", "chunk"),
}
Results = frozenset[int]


def in_branches(
    module: fx.GraphModule, examples: Sequence[Any], compile_branch: Callable[[fx.GraphModule, list[Any]], Runner]
) -> Runner | None:
    """None if the graph is one branch."""
    reached = results_reached(module)
    numbers, branches = _assign(reached)
    if len(branches) < 2:
        return None
    _pass_on_only_what_is_needed(module.graph, numbers, reached, branches)
    body = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    for node in sorted(body, key=numbers.__getitem__):
        module.graph.output_node().prepend(node)
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    _Compiling(whole, compile_branch).run(*examples)
    runner: Runner = whole.forward
    return runner


def _assign(reached: dict[fx.Node, Results]) -> tuple[dict[fx.Node, int], list[Results]]:
    """The number of each node's branch, and the results that each branch leads to.

    From the end backwards, a node joins the first branch so far or starts one before it. To keep them few, a node that
    may run later joins the last like branch that comes before its users.
    """
    branches: list[Results] = []
    depths: dict[fx.Node, int] = {}  # From the end.
    least = 0
    for node in reversed([node for node in reached if not _unpacks(node)]):
        results, depth = reached[node] if node.op != "placeholder" else None, max(len(branches) - 1, 0)
        if results:
            users = [depths[user] for user in _users(node)]
            start = max([least, *users]) if _may_wait(node) else depth
            if results not in branches[start:]:
                branches.append(results)
            depth = branches.index(results, start)
        depths[node] = depth
        if (fake_value(node) is None and node.op != "get_attr") or fakes.is_written(fake_value(node)):
            least = depth  # Nothing waits until after a write, or a change of mode.
    numbers: dict[fx.Node, int] = {}
    for node in reached:
        numbers[node] = numbers[node.all_input_nodes[0]] if _unpacks(node) else len(branches) - 1 - depths[node]
    return numbers, branches[::-1]


def _users(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _users(user) if _unpacks(user) else [user] * (user.op != "output")


def _may_wait(node: fx.Node) -> bool:
    values = fakes.tree_leaves([*map(fake_value, (node, *node.all_input_nodes))])
    return getattr(node.target, "__name__", node.target) in _PURE and not any(map(fakes.is_written, values))


def _unpacks(node: fx.Node) -> bool:
    """Only tensors and integers can pass between branches, so the items of a tuple are taken out where it is made."""
    return node.target is operator.getitem and isinstance(fake_value(node.all_input_nodes[0]), tuple | list)


def _pass_on_only_what_is_needed(
    graph: fx.Graph, numbers: dict[fx.Node, int], reached: dict[fx.Node, Results], branches: list[Results]
) -> None:
    """A later branch gets a tensor detached unless it gives that a gradient, and works out other values for itself."""

    def for_branch(node: fx.Node, user: fx.Node) -> fx.Node:
        value, number = fake_value(node), numbers[user]
        if node.op in ("placeholder", "get_attr") or numbers[node] == number or value is None:
            return node
        if isinstance(value, torch.Size | torch.SymFloat | torch.SymBool):
            with graph.inserting_before(user):
                numbers[copy := graph.node_copy(node)] = number
            for operand in copy.all_input_nodes:
                copy.replace_input_with(operand, for_branch(operand, copy))
            return copy
        if (
            isinstance(value, Tensor)
            and value.requires_grad
            and not fakes.is_written(value)
            and not branches[number] <= reached[node]
        ):
            with graph.inserting_after(node):
                numbers[copy := graph.call_method("detach", (node,))] = numbers[node]
            copy.meta = {**node.meta, "example_value": value.detach()}
            return copy
        return node

    for user in list(numbers):
        for operand in user.all_input_nodes:
            user.replace_input_with(operand, for_branch(operand, user))


class _Compiling(fx.Interpreter):
    """Replaces each branch by compiled code. It runs them on fake tensors, to have examples for the later ones."""

    def __init__(self, whole: fx.GraphModule, compile_branch: Callable[[fx.GraphModule, list[Any]], Runner]) -> None:
        super().__init__(whole)
        self.extra_traceback = False
        self._compile_branch = compile_branch
        self._mode: Any = TracingContext.get().fake_mode

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        branch: Any = self.fetch_attr(target)
        output = branch.graph.output_node()
        is_single = isinstance(output.args[0], fx.Node)
        output.args = ((output.args[0],) if is_single else tuple(output.args[0] or ()),)
        branch.recompile()
        run = self._compile_branch(branch, list(args))
        vars(self.module)[target] = (lambda *inputs: run(*inputs)[0]) if is_single else run
        operands = [self._fake(example) for example in args]
        with fakes.running_in(self._mode):
            results = branch.forward(*operands)
        return results[0] if is_single else results

    def _fake(self, example: Any) -> Any:
        is_real = isinstance(example, Tensor) and not isinstance(example, fakes.FakeTensor)
        return torch._dynamo.utils.to_fake_tensor(example, self._mode) if is_real else example
