"""The model that a command is about: an ONNX or .pt2 file, or what a factory function makes."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from aicomp.exported import read_program, unpacked
from aicomp.saving.tracing import positional_names
from aicomp.tools.ports import Port

_FILE_MODULE = "__factory__"


@dataclass(frozen=True)
class Subject:
    model: Any  # What `aicomp.compile` takes.
    ports: list[Port] | None  # Its tensors, if it says what they are.
    constants: dict[int | str, Any] = field(default_factory=dict)  # Its other arguments, by position or keyword.

    def arguments(self, ports: Sequence[Port], tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = list(zip(ports, tensors, strict=True))
        args = [tensor for port, tensor in pairs if not port.is_keyword]
        kwargs = {port.name: tensor for port, tensor in pairs if port.is_keyword}
        for key, value in self.constants.items():
            if isinstance(key, int):
                args.insert(key, value)
            else:
                kwargs[key] = value
        return tuple(args), kwargs

    def of_tensors(self, ports: Sequence[Port]) -> Any:
        """The model in the one form that every peer takes."""
        return self.model if isinstance(self.model, Path) else _OfTensors(self, ports)


class _OfTensors(nn.Module):
    def __init__(self, subject: Subject, ports: Sequence[Port]) -> None:
        super().__init__()
        self.model, self.training = subject.model, False
        # Each engine is given a copy of this module, so it holds nothing else that is large.
        self.layout, self.ports = replace(subject, model=None, ports=None), [replace(p, data=None) for p in ports]

    def forward(self, *tensors: Tensor) -> Any:
        args, kwargs = self.layout.arguments(self.ports, tensors)
        return self.model(*args, **kwargs)


def tensor_for(port: Port) -> Tensor:
    return torch.as_tensor(port.value()).to(getattr(torch, port.dtype))


def open_subject(text: str) -> Subject:
    if ":" in text and not os.path.exists(text) and text.rpartition(":")[2].isidentifier():
        return _from_factory(text)
    if text.lower().endswith(".pt2"):
        return _from_program(read_program(text))
    from aicomp.onnx.reader import read_inputs

    ports = []
    for value in read_inputs(text):
        if value.dtype is None or value.shape is None:
            return Subject(Path(text), None)
        shape = tuple(size if size != "" else f"{value.name}_{axis}" for axis, size in enumerate(value.shape))
        ports.append(Port(value.name, str(value.dtype).removeprefix("torch."), shape))
    return Subject(Path(text), ports)


def _from_factory(text: str) -> Subject:
    place, _, name = text.rpartition(":")
    if not callable(factory := getattr(_imported(place), name, None)):
        raise ValueError(f"{place} has no function {name!r}")
    made = factory if isinstance(factory, nn.Module) else factory()
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if isinstance(model, torch.export.ExportedProgram):
        return _from_program(model)
    if not callable(model):
        raise ValueError(f"{text} must return a model, or a model and its inputs, not a {type(made).__name__}")
    if isinstance(model, nn.Module):
        model.eval()
    if inputs is None:
        return Subject(model, None)
    if isinstance(inputs, Mapping):
        return _with_examples(model, (), inputs)
    return _with_examples(model, inputs if isinstance(inputs, tuple | list) else (inputs,), {})


def _imported(place: str) -> ModuleType:
    """A module by its name, or a file whatever its name. Either may import what lies beside it."""
    is_file = place.lower().endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(place) if is_file else ""))
    if not is_file:
        if not place.partition(".")[0] or not importlib.util.find_spec(place.partition(".")[0]):
            raise ValueError(f"there is no module {place!r} in this folder or on Python's path")
        return importlib.import_module(place)
    module = sys.modules[_FILE_MODULE] = ModuleType(_FILE_MODULE)
    module.__file__ = os.path.abspath(place)
    SourceFileLoader(_FILE_MODULE, module.__file__).exec_module(module)
    return module


def _with_examples(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subject:
    names = dict(enumerate(positional_names(model)))
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    ports = [Port.holding(names.get(key, str(key)), value, isinstance(key, str)) for key, value in tensors.items()]
    return Subject(model, ports, {key: value for key, value in given.items() if key not in tensors})


def _from_program(program: torch.export.ExportedProgram) -> Subject:
    """Its dynamic sizes keep PyTorch's names for them."""
    model = unpacked(program)
    if not program.example_inputs:
        return Subject(model, None)
    subject = _with_examples(model, *program.example_inputs)
    traced = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    values = [value for name in program.graph_signature.user_inputs if isinstance(value := traced.get(name), Tensor)]
    ports = subject.ports or []
    if len(values) == len(ports):  # Else some are nested in other arguments.
        shapes = [tuple(size if isinstance(size, int) else str(size) for size in value.shape) for value in values]
        ports = [replace(port, shape=shape) for port, shape in zip(ports, shapes, strict=True)]
    return Subject(model, ports, subject.constants)
