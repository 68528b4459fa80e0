"""Whole models give PTX that ptxas accepts, on the chip's own tensor cores."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import aicomp
from gpu.emulator.device import assemble

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]


@pytest.mark.parametrize(("chip", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_80", "mma.sync")])
@pytest.mark.parametrize("name", ["minilm", "resnet18"])
@pytest.mark.sampled(3)
def test_ptx_assembles(name, chip, instruction):
    model, inputs = WORKLOADS[name](1)
    inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)
    code = aicomp.lower(model.eval().to(torch.bfloat16), inputs, target=f"cuda:{chip}", stage="asm")
    assert instruction in code
    if (report := assemble(code.encode(), chip)) is None:
        pytest.skip("needs ptxas")
    assert "serialized" not in report
    assert not re.search(r"[1-9]\d* bytes spill", report)
