"""Writes into a module what the options ask of its weights and activations."""

from collections.abc import Sequence
from typing import Any

from mlir import ir
from torch import Tensor

from aicomp.dialects.types import set_attributes
from aicomp.frontend.options import Options


def _place(tensor: Tensor) -> tuple[int, Any]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset()


def annotate(module: ir.Module, options: Options, weights: Sequence[Any]) -> None:
    """`weights` has the value of each of the module's tensors, or None if it is no weight."""
    if not (asked := options.quantisation):
        return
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
