"""The `aicomp` command, on each kind of model."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import aicomp
import onnx
from aicomp.tools.cli import main

FACTORIES = """
import torch
def scaled(): return (lambda x, power, *, shift: {"y": x**power + shift, "n": x.argmax()}), {"x": torch.arange(3.0), "power": 2, "shift": torch.ones(3)}
def bare(): return torch.nn.Softmax(-1)
def nothing(): return 3
"""  # noqa: E501


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    (folder := tmp_path / "a folder").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("factories.py").write_text(FACTORIES)
    graph = "g (float[batch, 3] x, float[3] w) => (float[batch, 3] y) { z = Mul(x, w)  y = Relu(z) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), "m.onnx")
    np.save("x.npy", np.asfortranarray(np.arange(-3, 9, dtype=">f4").reshape(4, 3)))
    np.savez("w.npz", w=np.float32([1, 2, 3]))
    with torch.enable_grad():  # The command turns gradients off for its process.
        yield


def command(*words):
    assert main(words) == 0


def test_an_onnx_file_is_run_and_built_for_any_batch(capsys):
    expected = np.maximum(np.load("x.npy") * [1, 2, 3], 0)
    command("run", "m.onnx", "-i", "w.npz", "-i", "x.npy", "-o", "y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["y"], expected)
    command("build", "m.onnx", "-o", "the model")
    command("run", "the model", "-i", "x=x.npy", "-i", "w.npz", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    for batch in (1, 20):
        command("run", "the model", "--size", f"batch={batch}")
        assert f"output: float32[{batch}, 3]" in capsys.readouterr().out
    command("explain", "the model")
    assert "1 kernel, 0 fallbacks" in capsys.readouterr().out


def test_a_factory_with_keywords_and_constants(capsys):
    command("run", "factories:scaled")
    assert "y: float32[3]\n[1. 2. 5.]\nn: int64[]\n2" in capsys.readouterr().out
    shutil.copy("factories.py", "torch.v2 é.PY")
    command("explain", "torch.v2 é.PY:bare", "-i", "float32[n,7]", "--size", "n=5")
    assert "aten._softmax -> float32[5, 7]" in capsys.readouterr().out


def test_a_pt2_file_keeps_its_dynamic_size():
    model, x = nn.Linear(3, 2).eval(), torch.randn(4, 3)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), "m.pt2")
    command("build", "m.pt2", "-o", "m.aicomp")
    for rows in (x[:1], x[:3]):
        np.testing.assert_allclose(aicomp.load("m.aicomp")(rows), model(rows).detach(), atol=1e-6)


def test_bench_times_each_engine_and_fails_a_wrong_one(capsys, monkeypatch):
    monkeypatch.setattr("aicomp.tools.racing.block_median_ms", lambda run, wait: 2.0)
    command("bench", "m.onnx", "--engines", "aicomp,eager", "--json")
    assert [cell["ms"] for cell in json.loads(capsys.readouterr().out).values()] == [2, 2]
    monkeypatch.setattr("aicomp.tools.engines.compiled", lambda model, inputs: lambda: inputs[0])
    assert main(["bench", "factories:bare", "-i", "float32[9]", "--engines", "aicomp,eager"]) == 1
    assert "failed: relative error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run missing.onnx", "No such file or directory: 'missing.onnx'"),
        ("run missing.aicomp", "No such file or directory: 'missing.aicomp'"),
        ("run x.npy", "x.npy is not a valid ONNX model"),
        ("run nowhere:f", "there is no module 'nowhere'"),
        ("run factories:other", "factories has no function 'other'"),
        ("run factories:nothing", "must return a model"),
        ("run factories:bare", "the model has no example inputs"),
        ("run m.onnx -i m.onnx", "m.onnx is not an array of numbers"),
        ("run m.onnx -i q=x.npy", "'q' is no input: the model takes x: float32[batch, 3], w: float32[3]"),
        ("run m.onnx -i x.npy -i x.npy -i x.npy", "too many inputs"),
        ("run m.onnx -i float64[2,3]", "the input 'x' must be torch.float32['batch', 3]"),
        ("run m.onnx -i real[2]", "there is no type 'real'"),
        ("run m.onnx --size rows=2", "there is no size named 'rows': the inputs have batch"),
        ("run factories:scaled -o y.npy", "the model gives y, n: name an .npz file"),
        ("bench m.onnx --engines other", "there is no engine 'other'"),
        ("build m.onnx -o m.o --target cpu:z80", "unknown target"),
    ],
)
def test_mistakes_are_named(capsys, words, message):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "emulator"),
    [
        ([], []),
        pytest.param(
            ["TARGET=cpu:neoverse-n1", "CC=aarch64-linux-gnu-gcc", "LDFLAGS=-static"],
            ["qemu-aarch64"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_c_example(settings, emulator):
    if emulator and not all(map(shutil.which, [*emulator, "aarch64-linux-gnu-gcc"])):
        pytest.skip("it needs qemu-user and gcc-aarch64-linux-gnu")
    shutil.copytree(Path(__file__).parents[2] / "examples" / "c", "c")
    options = {"cwd": "c", "text": True, "env": os.environ | {"PYTHONPATH": str(Path(aicomp.__file__).parents[1])}}
    strict = "CFLAGS=-std=c11 -pedantic -Wall -Wextra -Werror"
    subprocess.check_output(
        ["make", "-B", f"AICOMP={shlex.quote(sys.executable)} -m aicomp", strict, *settings], **options
    )
    printed = [
        subprocess.check_output(run, **options) for run in ([*emulator, "./classify"], [sys.executable, "model.py"])
    ]
    np.testing.assert_allclose(*[np.float32(text.split()) for text in printed], atol=3e-5)
