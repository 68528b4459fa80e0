"""Writes into a module what the options ask of its weights and activations."""

from collections.abc import Mapping
from typing import Any

from mlir import ir
from torch import Tensor, fx

from aicomp.dialects.types import set_attributes
from aicomp.frontend.capture.partition import Part
from aicomp.frontend.options import Options


def _place(tensor: Tensor) -> tuple[int, Any]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset()


def annotate(module: ir.Module, options: Options, part: Part, values: Mapping[fx.Node, Any]) -> None:
    """`values` has the real tensor of each weight."""
    if not (asked := options.quantisation):
        return
    weights = [values.get(node) for node in part.inputs if isinstance(node.meta["val"], Tensor)]
    known = dict(zip(map(_place, asked.calibrated), asked.ranges, strict=True))
    places = {number: _place(weight) for number, weight in enumerate(weights) if known and isinstance(weight, Tensor)}
    ranges = [(number, *known[place]) for number, place in places.items() if place in known]
    settings = {
        "weights": asked.weights,
        "group_size": asked.group_size,
        "activations": asked.activations,
        "ranges": ranges,
    }
    with module.context, ir.Location.unknown():
        set_attributes(module.operation, **{name: value for name, value in settings.items() if value})
