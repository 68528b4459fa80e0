"""Calls one compiled program on tensors."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import codegen, private
from aicomp.frontend.backoff import Backoff
from aicomp.frontend.devices import Device
from aicomp.frontend.samples import Sample
from aicomp.frontend.weights import Watch
from aicomp.optimisations import may_use_winograd
from aicomp.runtime.program import Program, Status
from aicomp.target import Target


@dataclass(frozen=True)
class CompiledPart:
    """A program, and what it was compiled from."""

    program: Program
    device: torch.device
    example_sizes: tuple[int, ...]
    graph: str  # In the graph dialect.
    target: Target
    disable: tuple[str, ...]
    schedule: dict[str, Any]  # The decisions that were tuned or replayed.
    sample: Sample | None = None  # If it is quantised.
    trust_addresses: bool = False


@dataclass(frozen=True)
class _Prepared:
    executable: Any
    watch: Watch
    storages: list[Any]  # Weak references, which drop this record when the weights go.


class Launcher:
    """A part, loaded. The same code may serve several sets of weights, each with its own prepared memory."""

    def __init__(self, part: CompiledPart, device: Device) -> None:
        self._part, self._device = part, device
        self._lock = threading.Lock()
        self._prepared: dict[tuple[int, ...], _Prepared] = {}
        self._latest: tuple[int, ...] = ()
        self._backoff = Backoff() if may_use_winograd(part.graph, part.disable) else None

    def entry(self, weights: Sequence[Tensor]) -> Callable[..., int]:
        """The entry point, ready for these values of the inputs in `program.prepared_from`."""
        prepared = self._prepared.get(self._latest)
        if prepared is None or not prepared.watch.holds(weights):
            with self._lock:
                prepared = self._refresh(weights)
        run: Callable[..., int] = prepared.executable.run
        return self._backoff.around(run) if self._backoff else run

    @property
    def watch(self) -> Watch | None:
        """That of the latest weights."""
        prepared = self._prepared.get(self._latest)
        return prepared.watch if prepared else None

    def latest_ticks(self) -> list[int] | None:
        """The time that each kernel took in the latest call. Only CPU code notes it."""
        prepared = self._prepared.get(self._latest)
        return prepared.executable.latest_ticks() if prepared and self._part.device.type == "cpu" else None

    def _refresh(self, weights: Sequence[Tensor]) -> _Prepared:
        program, table = self._part.program, self._prepared
        prepared = table.get(key := _storages_of(weights))
        if prepared is None or not prepared.watch.holds(weights):
            table.pop(key, None)
            # Another thread may be in the middle of a call, and merely reading a weight can count as a change.
            is_free = prepared and (threading.active_count() == 1 or not prepared.watch.is_comparable)
            executable = prepared.executable if prepared and is_free else self._device.load(program)
            watch = Watch(weights, self._part.trust_addresses)
            key = _storages_of(weights)  # Watching a weight may move it.
            addresses = dict(zip(program.prepared_from, watch.addresses, strict=True))
            pointers = [addresses.get(position, 0) for position in range(program.input_count)]
            executable.prepare(self._device.context(), *self._part.example_sizes, *pointers)
            references = [weakref.ref(weight.untyped_storage(), lambda _: table.pop(key, None)) for weight in weights]
            prepared = table[key] = _Prepared(executable, watch, references)
        self._latest = key
        return prepared

    def recover(self, status: int, sizes: tuple[int, ...], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Raises what eager PyTorch would for a call that failed, or fills the outputs in another way."""
        if status == Status.INDEX_OUT_OF_RANGE:
            raise OutOfRangeError("index out of range in self")
        if status == Status.DIVISION_BY_ZERO:
            raise RuntimeError("ZeroDivisionError")
        if status == Status.KERNEL_FAILED:
            raise RuntimeError("a kernel from aicomp.register_kernel returned a failure")
        if status != Status.NOT_FINITE or "winograd" in self._part.disable:
            raise RuntimeError(f"compiled code failed with status {status}")
        exact = self._exact
        run = exact.entry([inputs[position] for position in exact._part.program.prepared_from])
        pointers = [*map(private.read_address, inputs), *map(Tensor.data_ptr, outputs)]
        if status := run(self._device.context(), *sizes, *pointers):
            exact.recover(status, sizes, inputs, outputs)

    @cached_property
    def _exact(self) -> "Launcher":
        """The same graph without the algorithm that spreads infinities and rounding errors."""
        part, disable = self._part, (*self._part.disable, "winograd")
        program = codegen.generate(part.graph, part.target, disable)
        return Launcher(replace(part, program=program, disable=disable, schedule={}), self._device)


def _storages_of(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(id(weight.untyped_storage()) for weight in weights)


class OutOfRangeError(IndexError, RuntimeError):
    """PyTorch raises one or the other, depending on the operator."""
