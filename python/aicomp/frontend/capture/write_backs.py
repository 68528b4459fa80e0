"""Finds the copies to a graph's inputs that a part could spare, by writing its results there itself."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx

from aicomp.dialects.types import set_attributes
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.partition import Part, owner
from aicomp.frontend.capture.stacks import is_piece
from aicomp.frontend.capture.views import is_view


def write_backs(part: Part, following: Sequence[Part | fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each such result, the step that copies it. Their destinations join the part's inputs."""
    if any(node.meta.get("is_control") for node in part.nodes):
        return {}  # The passes that order updates see one function and one block.
    copies: Any = [*takewhile(lambda step: getattr(step, "target", None) is torch.ops.aten.copy_.default, following)]
    seen_otherwise = {_memory(node) for node in part.inputs if _memory(node) is not node}
    seen_otherwise |= {_memory(node) for copy in copies for node in copy.all_input_nodes[1:]}
    destinations = Counter(_memory(copy.args[0]) for copy in copies)
    found = {
        value: copy
        for copy, (input, value, *_) in ((copy, copy.args) for copy in copies)
        if owner(input).op == "placeholder" and input not in seen_otherwise and destinations[input] == 1
        if value in part.outputs and _stays_inside(value, part, copy) and _fits(value.meta["val"], input.meta["val"])
    }
    part.inputs |= dict.fromkeys(copy.args[0] for copy in found.values())
    return found


def _memory(node: fx.Node) -> fx.Node:
    """Like `owner`, but each piece of a stack counts apart."""
    while is_view(node.target) and not is_piece(node):
        node = node.all_input_nodes[0]
    return node


def _stays_inside(node: fx.Node, part: Part, copy: fx.Node) -> bool:
    return all(
        user is copy or (_stays_inside(user, part, copy) if is_view(user.target) else user in part.nodes)
        for user in node.users
    )


def _fits(value: Tensor, input: Tensor) -> bool:
    is_alike = (
        value.dtype == input.dtype and value.device == input.device and fakes.same_sizes(value.shape, input.shape)
    )
    is_expanded = any(type(stride) is int and stride == 0 for stride in input.stride())
    return is_alike and fakes.same_sizes(value.stride(), input.stride()) and not is_expanded


def mark_updates(module: Any, part: Part, copies: Mapping[fx.Node, fx.Node]) -> None:
    """Tells the passes which input each of those results replaces."""
    inputs = {node: number for number, node in enumerate(part.inputs)}
    pairs = [(n, inputs[copies[node].all_input_nodes[0]]) for n, node in enumerate(part.outputs) if node in copies]
    with module.context:
        set_attributes(module.operation, updates=pairs)


def span_of(tensor: Tensor) -> Any:
    """The bytes from a fake tensor's first element to the end of its last."""
    if any(type(size) is int and size == 0 for size in tensor.shape):
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
