"""Gives the search for schedules something to measure: a part's inputs, and a way to run each candidate on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from aicomp import tuning
from aicomp.frontend import cache, private, progress
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.partition import Part
from aicomp.frontend.devices import device_for
from aicomp.runtime.program import Program
from aicomp.target import CpuTarget


class _FailedError(Exception):
    """These inputs make the program fail, so there is nothing to time."""


class _Output:
    """NumPy has no bfloat16, and converting is no part of what is timed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self.tensor.to(
            torch.float32 if self.tensor.dtype == torch.bfloat16 else self.tensor.dtype, copy=True
        ).numpy()


def search(
    part: Part,
    text: str,
    sizes: Sequence[int],
    target: CpuTarget,
    disable: Sequence[str],
    seconds: float,
    known: Mapping[fx.Node, Any],
) -> tuple[Program, dict[str, Any]] | None:
    """The best program and its schedule, from the disk cache if it has them. `known` has the graph's real inputs."""
    key = cache.key_for("tuned", text, repr(target), disable, seconds)
    for stored in cache.read(key):
        return stored
    device = device_for(part.device)
    inputs = [_input(node, known) for node in part.inputs]

    def bind(program: Program) -> Callable[[], Sequence[Any]]:
        executable, outputs = device.load(program), [_Output(_allocate(node)) for node in part.outputs]
        arguments = [device.context(), *sizes, *map(private.read_address, inputs)]
        executable.prepare(*arguments)
        arguments += [output.tensor.data_ptr() for output in outputs]

        def run() -> Sequence[Any]:
            if executable.run(*arguments):
                raise _FailedError
            return outputs

        return run

    try:
        found = tuning.tune(text, target, disable, bind, seconds, progress.stage)
    except _FailedError:
        return None
    cache.write(key, found)
    return found


def _allocate(node: fx.Node) -> Tensor:
    value = node.meta["val"]
    sizes, strides = ([*map(fakes.example_number, numbers)] for numbers in (value.shape, value.stride()))
    return torch.empty_strided(sizes, strides, dtype=value.dtype, device="cpu")


def _input(node: fx.Node, known: Mapping[fx.Node, Any]) -> Tensor:
    """What PyTorch has yet to compute is made up: random numbers, or zeros, which are valid indices."""
    real = known.get(node, node.meta.get("constant"))
    if isinstance(real, Tensor) and private.is_plain(real):
        return real
    tensor = _allocate(node)
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).zero_()
    if tensor.is_floating_point():
        memory.normal_(generator=torch.Generator().manual_seed(0))
    return tensor
