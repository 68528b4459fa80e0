"""Writes into a module what the options allow its arithmetic, and which weights are pruned."""

from collections.abc import Mapping
from typing import Any

from mlir import ir
from torch import Tensor, fx

from aicomp.dialects.function import functions, input_ports
from aicomp.dialects.types import set_attributes
from aicomp.frontend import private, pruning
from aicomp.frontend.capture.partition import Part
from aicomp.frontend.options import Options
from aicomp.frontend.quantisation import Quantisation, place_of
from aicomp.passes.quantize.layers import is_entry


def _quantising(asked: Quantisation, weights: dict[int, Tensor]) -> dict[str, Any]:
    known = dict(zip(map(place_of, asked.calibrated), asked.ranges, strict=True))
    ranges = [(number, *found) for number, weight in weights.items() if (found := known.get(place_of(weight)))]
    return {
        "weights": asked.weights,
        "group_size": asked.group_size,
        "activations": asked.activations,
        "ranges": ranges,
    }


def _pruning(weights: dict[int, Tensor]) -> dict[str, Any]:
    return {
        "densities": [(number, found) for number, weight in weights.items() if (found := pruning.densities(weight))]
    }


def annotate(module: ir.Module, options: Options, part: Part, values: Mapping[fx.Node, Any]) -> None:
    """`values` has the real tensor of each weight."""
    with module.context, ir.Location.unknown():
        tensors = [values.get(node) for node in part.inputs if isinstance(node.meta["val"], Tensor)]
        main = next(filter(is_entry, functions(module.operation)))
        weights = {
            number: tensor
            for number, (tensor, (_, port)) in enumerate(zip(tensors, input_ports(main), strict=True))
            if port.is_weight and isinstance(tensor, Tensor) and private.is_plain(tensor)
        }
        settings = _quantising(options.quantisation, weights) if options.quantisation else _pruning(weights)
        settings["winograd"] = options.winograd
        set_attributes(module.operation, **{name: value for name, value in settings.items() if value})
