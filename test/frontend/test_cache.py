"""The disk cache skips capture, is never stale, and costs only a compilation when something is wrong with it."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend import cache

SCRIPT = """
import sys, torch, aicomp

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * {scale}

model, x = Model(4, 2), torch.randn(3, 4)
fast = aicomp.compile(model, fallback=False)
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
print(aicomp.explain(fast).history[0].from_cache, bool({{"torch._dynamo", "mlir"}} & set(sys.modules)))
"""


def test_new_process_skips_capture_until_the_source_changes(tmp_path):
    def run(scale):
        (script := tmp_path / "script.py").write_text(SCRIPT.format(scale=scale))
        return subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout.split()

    assert [run(2), run(2), run(3)] == [["False", "True"], ["True", "False"], ["False", "True"]]


@pytest.fixture
def is_cached(same):
    def check(width=2, **options):
        model, x = nn.Linear(4, width), torch.randn(3, 4)
        fast = aicomp.compile(model, **options)
        same(fast(x), model(x))
        return aicomp.explain(fast).history[0].from_cache

    return check


def test_options_and_versions_are_kept_apart(is_cached, monkeypatch):
    assert [is_cached(), is_cached(), is_cached(disable=["prefetch"])] == [False, True, False]
    assert not is_cached(winograd=True)
    monkeypatch.setattr(cache, "_versions", lambda: ("another",))
    assert not is_cached()


def test_another_processor(is_cached, monkeypatch):
    from dataclasses import replace

    from aicomp.frontend import devices

    is_cached()
    original = devices.target_for
    monkeypatch.setattr(devices, "target_for", lambda *args: replace(original(*args), l2_bytes=12345 * 64))
    assert not is_cached()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-40] + b"x" + data[-39:]], ids=["empty", "byte"]
)
def test_damaged_entries(is_cached, damage):
    is_cached()
    for path in cache.folder().iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [is_cached(), is_cached()] == [False, True]


def test_entries_are_private(is_cached):
    is_cached()
    paths = list(cache.folder().iterdir())
    assert all(path.stat().st_mode & 0o077 == 0 for path in [cache.folder(), *paths])
    for path in paths:
        path.chmod(0o666)
    assert not is_cached()


def test_folder_that_cannot_be_written(is_cached, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AICOMP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [is_cached(), is_cached()] == [False, False]


def test_full_disk_leaves_nothing_behind(is_cached, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert not is_cached()
    assert list(cache.folder().iterdir()) == []


def test_size_is_bounded_and_other_files_are_left(monkeypatch):
    monkeypatch.setenv("AICOMP_CACHE_MEGABYTES", "0.25")
    cache.folder().mkdir()
    (notes := cache.folder() / "notes.txt").write_bytes(bytes(2**20))
    for number in range(5):
        cache.write(f"key{number}", bytes([number]) * 100_000)
        for path in cache.folder().glob(f"key{number}*"):
            os.utime(path, (number, number))
    assert [len(list(cache.read(f"key{number}"))) for number in range(5)] == [0, 0, 0, 1, 1]
    assert notes.exists()


def test_function_that_dynamo_does_not_trace_is_not_cached(same):
    x = torch.randn(3)
    for scale in (2, 3):
        hidden = torch.compiler.allow_in_graph((lambda factor: lambda x: x * factor)(scale))
        same(aicomp.compile(lambda x, hidden=hidden: hidden(x) + 1)(x), x * scale + 1)
