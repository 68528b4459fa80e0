"""A compiled graph as data that can be stored: a Python function that calls programs and PyTorch in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private
from aicomp.frontend.devices import device_for
from aicomp.frontend.launch import CompiledPart, Launcher
from aicomp.frontend.report import Fallback, Report
from aicomp.frontend.weights import overlap

# Takes the inputs of a graph that are not weights, and gives the outputs.
Runner = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Code:
    """A graph that is ready to run."""

    bind: Callable[[Sequence[Tensor]], Runner]  # Takes the weights. The runner is good until they move or change.
    report: Callable[[], Report]
    launchers: tuple[Launcher, ...] = ()


class OverlapError(Exception):
    """An input that the graph writes to shares memory with another, and the plan assumed not. Nothing has run."""


@dataclass(frozen=True)
class Plan:
    """`source` defines `bind`, as in `Code`. It calls `constants[0]` c0 and `parts[0]` part0."""

    source: str
    constants: tuple[Any, ...]
    parts: tuple[CompiledPart, ...]
    fallbacks: tuple[Fallback, ...]
    is_pure: bool  # Running it changes nothing, and running it again gives the same.
    is_portable: bool  # It depends on nothing outside PyTorch that the guards do not see.

    def link(self) -> Code:
        scope = _RUNTIME | {f"c{number}": value for number, value in enumerate(self.constants)}
        launchers = tuple(map(Launcher, self.parts))
        for number, (part, launcher) in enumerate(zip(self.parts, launchers, strict=True)):
            device = device_for(part.device)
            scope[f"part{number}"] = launcher
            scope[f"context{number}"], scope[f"allocate{number}"] = device.context, device.allocate
            if not part.program.prepared_from:
                scope[f"run{number}"] = launcher.entry(())
        exec(compile(self.source, "<aicomp plan>", "exec"), scope)
        return Code(scope.pop("bind"), self.report, launchers)

    def report(self) -> Report:
        threads = torch.get_num_threads()
        return Report(
            [kernel for part in self.parts for kernel in part.program.kernels],
            list(self.fallbacks),
            sum(part.program.workspace_bytes(part.example_sizes, threads) for part in self.parts),
        )


def _conform(tensor: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """What PyTorch computed, laid out as the code that reads it was compiled to expect."""
    if tensor.shape != sizes or tensor.dtype != dtype:
        raise RuntimeError(
            f"an operator gave a {tensor.dtype} tensor of size {list(tensor.shape)}, but its fake implementation "
            f"promised {dtype} and {list(sizes)}"
        )
    if tensor.stride() == strides:
        return tensor
    if any(stride == 0 and size > 1 for size, stride in zip(sizes, strides, strict=True)):
        distinct = tuple(size if stride else min(size, 1) for size, stride in zip(sizes, strides, strict=True))
        return _conform(tensor[tuple(map(slice, distinct))], distinct, strides, dtype).expand(sizes)
    return tensor.new_empty_strided(sizes, strides).copy_(tensor)


def _require_apart(tensors: Sequence[object], written: Sequence[int]) -> None:
    if overlap(tensors, written):
        raise OverlapError


_RUNTIME: dict[str, Any] = {
    "math": math,
    "torch": torch,
    "address": private.read_address,
    "autocast_disabled": private.autocast_disabled,
    "conform": _conform,
    "require_apart": _require_apart,
}
