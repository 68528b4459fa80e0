"""What differs between the devices that compiled code runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from aicomp.errors import CompileError, UnsupportedError
from aicomp.frontend import private
from aicomp.frontend.results import LargeResults
from aicomp.runtime.cpu import Executable
from aicomp.runtime.program import Program
from aicomp.target import CHIPS, CudaTarget, Target, parse_target

KINDS = ("cpu", "cuda")
LARGE_BYTES = 16 << 20  # The C library often maps a result of this size afresh.
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # From sizes and strides.


@dataclass(frozen=True)
class Device:
    """How to load and call code for one `torch.device`."""

    default_target: str
    load: Callable[[Program], Any]  # Gives an executable, with `prepare` and `run`.
    context: Callable[[], int]  # The first argument of both.
    allocate: Allocate
    large_allocator: Callable[[], Allocate]  # Gives one for a graph's results of `LARGE_BYTES` or more.


@cache
def device_for(device: torch.device) -> Device:
    if device.type == "cuda":
        return _gpu(device)
    return Device("cpu", Executable, torch.get_num_threads, private.allocate_cpu, partial(LargeResults, LARGE_BYTES))


def _gpu(device: torch.device) -> Device:
    if torch.version.hip:
        raise UnsupportedError("aicomp has no kernels for AMD's GPUs")
    try:
        from aicomp.runtime import cuda
    except ImportError as error:
        raise UnsupportedError(str(error)) from error

    def allocate(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    def memory(size: int) -> cuda.Memory:
        owner = torch.UntypedStorage(size, device=device)
        return cuda.Memory(owner.data_ptr(), size, owner)

    # The public ways to these two take several microseconds. The quick allocation knows only the current device.
    stream_of = vars(torch._C)["_cuda_getCurrentRawStream"]
    quickest = vars(torch._C._dynamo.guards)["_empty_strided_cuda"] if torch.cuda.device_count() == 1 else allocate
    properties = torch.cuda.get_device_properties(device)
    chip = chip_for(properties.name, properties.major, properties.minor)
    load = partial(cuda.Executable, device=device.index, allocate=memory)
    return Device(f"cuda:{chip}", load, partial(stream_of, device.index), quickest, lambda: quickest)


def chip_for(name: str, major: int, minor: int) -> str:
    """The newest chip whose code runs on a GPU of that compute capability."""
    if (major, minor) == (9, 0):
        return "sm_90a"
    older = [chip for chip in CHIPS if chip != "sm_90a" and CudaTarget(chip).capability <= 10 * major + minor]
    if not older:
        raise UnsupportedError(
            f"aicomp needs a GPU of compute capability 8.0 or more, and the {name} has {major}.{minor}"
        )
    return older[-1]


def precision_settings() -> tuple[str, ...]:
    """The float32 products that PyTorch is now allowed to compute in TF32 on a GPU."""
    backends: Any = torch.backends
    settings = {"conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    return tuple(name for name, setting in settings.items() if setting.fp32_precision == "tf32")


def target_for(device: torch.device, name: str | None) -> Target:
    """The target that the user named, or else the device's own."""
    if name is not None and name.partition(":")[0] != device.type:
        raise CompileError(f"target={name!r} cannot run on tensors that are on {device}; move them, or leave it out")
    if name in (None, device.type):
        name = device_for(device).default_target
    if isinstance(target := parse_target(str(name), torch.get_num_threads()), CudaTarget):
        return CudaTarget(
            target.chip, torch.cuda.get_device_properties(device).multi_processor_count, precision_settings()
        )
    if not target.runs_here:
        raise CompileError(f"this processor cannot run code for {target.name}; aicomp.lower can still show it")
    return target
