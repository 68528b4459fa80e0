"""`pytest -p gpu.emulator.plugin test/operators` runs any tests through the CUDA back end, in the emulator."""

import pytest

from aicomp.target import CudaTarget
from gpu.emulator.device import assemble, emulated


@pytest.fixture(autouse=True)
def _in_the_emulator():
    with emulated(CudaTarget("sm_90a")) as programs:
        yield
    for program in programs:
        assemble(program.code, "sm_90a")
