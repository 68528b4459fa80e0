import pytest
import torch
from torch import nn

import aicomp
from aicomp.target import CudaTarget
from gpu.emulator.device import assemble, emulated


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("weights", "dtype", "rows", "chip", "generator"),
    [
        ("int8", torch.bfloat16, 1, "sm_90a", "rows"),
        ("int4", torch.float16, 1, "sm_80", "rows"),
        ("int4", torch.bfloat16, 20, "sm_90a", "warp_product"),
        ("int8", torch.float32, 20, "sm_80", "warp_product"),
    ],
)
def test_weights_are_unpacked_in_the_kernel(weights, dtype, rows, chip, generator):
    layer, x = nn.Linear(250, 40).to(dtype).eval(), torch.randn(rows, 250).to(dtype)
    expected = aicomp.compile(layer, weights=weights)(x)
    with emulated(CudaTarget(chip)) as programs:
        fast = aicomp.compile(layer, weights=weights, fallback=False)
        torch.testing.assert_close(fast(x), expected, rtol=0.02, atol=0.02)
        assert aicomp.explain(fast).kernels[-1].schedule.startswith(generator)
    (program,) = programs
    assemble(program.code, chip)
    assert program.prepared_bytes < 1.2 * layer.weight.numel()
