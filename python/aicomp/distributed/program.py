"""Traces a model without touching its weights, and compiles and runs one stage of it."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_unflatten

from aicomp.dialects.context import parse_module
from aicomp.dialects.function import Port, functions, input_ports, output_ports
from aicomp.dialects.types import get_attribute, set_attributes
from aicomp.errors import UnsupportedError
from aicomp.frontend import codegen, private
from aicomp.frontend.capture import dynamo, fakes
from aicomp.frontend.capture.partition import Part, partition
from aicomp.frontend.capture.planner import fallback_for, import_part
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import retrace
from aicomp.frontend.devices import device_for
from aicomp.frontend.launch import CompiledPart, Launcher
from aicomp.passes.graph.partition_stages import partition_stages
from aicomp.passes.graph.pipeline import CLEAN_UP
from aicomp.passes.graph.select_stage import select_stage
from aicomp.target import Target

Layout = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class TracedModel:
    graph: str  # In the graph dialect.
    digest: str  # Of the graph without its source lines.
    sources: list[int | str]  # For each argument of the graph: the position of an input, or the name of a weight.
    inputs: list[Layout]
    weights: dict[str, Tensor]
    aliases: dict[str, list[str]]  # All the names of each weight, which has several if it is tied.
    rebuild: Callable[[Sequence[Tensor]], Any]  # The model's result, from the graph's.


class _Call(nn.Module):
    """The model as a function of its weights."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.call = lambda weights, args: torch.func.functional_call(
            model, dict(zip(names, weights, strict=True)), args
        )

    def forward(self, inputs: tuple[Tensor, ...], weights: list[Tensor]) -> Any:
        result = self.call(weights, inputs)
        return fakes.tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), result)


def trace(model: nn.Module, inputs: Sequence[Tensor]) -> TracedModel:
    if not isinstance(model, nn.Module):
        raise TypeError(f"aicomp.split takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(inputs, tuple | list) or not all(isinstance(x, Tensor) and x.dim() for x in inputs):
        raise TypeError("inputs must be a tuple of tensors, each with an axis of samples, such as (x,)")
    if len({len(x) for x in inputs}) != 1 or not len(inputs[0]):
        raise ValueError(f"inputs must have one number of samples, which is not 0: they have {[*map(len, inputs)]}")
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, weight in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        names[weight].append(name)
    weights = {found[0]: weight for weight, found in names.items()}
    aliases = {found[0]: found for found in names.values()}
    with torch.no_grad(), dynamo.tracing_settings():
        with FakeTensorMode():
            given, held = ([torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in xs] for xs in (inputs, names))
        try:
            program = torch.export.export(_Call(model, list(weights)), (tuple(given), held), strict=False)
        except Exception as error:
            raise _refusal(f"torch.export cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error
        try:
            traced = retrace(program.graph_module)
        except UntraceableError as error:
            raise _refusal(str(error)) from error
        if traced.written:
            raise _refusal("it writes to its arguments or its buffers; is it in eval mode?")
        for node in traced.graph.nodes:
            if "host" in node.meta:
                raise _refusal(f"it needs PyTorch for {fallback_for(node, node.meta['host'])}")
        if len(parts := partition(traced.graph)) != 1 or not isinstance(part := parts[0], Part):
            raise _refusal("it is not one computation")

        arguments = iter([*range(len(inputs)), *weights])
        specs = dict(zip(traced.inputs, program.graph_signature.input_specs, strict=True))
        sources: dict[Any, Any] = {node: next(arguments) for node, spec in specs.items() if spec.target is None}
        for node in [node for node in part.inputs if node not in sources]:
            sources[node] = f"constant {len(weights)}"
            weights[sources[node]] = program.constants[specs[node].target] if node in specs else node.meta["constant"]
        module, _ = import_part(part, [node for node, source in sources.items() if isinstance(source, str)])
    returned: Any = traced.graph.output_node().args[0]
    places = {node: number for number, node in enumerate(part.outputs)}
    leaves, structure = [(places.get(leaf), None if leaf in places else leaf) for leaf in returned], program.call_spec
    return TracedModel(
        codegen.text_of(module),
        hashlib.sha256(str(module).encode()).hexdigest(),
        [sources[node] for node in part.inputs],
        [(tuple(x.shape), x.dtype) for x in inputs],
        weights,
        aliases,
        lambda results: tree_unflatten([leaf if n is None else results[n] for n, leaf in leaves], structure.out_spec),
    )


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot split the model: {reason}")


def load_weights(
    traced: TracedModel,
    names: Sequence[str],
    checkpoint: Mapping[str, Tensor] | str | os.PathLike[str] | None,
    device: torch.device,
) -> dict[str, Tensor]:
    """Those that the checkpoint has come from there, and the others from the model."""
    readers: dict[str, Callable[[str], Tensor]] = {}
    if isinstance(checkpoint, Mapping):
        readers = dict.fromkeys(checkpoint, checkpoint.__getitem__)
    elif checkpoint is not None:
        for path in sorted(Path(checkpoint).glob("*.safetensors")) if Path(checkpoint).is_dir() else [checkpoint]:
            file: Any = safe_open(path, "pt")
            readers |= dict.fromkeys(file.keys(), file.get_tensor)
    loaded = {}
    for name in names:
        own = traced.weights[name]
        stored = next((alias for alias in traced.aliases.get(name, ()) if alias in readers), None)
        if stored is None and (own.is_meta or (checkpoint is not None and isinstance(own, nn.Parameter))):
            reason = (
                "it is on the meta device, and there is no checkpoint"
                if checkpoint is None
                else "the checkpoint lacks it"
            )
            raise ValueError(f"{name} has no value: {reason}")
        if (weight := own if stored is None else readers[stored](stored)).shape != own.shape:
            raise ValueError(f"{name} is {list(weight.shape)} in the checkpoint, and {list(own.shape)} in the model")
        loaded[name] = weight.detach().to(device, own.dtype).contiguous()
    return loaded


class StageProgram:
    """One stage's code. It takes the model's inputs if it is the first, and otherwise what the one before it gives."""

    def __init__(
        self,
        traced: TracedModel,
        stages: Sequence[Mapping[str, Any]],
        number: int,
        device: torch.device,
        target: Target,
    ) -> None:
        module = parse_module(traced.graph)
        with module.context:
            set_attributes(module.operation, stages=stages, stage=number)
            for step in (*CLEAN_UP, partition_stages):
                step(module.operation)
            self.ir = str(module)
            select_stage(module.operation)
            main = next(function for function in functions(module.operation) if function.name.value == "main")
            sources = [traced.sources[position] for position in get_attribute(main.operation, "arguments")]
            received = [_layout(port) for _, port in input_ports(main)][: len(main.arguments) - len(sources)]
            self.outputs = [_layout(port) for _, port in output_ports(main) if not port.is_discarded]
        text = codegen.text_of(module)
        self.inputs, self.samples = received if number else traced.inputs, traced.inputs[0][0][0]
        self.device, self.rebuild = device, traced.rebuild
        self.weight_names = [source for source in sources if isinstance(source, str)]
        self.weights: dict[str, Tensor] = {}
        self._sources = [*range(len(received)), *sources]
        self.part = CompiledPart(codegen.generate(text, target, (), module), device, (), text, target, (), {})
        self._launcher = Launcher(self.part, device_for(device))

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        inputs = [self.weights[source] if isinstance(source, str) else given[source] for source in self._sources]
        outputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.outputs]
        run = self._launcher.entry([inputs[position] for position in self.part.program.prepared_from])
        pointers = [*map(private.read_address, inputs), *map(Tensor.data_ptr, outputs)]
        if status := run(device_for(self.device).context(), *pointers):
            self._launcher.recover(status, (), inputs, outputs)
        return outputs


def _layout(port: Port) -> Layout:
    return tuple(map(int, port.type.shape)), getattr(torch, port.type.dtype.name)
