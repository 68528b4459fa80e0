"""The text of each stage holds all that the next one needs."""

import itertools
import re

import pytest
import torch
from torch import nn

import aicomp
from aicomp.passes.cpu.pipeline import STAGES
from aicomp.tools import opt as command

TARGET = "cpu:znver3"


def model():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5), nn.Softmax(1))


@pytest.fixture
def opt(tmp_path):
    def run(text, *flags):
        source, result = tmp_path / "source.mlir", tmp_path / "result.mlir"
        source.write_text(text, encoding="utf-8")
        assert command.main([str(source), "-o", str(result), *flags]) == 0
        return result.read_text(encoding="utf-8")

    return run


@pytest.fixture(scope="module", params=["static", "symbolic"])
def texts(request):
    x = torch.randn(6, 3, 4, 4)
    if request.param == "symbolic":
        torch._dynamo.mark_dynamic(x, 0)
    texts = {stage: aicomp.lower(model(), (x,), TARGET, stage) for stage in STAGES}
    assert ("tensor<?x" in texts["graph"]) == (request.param == "symbolic")
    return texts


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_verifies_and_reads_back_unchanged(opt, texts, stage):
    assert opt(texts[stage]) == texts[stage]


@pytest.mark.parametrize(("before", "after"), list(itertools.pairwise(STAGES)))
def test_compilation_resumes_from_text(opt, texts, before, after):
    assert opt(texts[before], f"--cpu-{before}-to-{after}") == texts[after]


def test_a_dump_holds_each_pass_and_replays(opt, tmp_path, monkeypatch):
    monkeypatch.setenv("AICOMP_DUMP_DIR", str(root := tmp_path / "a new folder"))
    aicomp.compile(lambda x: (x @ x.T).exp() - 3, fallback=False)(torch.randn(5, 7))
    (folder,) = root.iterdir()
    files = sorted(folder.iterdir())
    names = [step.name if step.summary else "upstream" for steps in STAGES.values() for step in steps]
    assert [file.stem.partition("-")[2] for file in files] == ["input", *names]
    assert "test_stages.py" in files[0].read_text(encoding="utf-8")

    before, after = [file.read_text(encoding="utf-8") for file in files[names.index("fuse-kernels") :][:2]]
    assert opt(before, "--fuse-kernels") == opt(after) != opt(before)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cpu:neoverse-n1", r"fmla\s+v\d+\.4s"),
        ("cpu:znver3", r"vfmadd\d+ps\s.*%ymm"),
        ("cpu:znver4", r"vfmadd\d+ps\s.*%zmm"),
        ("cpu:sapphirerapids", r"vfmadd\d+ps\s.*%zmm"),
    ],
)
def test_a_matmul_uses_the_widest_fused_multiply_add(target, instruction):
    assembly = aicomp.lower(nn.Linear(64, 64), (torch.randn(48, 64),), target, "asm")
    assert len(re.findall(instruction, assembly)) >= 8  # Fewer accumulators could not hide the latency.
    assert ("zmm" in assembly) == ("zmm" in instruction)
