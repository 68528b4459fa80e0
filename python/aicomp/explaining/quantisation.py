"""Measures the error that quantising caused, on the inputs of a call.

A graph is compiled again in floating point, with a quantised twin beside each layer. So a layer's error is its own,
with none from the layers before it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mlir import ir
from torch import Tensor, nn

from aicomp.dialects.array import Array
from aicomp.dialects.context import origins, parse_module
from aicomp.dialects.function import Port, functions, output_ports, set_results
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.differences import relative_error
from aicomp.frontend import codegen, private
from aicomp.frontend.devices import device_for
from aicomp.frontend.launch import CompiledPart
from aicomp.frontend.quantisation import place_of
from aicomp.passes.graph.pipeline import CLEAN_UP
from aicomp.passes.quantize.layers import Layer, float_layers, is_entry
from aicomp.passes.quantize.quantize_weights import schemes
from aicomp.runtime.program import Program

MOST_PRINTED = 12  # Layers.


@dataclass(frozen=True)
class LayerError:
    weight: str  # Its name in the model, or else its shape.
    operation: str
    source: str
    form: str
    error: float  # The norm of the difference that quantising makes to its result, over the norm of that result.


@dataclass(frozen=True)
class QuantisationErrors:
    layers: tuple[LayerError, ...]  # In the order that they run.
    outputs: tuple[float, ...]  # The same measure; for integers and bools, the share that differ.
    unmeasured: int = 0  # The graphs whose inputs were too large to keep, or made them fail.

    def lines(self) -> list[str]:
        lines = [f"{self.unmeasured} of the graphs could not be measured"] * bool(self.unmeasured)
        if self.outputs:
            others = f", and at most {max(self.outputs[1:]):.2%} in the others" if self.outputs[1:] else ""
            lines.append(f"{self.outputs[0]:7.2%}  in the {'first ' * bool(others)}result{others}")
        worst = sorted(self.layers, key=lambda layer: -math.inf if math.isnan(layer.error) else -layer.error)
        lines += [f"{it.error:7.2%}  {it.weight}: {it.operation}, {it.form}" for it in worst[:MOST_PRINTED]]
        if rest := worst[MOST_PRINTED:]:
            lines.append(f"{rest[0].error:7.2%}  or less in {len(rest)} more layers; see .quantisation.layers")
        return lines or ["no layer was quantised"]


def _squares(values: Array) -> Array:
    return (values * values).reduce("add", range(values.rank)).reshape([1])


def _add_twin(layer: Layer) -> list[Array]:
    """Gives the sums of the squares of the error and of the result."""
    op = layer.op
    with ir.InsertionPoint.after(op.operation), op.operation.location:
        exact, twin = Array(op.result), Array(op.rebuild(*op.operands))
        return [_squares(twin - exact), _squares(exact)]


def _forms(module: ir.Operation, layers: list[Layer]) -> list[str]:
    calibrated = {position for position, *_ in get_attribute(module, "ranges", ())}

    def inputs(layer: Layer) -> str:
        if not get_attribute(module, "activations") or layer.op.name == "gather":
            return ""
        return f" by {'calibrated' if calibrated & layer.origins else 'dynamic'} uint8"

    return [f"{scheme}{inputs(layer)}" for layer, scheme in zip(layers, schemes(module, layers), strict=True)]


def _run(
    program: Program, sizes: Sequence[int], inputs: Sequence[Tensor], ports: Sequence[Port]
) -> list[Tensor] | None:
    """Gives the memory of each result."""
    device = device_for(torch.device("cpu"))
    lengths = [port.buffer.bytes.evaluate(sizes) // port.type.dtype.bytes for port in ports]
    dtypes = [getattr(torch, port.type.dtype.name) for port in ports]
    outputs = [torch.zeros(length, dtype=dtype, device="cpu") for length, dtype in zip(lengths, dtypes, strict=True)]
    executable, arguments = device.load(program), [device.context(), *sizes, *map(private.read_address, inputs)]
    executable.prepare(*arguments)
    return None if executable.run(*arguments, *map(Tensor.data_ptr, outputs)) else outputs


def _difference(actual: Tensor, expected: Tensor) -> float:
    if expected.is_floating_point():
        return relative_error(actual, expected)
    return float((actual != expected).sum()) / max(expected.numel(), 1)


def _measure(
    part: CompiledPart, sizes: Sequence[int], inputs: list[Tensor], names: dict[Any, str]
) -> QuantisationErrors:
    module = parse_module(part.graph)
    with module.context, ir.Location.unknown():
        for step in CLEAN_UP:
            step(module.operation)
        main = next(filter(is_entry, functions(module.operation)))
        layers, results = float_layers(main), output_ports(main)
        everywhere = [layer for function in functions(module.operation) for layer in float_layers(function)]
        if not everywhere:
            return QuantisationErrors((), ())
        described = []
        for layer, form in zip(layers, _forms(module.operation, layers), strict=True):
            weight = max((inputs[position] for position in sorted(layer.origins)), key=Tensor.numel)
            name = names.get(place_of(weight), f"a weight of size {list(weight.shape)}")
            described.append((name, *[*origins(layer.op.operation.location), ("", "")][0], form))
        sums = [total for layer in layers for total in _add_twin(layer)]
        for layer in everywhere:
            set_attributes(layer.op.operation, exact=True)
        set_attributes(module.operation, updates=[])
        added = [(total.value, Port(type_of(total.value))) for total in sums]
        set_results(main, [*results, *added])
    ports = [port for _, port in results if not port.is_discarded]
    twinned = codegen.generate(codegen.text_of(module), part.target, {*part.disable, "winograd"}, module)
    expected = _run(twinned, sizes, inputs, [*ports, *[port for _, port in added]])
    actual = _run(part.program, sizes, inputs, ports)
    if expected is None or actual is None:
        return QuantisationErrors((), (), unmeasured=1)
    errors, norms = (map(float, expected[len(ports) + side :: 2]) for side in (0, 1))
    ratios = [math.sqrt(error / norm if norm else error) for error, norm in zip(errors, norms, strict=True)]
    found = [LayerError(*facts, ratio) for facts, ratio in zip(described, ratios, strict=True)]  # type: ignore[call-arg]
    return QuantisationErrors(tuple(found), tuple(map(_difference, actual, expected)))


def measure(parts: Sequence[CompiledPart], model: Any) -> QuantisationErrors:
    """Where PyTorch runs between the parts, the outputs are those of each part, on the inputs that it was given."""
    owner = getattr(model, "__self__", model)
    tensors = [*owner.named_buffers(), *owner.named_parameters()] if isinstance(owner, nn.Module) else []
    names = {place_of(tensor): name for name, tensor in tensors if private.is_plain(tensor)}
    calls = [(part, part.sample.call()) for part in parts if part.sample]
    found = [_measure(part, *call, names) if call else QuantisationErrors((), (), 1) for part, call in calls]
    layers = tuple(layer for errors in found for layer in errors.layers)
    outputs = tuple(error for errors in reversed(found) for error in errors.outputs)
    return QuantisationErrors(layers, outputs, sum(errors.unmeasured for errors in found))
