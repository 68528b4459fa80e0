"""aicomp-opt as a command. The lit files beside this one test its passes and diagnostics."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import aicomp

MODULE = """// A comment, with a µ in it.
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "graph.unary"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
"""


def opt(*arguments, text=""):
    command = [sys.executable, "-m", "aicomp.tools.opt", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(aicomp.__file__).parent.parent)}
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", env=environment)
    assert "Traceback" not in result.stderr
    return result


def test_help_lists_passes_and_pipelines():
    words = opt("--help").stdout.split()
    assert {"--graph-cse", "--tile-and-vectorize", "--cpu-affine", "--cuda-gpu"} <= set(words)


def test_each_stage_reads_back_and_leads_to_the_next():
    model, inputs = nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.Softmax(1)), (torch.ones(5, 8),)
    texts = {stage: aicomp.lower(model, inputs, stage=stage) for stage in ("graph", "linalg", "affine", "llvm")}
    assert opt("--split-input-file", text="// -----\n".join(texts.values())).stdout == "// -----\n".join(texts.values())
    for source, flag in (("graph", "--cpu-affine"), ("linalg", "--cpu-linalg-to-affine")):
        assert opt(flag, text=texts[source]).stdout == texts["affine"]


def test_a_file_from_windows_reads_like_any_other(tmp_path):
    (path := tmp_path / "a module.mlir").write_bytes(f"{MODULE}// -----\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert opt(path, "--split-input-file").stdout == opt("--split-input-file", text=f"{MODULE}// -----\n").stdout != ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.mlir"], "No such file or directory: 'missing.mlir'"),
        (["--graphcse"], "there is no pass or option 'graphcse': did you mean 'graph-cse'?"),
        (["--pass-pipeline=func.func(graph-cse)"], "graph-cse runs on the whole module"),
        (["--pass-pipeline=builtin.module(cse"], "brackets"),
        (["--canonicalize=speed=1"], "no such option speed"),
        (["--target=gpu"], "unknown target 'gpu'"),
        (["--disable=everything"], "cannot disable 'everything'"),
        (["--outline-kernels"], "<stdin>:3:8: error: 'graph.unary' op is in no kernel"),
        (["-o", "missing/out.mlir"], "No such file or directory"),
    ],
)
def test_mistakes_are_named(arguments, message):
    result = opt(*arguments, text=MODULE)
    assert result.returncode == 1
    assert message in result.stderr


def test_a_failure_leaves_the_output_file_alone(tmp_path):
    (path := tmp_path / "module.mlir").write_text(broken := MODULE.replace("exp", "nothing"), encoding="utf-8")
    assert opt(path, "-o", path).returncode == 1
    assert path.read_text(encoding="utf-8") == broken
