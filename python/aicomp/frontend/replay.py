"""A call that fails in compiled code is made again in PyTorch.

Compiled code writes to inputs and sets attributes only at its end, so a failure leaves nothing half done. PyTorch then
gets as far as it would have, raises its own error, and lets the model's `try` and `finally` see it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from aicomp.errors import CompileError
from aicomp.frontend.host import OverlapError
from aicomp.frontend.report import Fallback


@dataclass(frozen=True)
class Replay:
    """For a graph that may fail, and has changed nothing by then but the generators of these devices."""

    generators: tuple[torch.device, ...]

    def around(self, run: Callable[..., Any], again: Callable[..., Any]) -> Callable[..., Any]:
        """`again` is given the `Fallback` to report if PyTorch finishes the call, and the call's arguments."""
        generators = [generator_of(device) for device in self.generators]

        def attempt(*args: Any) -> Any:
            states = [generator.get_state() for generator in generators] if generators else []
            try:
                return run(*args)
            except (OverlapError, MemoryError, CompileError):
                raise
            except Exception as error:
                reason = "compiled code met the error " + type(error).__name__
                detail = str(error).strip().partition("\n")[0]
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            return again(Fallback(f"a call that failed ({detail})", "this call", reason), *args)

        return attempt


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator
