"""What differs between the devices that compiled code runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from aicomp.errors import CompileError
from aicomp.frontend import private
from aicomp.runtime.program import Program
from aicomp.target import Target, parse_target

KINDS = ("cpu",)


@dataclass(frozen=True)
class Device:
    """How to load and call code for one `torch.device`."""

    default_target: str
    load: Callable[[Program], Any]  # Gives an executable, with `prepare` and `run`.
    context: Callable[[], int]  # The first argument of both.
    allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # From sizes and strides.


@cache
def device_for(device: torch.device) -> Device:
    from aicomp.runtime.cpu import Executable

    return Device("cpu", Executable, torch.get_num_threads, private.allocate_cpu)


def target_for(device: torch.device, name: str | None) -> Target:
    """The target that the user named, or else the device's own."""
    if name is not None and name.partition(":")[0] != device.type:
        raise CompileError(f"target={name!r} cannot run on tensors that are on {device}; move them, or leave it out")
    return parse_target(name or device_for(device).default_target, torch.get_num_threads())
