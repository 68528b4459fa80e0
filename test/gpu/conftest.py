"""These tests run on the GPU where there is one, and otherwise in the emulator."""

import copy
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import aicomp
from aicomp.frontend import devices
from aicomp.target import CudaTarget
from gpu.emulator.device import assemble, emulated

ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-21, torch.float64: 2**-48}


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path))
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aicomp.FallbackWarning)
        yield


def _moved(value, change):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value)._apply(change)
    return tree_map_only(torch.Tensor, change, value)


def _to_gpu(tensor):
    """With its strides and its place in its storage."""
    storage = tensor.untyped_storage().cuda()
    return tensor.new_empty(0, device="cuda").set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _compare(actual, exact, rounding):
    if not actual.is_floating_point():
        return torch.testing.assert_close(actual.cpu(), exact, rtol=0, atol=0)
    limit, finite = 3 * (rounding or ROUNDING[actual.dtype]), exact[exact.isfinite()]
    scale = float(finite.abs().max()) if finite.numel() else 0
    return torch.testing.assert_close(
        actual.cpu().double(), exact.double(), rtol=limit, atol=limit * scale, equal_nan=True
    )


@pytest.fixture
def matches(monkeypatch):
    """Compiles a function for a chip, and compares it with eager in float64. Gives each kernel's schedule."""

    def check(function, *calls, chip="sm_90a", multiprocessors=132, tf32=(), rounding=None, **options):
        target = CudaTarget(chip, multiprocessors, tf32)

        def run(change):
            fast = aicomp.compile(_moved(function, change), fallback=False, **options)
            results = [tree_leaves(fast(*_moved(arguments, change))) for arguments in calls]
            return results, [kernel.schedule for kernel in aicomp.explain(fast).kernels]

        if torch.cuda.is_available():
            if chip == "sm_90a" and torch.cuda.get_device_capability() != (9, 0):
                pytest.skip("needs a Hopper GPU")
            monkeypatch.setattr(devices, "target_for", lambda *_: target)
            results, schedules = run(_to_gpu)
        else:
            with emulated(target) as programs:
                results, schedules = run(lambda tensor: tensor)
            for program in programs:
                assert all(each["shared_bytes"] <= target.shared_bytes for each in program.launch["functions"].values())
                assert "wgmma.mma_async instructions are serialized" not in (assemble(program.code, chip) or "")
        widen = lambda tensor: tensor.double() if tensor.is_floating_point() else tensor
        for actuals, arguments in zip(results, calls, strict=True):
            for actual, exact in zip(
                actuals, tree_leaves(_moved(function, widen)(*_moved(arguments, widen))), strict=True
            ):
                _compare(actual, exact, rounding)
        return schedules

    return check
