"""Runs one model as a pipeline over the processes of `torch.distributed`."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aicomp.distributed.links import StageError, link_neighbours
from aicomp.distributed.program import StageProgram, load_weights, trace
from aicomp.distributed.stage import Stage
from aicomp.frontend import devices
from aicomp.target import CudaTarget

_CORES_PER_MULTIPROCESSOR = 2  # It has four times the float32 lanes of a core, at half the clock.


def split(
    model: nn.Module,
    inputs: Sequence[Tensor],
    *,
    device: torch.device | str = "cpu",
    target: str | None = None,
    checkpoint: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
    memory: int | None = None,
    speed: float | None = None,
    timeout: timedelta | None = None,
) -> Stage:
    """Cuts a model into a stage for each process, and compiles this one's. Every process must call it.

    Args:
        model: The same module in each process. Its weights may be on the "meta" device, if there is a checkpoint.
        inputs: A tuple of tensors with the shapes of one micro-batch. The first axis of each counts its samples.
        device: Where this stage runs.
        target: As for `compile`.
        checkpoint: A state dictionary, or a safetensors file or folder, from which to read just this stage's weights.
        memory: The most bytes of weights that this stage may hold.
        speed: Its speed, in processor cores. By default, that is estimated from its threads or multiprocessors.
        timeout: How long to wait for a neighbour that is alive and silent. By default, PyTorch's half an hour.
    """
    if not dist.is_initialized():
        raise RuntimeError("aicomp.split needs torch.distributed.init_process_group to have been called")
    control, place = dist.new_group(backend="gloo", timeout=timeout), torch.device(device)
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", torch.cuda.current_device())

    def describe() -> tuple[Any, Any]:
        if not all(limit is None or limit > 0 for limit in (memory, speed)):
            raise ValueError(f"memory and speed must be positive, not {memory} and {speed}")
        found, traced = devices.target_for(place, target), trace(model, inputs)
        cores = found.threads * (_CORES_PER_MULTIPROCESSOR if isinstance(found, CudaTarget) else 1)
        facts = {"speed": float(speed or cores), **({"bytes": int(memory)} if memory else {})}
        return (found, traced), (facts, place.type, traced.digest)

    (found, traced), shared = _together(describe, control)
    facts, kinds, digests = zip(*shared, strict=True)
    if len(set(digests)) > 1:
        raise ValueError("the processes gave aicomp.split different models, or inputs of different shapes")

    def build() -> tuple[StageProgram, None]:
        program = StageProgram(traced, facts, dist.get_rank(), place, found)
        program.weights = load_weights(traced, program.weight_names, checkpoint, place)
        return program, None

    return Stage(_together(build, control)[0], *link_neighbours(control, kinds, place))


def _together[T](attempt: Callable[[], tuple[T, Any]], group: Any) -> tuple[T, list[Any]]:
    """This process's first result, and everyone's second. If one process fails, all of them raise."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        own, shared = attempt()
    except Exception as error:
        dist.all_gather_object(outcomes, StageError(f"stage {dist.get_rank()} failed with {error!r}"), group)
        raise
    dist.all_gather_object(outcomes, shared, group)
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, StageError)), None):
        raise failure
    return own, outcomes
