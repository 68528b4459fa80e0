"""`aicomp.save`: a model's code and weights, as a file for `aicomp.load` or as an object file for C."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from aicomp.files import replacing
from aicomp.frontend import codegen
from aicomp.frontend.examples import Example
from aicomp.frontend.module import dispatcher_of
from aicomp.frontend.options import Options
from aicomp.runtime.program import Program
from aicomp.runtime.saved_file import FORMAT, checksum
from aicomp.saving.objects import write_object
from aicomp.saving.processors import requirements
from aicomp.saving.signatures import refusal
from aicomp.saving.tracing import TracedModel, trace_model
from aicomp.saving.versions import Version, versions_of
from aicomp.target import CpuTarget, parse_target


def save(compiled: Callable[..., Any], path: str | os.PathLike[str], *, target: str | None = None) -> None:
    """Writes a compiled model, with its present weights, to a file that `aicomp.load` runs without PyTorch.

    The file has code for the kinds of call that the model has had: a size that varied among them may be any size.

    Args:
        compiled: What `aicomp.compile` returned.
        path: The file. If it ends in ".o", it is an object file, and a C header is written beside it.
        target: The processor to write code for, such as "cpu:neoverse-n1". By default, the model's own target.
    """
    if (dispatcher := dispatcher_of(compiled)) is None:
        raise TypeError(f"aicomp.save takes what aicomp.compile returned, not a plain {type(compiled).__name__}")
    if not dispatcher.examples:
        if fallbacks := dispatcher.journal.report().fallbacks:
            raise refusal(f"it needs PyTorch for {fallbacks[0]}")
        raise ValueError("there is nothing to save yet: call the compiled model first, in eval mode or under no_grad")
    options = dataclasses.replace(dispatcher.options, target=target or dispatcher.options.target)
    parts = [part for recipe in dispatcher.recipes if recipe.plan for part in recipe.plan.parts]
    tuned = {key: choice for part in parts for key, choice in part.schedule.items()}
    save_calls(dispatcher.model, dispatcher.examples, options, Path(path), tuned)


def save_calls(
    model: Callable[..., Any],
    examples: Sequence[Example],
    options: Options,
    path: Path,
    tuned: Mapping[str, Any] | None = None,
    declared: Sequence[Sequence[int | str]] = (),
) -> None:
    """The model need not have run, so its target may be any processor. `declared` shapes give names to sizes."""
    if not isinstance(target := parse_target(options.target or "cpu", torch.get_num_threads()), CpuTarget):
        raise refusal(f"only CPU models can be saved, and its target is {target.name}")
    schedule = json.loads(options.schedule or "{}") | dict(tuned or {})
    traced = trace_model(model, examples, options)
    for entry in traced.entries:
        tensors = [argument for argument in entry.signature["arguments"].values() if "shape" in argument]
        for argument, shape in zip(tensors, declared, strict=False):
            argument["names"] = {str(axis): size for axis, size in enumerate(shape) if isinstance(size, str)}
    versions = [versions_of(entry.graph, options.disable, schedule) for entry in traced.entries]
    (write_object if path.suffix.lower() == ".o" else _write_model)(path, traced, versions, target)


def _write_model(path: Path, traced: TracedModel, versions: list[list[Version]], target: CpuTarget) -> None:
    # The library refuses tensors that share memory, as overlapping views of one weight do.
    tensors = {name: weight.clone() for name, weight in traced.weights.items()}
    entries = []
    for entry, choices in zip(traced.entries, versions, strict=True):
        generated = [codegen.generate(entry.graph, target, disable, None, schedule) for disable, schedule in choices]
        programs = []
        for code, program in {program.code: program for program in generated}.items():
            tensors[name := f"aicomp.code.{len(tensors)}"] = torch.frombuffer(bytearray(code), dtype=torch.uint8)
            programs.append({"code": name, "facts": _without_folders(program).to_json()})
        entries.append(entry.signature | {"programs": programs})
    manifest = json.dumps({"processor": requirements(target), "names": traced.names, "entries": entries})
    blobs = [tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors)]
    metadata = {"aicomp.format": str(FORMAT), "aicomp.manifest": manifest, "aicomp.checksum": checksum(manifest, blobs)}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def _without_folders(program: Program) -> Program:
    """The file goes to other people, so its kernels name their source files and no more."""
    kernels = [dataclasses.replace(k, sources=tuple(map(os.path.basename, k.sources))) for k in program.kernels]
    return dataclasses.replace(program, kernels=tuple(kernels))
