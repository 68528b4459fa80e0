"""Lays out the tensors that go from one of our graphs to another. Nobody else sees them, so their strides are free."""

from collections.abc import Collection, Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx

from aicomp.frontend.capture import fakes

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_CHANNELS = 8  # With fewer, vectors run along the rows of an image.


class Layouts:
    """Convolutions run their vectors along channels, and so does all that lies between them."""

    def __init__(self, graph: fx.Graph) -> None:
        convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
        images: Iterable[Any] = (image for node in convolutions for image in (node, node.args[0]))
        self._kinds = {_kind(image.meta["val"]) for image in images}
        self._stored: dict[Any, Tensor] = {}  # By name.

    def write(self, module: fx.GraphModule, names: Collection[str]) -> None:
        """Has the module give the results with those names in the layouts that the kernels like."""
        output = module.graph.output_node()

        def arranged(node: fx.Node) -> fx.Node:
            value = node.meta.get("val")
            if node.name not in names or node.op != "call_function" or not self._is_image(value):
                return node
            with module.graph.inserting_before(output):
                copy = _copy(node, _CHANNELS_LAST[value.dim()])
            self._stored[node.name] = copy.meta["val"]
            return copy

        output.args = fx.map_arg(output.args, arranged)
        module.recompile()

    def read(self, module: fx.GraphModule) -> None:
        """Has the module take its inputs as they were written. Its operators still see the strides that they did."""
        inputs = module.graph.find_nodes(op="placeholder")
        for node in [node for node in inputs if node.target in self._stored]:
            node.meta["val"], users = self._stored[node.target], list(node.users)
            with module.graph.inserting_after(inputs[-1]):
                copy = _copy(node, torch.contiguous_format)
            for user in users:
                user.replace_input_with(node, copy)
        module.recompile()

    def _is_image(self, value: Any) -> TypeGuard[Tensor]:
        if not isinstance(value, Tensor) or value.dim() not in _CHANNELS_LAST or _kind(value) not in self._kinds:
            return False
        return fakes.example_number(value.shape[1]) >= _LEAST_CHANNELS and value.is_contiguous()


def _copy(node: fx.Node, order: torch.memory_format) -> fx.Node:
    """It costs nothing, since only the tensors that enter or leave a program have strides."""
    copy, value = node.graph.call_function(aten.clone.default, (node,), {"memory_format": order}), node.meta["val"]
    with fakes.running_in(value.fake_mode):
        copy.meta = {**node.meta, "val": value.clone(memory_format=order)}
    return copy


def _kind(image: Tensor) -> tuple[int, ...]:
    return image.dim(), *map(fakes.example_number, image.shape[:2])
