"""A call that fails in compiled code is made again in PyTorch.

Compiled code writes to inputs and sets attributes only at its end, so a failure leaves nothing half done. PyTorch then
gets as far as it would have, raises its own error, and lets the model's `try` and `finally` see it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from aicomp.errors import CompileError
from aicomp.frontend.host import OverlapError
from aicomp.frontend.report import Fallback


class Generators:
    """The random generators of some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._generators = [*map(_generator_of, devices)]

    def states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def restore(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    @contextmanager
    def rewound(self, states: Sequence[torch.Tensor]) -> Iterator[None]:
        latest = self.states()
        self.restore(states)
        try:
            yield
        finally:
            self.restore(latest)


@dataclass(frozen=True)
class Replay:
    """For a graph that may fail, and has changed nothing by then but the generators of these devices."""

    devices: tuple[torch.device, ...]

    def around(self, run: Callable[..., Any], again: Callable[..., Any]) -> Callable[..., Any]:
        """`again` is given the `Fallback` to report if PyTorch finishes the call, and the call's arguments."""
        generators, draws = Generators(self.devices), bool(self.devices)

        def attempt(*args: Any) -> Any:
            states = generators.states() if draws else []
            try:
                return run(*args)
            except (OverlapError, MemoryError, CompileError):
                raise
            except Exception as error:
                reason = "compiled code met the error " + type(error).__name__
                detail = str(error).strip().partition("\n")[0]
            generators.restore(states)
            return again(Fallback(f"a call that failed ({detail})", "this call", reason), *args)

        return attempt


def _generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator
