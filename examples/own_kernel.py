"""Gives a custom operator a kernel in C, which compiled code then calls between its own. It needs a C compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

import aicomp


@torch.library.custom_op("example::moving_average", mutates_args=())
def moving_average(x: torch.Tensor, decay: float) -> torch.Tensor:
    averages = [torch.zeros(len(x))]
    for column in x.T:
        averages.append(decay * averages[-1] + (1 - decay) * column)
    return torch.stack(averages[1:], 1)


@moving_average.register_fake
def _(x: torch.Tensor, decay: float) -> torch.Tensor:
    return x.new_empty(x.shape)


def surprise(x: torch.Tensor) -> torch.Tensor:
    return (x - moving_average(x.abs(), 0.9)).square().mean(1)


with tempfile.TemporaryDirectory() as folder:
    headers, source = Path(torch.__file__).with_name("include"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I", headers, source, "-o", f"{folder}/mine.so"], check=True)
    library = ctypes.CDLL(f"{folder}/mine.so")
aicomp.register_kernel(moving_average, library.moving_average, parallel=True)

fast, x = aicomp.compile(surprise, fallback=False), torch.randn(64, 500)
aicomp.check(fast, x)  # The kernel agrees with the operator's definition above.
print(aicomp.explain(fast))
