"""Tells PyTorch's profiler of the kernels inside each call, with the times that the code itself noted."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from aicomp.errors import UnsupportedError
from aicomp.runtime.clock import seconds_per_tick
from aicomp.runtime.cpu import watching_kernels
from aicomp.runtime.program import Kernel

# reportBackendEventToActiveKinetoProfiler(start_us, end_us, handle, scope, name, backend), which Python lacks.
_REPORT = (
    "_ZN5torch8autograd8profiler40reportBackendEventToActiveKinetoProfilerElllN2at11RecordScopeE"
    "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESB_"
)
_USER_SCOPE = 7


class _String(ctypes.Structure):
    """A std::string of libstdc++, to be read only."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2))


@contextmanager
def profile_kernels() -> Iterator[None]:
    """Within it, `torch.profiler` lists each CPU kernel by name, at the time that it ran. No code is changed."""
    report, microseconds = _reporter(), 1e6 * seconds_per_tick()

    def announce(kernels: Sequence[Kernel], ticks: Sequence[int]) -> None:
        start = time.time_ns() / 1e3 - sum(ticks) * microseconds
        for kernel, spent in zip(kernels, ticks, strict=True) if torch._C._autograd._profiler_enabled() else ():
            if spent:
                operations = ", ".join(name.removeprefix("aten.") for name in kernel.operations)
                report(
                    round(start), round(start := start + spent * microseconds), f"aicomp::{kernel.name} ({operations})"
                )

    with watching_kernels(announce):
        yield


@cache
def _reporter() -> Callable[[int, int, str], None]:
    try:
        function = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))[_REPORT]
    except (OSError, AttributeError):
        raise UnsupportedError("this build of PyTorch cannot be told of kernels: use aicomp.explain") from None
    function.argtypes = (*[ctypes.c_int64] * 3, ctypes.c_uint8, *[ctypes.POINTER(_String)] * 2)
    function.restype = None

    def report(start: int, end: int, name: str) -> None:
        texts = [_String(text, len(text)) for text in (name.encode(errors="replace"), b"aicomp")]
        function(start, end, -1, _USER_SCOPE, *texts)

    return report
