"""A compiled graph as data that can be stored: a Python function that calls programs and PyTorch in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import host, private
from aicomp.frontend.devices import Device, device_for
from aicomp.frontend.launch import CompiledPart, Launcher
from aicomp.frontend.report import Fallback, Report

# Takes the inputs of a graph that are not weights, and gives the outputs.
Runner = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Code:
    """A graph that is ready to run."""

    bind: Callable[[Sequence[Tensor]], Runner]  # Takes the weights. The runner is good until they move or change.
    report: Callable[[], Report]
    launchers: tuple[Launcher, ...] = ()


@dataclass(frozen=True)
class Plan:
    """`source` defines `bind`, as in `Code`. It calls `constants[0]` c0 and `parts[0]` part0."""

    source: str
    constants: tuple[Any, ...]
    parts: tuple[CompiledPart, ...]
    fallbacks: tuple[Fallback, ...]
    is_portable: bool  # It depends on nothing outside PyTorch that the guards do not see.

    def link(self, devices: Callable[[torch.device], Device] = device_for) -> Code:
        scope = _RUNTIME | {f"c{number}": value for number, value in enumerate(self.constants)}
        launchers = tuple(Launcher(part, devices(part.device)) for part in self.parts)
        for number, (part, launcher) in enumerate(zip(self.parts, launchers, strict=True)):
            device = devices(part.device)
            scope[f"part{number}"] = launcher
            scope[f"context{number}"], scope[f"allocate{number}"] = device.context, device.allocate
            scope[f"allocate_large{number}"] = device.large_allocator()
            if not part.program.prepared_from:
                scope[f"run{number}"] = launcher.entry(())
        exec(compile(self.source, "<aicomp plan>", "exec"), scope)
        return Code(scope.pop("bind"), partial(self.report, launchers), launchers)

    def report(self, launchers: Sequence[Launcher]) -> Report:
        reports = [Report(fallbacks=list(self.fallbacks))]
        for part, launcher in zip(self.parts, launchers, strict=True):
            workspace = part.program.workspace_bytes(part.example_sizes, torch.get_num_threads())
            report = Report(list(part.program.kernels), [], workspace, part.schedule, parts=[part])
            reports.append(report.timed(launcher.latest_ticks()))
        return Report.combined(reports)


_RUNTIME: dict[str, Any] = {
    "math": math,
    "torch": torch,
    "address": private.read_address,
    "autocast_disabled": private.autocast_disabled,
    "conform": host.conform,
}
