"""The processor's own clock, which compiled code reads as it goes from one kernel to the next."""

import ctypes
import time
from functools import cache

import llvmlite.binding as llvm

from aicomp.runtime.cpu import link

_READ = """
define i64 @ticks() {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}
"""
_CALIBRATION_SECONDS = 0.005  # A reading is good to about a microsecond.


@cache
def seconds_per_tick() -> float:
    library = link(llvm.JITLibraryBuilder().add_ir(_READ), "ticks")
    ticks = ctypes.PYFUNCTYPE(ctypes.c_int64)(library["ticks"])

    def reading() -> tuple[float, int]:
        """Of several, the one that was least interrupted."""
        tries = [(time.perf_counter(), ticks(), time.perf_counter()) for _ in range(5)]
        return min(tries, key=lambda taken: taken[2] - taken[0])[:2]

    start, first = reading()
    time.sleep(_CALIBRATION_SECONDS)
    end, last = reading()
    return (end - start) / max(last - first, 1)
