"""Saving a compiled model, and running it without PyTorch."""

import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import aicomp
from aicomp.runtime.saved_file import FORMAT, checksum

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(model, path, *calls, **options):
    fast = aicomp.compile(model, **options)
    for arguments in calls:
        fast(*arguments)
    aicomp.save(fast, path)
    return aicomp.load(path)


def same(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A model with folded weights and symbolic sizes, and its file."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)
    model, path = nn.Sequential(*layers).eval(), tmp_path_factory.mktemp("a folder") / "a network.aicomp"
    with torch.no_grad():
        model[1].running_mean.normal_()
        saved(model, path, (torch.randn(2, 3, 40, 40),), (torch.randn(3, 3, 40, 36),), winograd=True)
    return model, path


def rewritten(path, new_path, change):
    """A sound file with another manifest or format."""
    with safetensors.safe_open(path, "np") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(path)
    manifest = json.loads(metadata["aicomp.manifest"])
    change(metadata, manifest)
    text = metadata["aicomp.manifest"] = json.dumps(manifest)
    metadata["aicomp.checksum"] = checksum(text, [tensors[name].tobytes() for name in sorted(tensors)])
    safetensors.numpy.save_file(tensors, new_path, metadata)
    return new_path


@pytest.mark.slow
def test_sizes_that_varied_may_be_any(network):
    model, path = network
    loaded = aicomp.load(path)
    for shape in [(2, 3, 40, 40), (5, 3, 40, 21)]:
        x = torch.randn(shape)
        same(loaded(x.numpy()), model(x))
    same(loaded(input=x.flip(0).contiguous(memory_format=torch.channels_last)), model(x.flip(0)))


def test_an_infinity_spreads_no_further_than_in_eager(network):
    model, path = network
    x = torch.randn(2, 3, 40, 40)
    x[0, 1, 7, 9] = torch.inf
    same(aicomp.load(path)(x), model(x))


def test_it_runs_on_several_threads_without_torch_or_mlir(network, tmp_path):
    model, path = network
    x = torch.randn(4, 3, 40, 50)
    np.save(tmp_path / "x.npy", x.numpy())
    script = """if True:
        import sys
        sys.modules.update(torch=None, mlir=None, sympy=None)
        import aicomp, numpy, os
        from concurrent.futures import ThreadPoolExecutor
        model, x = aicomp.load(sys.argv[1], threads=3), numpy.load("x.npy")
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(model, [x] * 60)
        assert all((other == first).all() for other in others)
        if not os.fork():  # The threads that linger are not in the child.
            os._exit(int((model(x) != first).any()))
        assert os.wait()[1] == 0
        numpy.save("y.npy", model(x))
    """
    environment = os.environ | {"PYTHONPATH": str(Path(aicomp.__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=tmp_path, env=environment)
    same(np.load(tmp_path / "y.npy"), model(x))


def test_calls_from_several_threads(network):
    model, path = network
    loaded, inputs = aicomp.load(path), [torch.randn(2 + n % 3, 3, 40, 12) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(loaded, inputs), strict=True):
            same(result, model(x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([np.ones((2, 3, 41, 40), np.float32)], ValueError, r"no code for \(input: float32\[2, 3, 41, 40\]\)"),
        ([np.ones((1, 3, 40, 2), np.float32)], ValueError, r"It takes:\n  \(input: float32\[2, 3, 40, 40\]\)"),
        ([np.ones((2, 3, 40, 40))], ValueError, r"no code for \(input: float64"),
        ([np.ones((2, 3, 40, 40), ">f4")], ValueError, "no code for"),
        ([], ValueError, r"no code for \(\)"),
        ([[1.0]], TypeError, "input must be a NumPy array or a DLPack tensor"),
    ],
)
def test_wrong_arguments(network, arguments, error, message):
    with pytest.raises(error, match=message):
        aicomp.load(network[1])(*arguments)


def test_keywords_constants_and_nested_results(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.scale = nn.Embedding(9, 4), torch.randn(4, 9).T[:, 1]

        def forward(self, ids, mask=None, power=1):
            scores = self.table(ids) @ self.table.weight.T * self.scale + torch.tensor([1.0])
            return {"scores": (scores**power).transpose(0, 1), "rest": (ids, None, [scores.argmax(-1) * mask])}

    model, ids, mask = Tied().eval(), torch.randint(0, 9, (2, 5)), torch.rand(2, 5) > 0.5
    fast = aicomp.compile(model)
    fast(ids, power=2, mask=mask)
    aicomp.save(fast, tmp_path / "tied")
    loaded, expected = aicomp.load(tmp_path / "tied"), model(ids, mask, 2)
    result = loaded(ids.numpy(), mask.numpy(), power=2)
    same(result["scores"], expected["scores"])
    same(result["rest"][0], ids)
    same(result["rest"][2][0], expected["rest"][2][0])
    assert result["rest"][1] is None
    with pytest.raises(ValueError, match="power=3"):
        loaded(ids, mask, 3)
    with pytest.raises(IndexError):
        loaded(ids + 9, mask, 2)


def test_a_branch_on_a_size_is_a_condition(tmp_path):
    def branching(x):
        return x * 2 if len(x) % 2 else x[1:].cumsum(0)

    loaded = saved(branching, tmp_path / "f", (torch.ones(3),), (torch.ones(5),))
    same(loaded(torch.arange(9.0)), torch.arange(9.0) * 2)
    with pytest.raises(ValueError, match="no code"):
        loaded(torch.ones(6))


def test_the_weights_are_those_at_the_time_of_saving(tmp_path):
    model, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    fast = aicomp.compile(model)
    fast(x)
    model.weight.data.mul_(3)
    aicomp.save(fast, tmp_path / "m")
    loaded, expected = aicomp.load(tmp_path / "m"), model(x)
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "m")["weight"], model.weight.numpy())
    model.weight.zero_()
    (tmp_path / "m").write_bytes(b"")
    same(loaded(x), expected)


def test_a_schedule_is_kept(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 32)).eval(), torch.randn(24, 64)
    tiles = lambda fast: [kernel.schedule for kernel in aicomp.explain(fast, x).kernels]
    offered = re.findall(
        r'"(tile 0 of [^"]*)" = \[array<.*?>, array<i64: (.*?)>', aicomp.lower(model, (x,), schedule={})
    )
    schedule = {key: json.loads(f"[{tile}]") for key, tile in offered}
    loaded = saved(model, tmp_path / "m", (x,), schedule=schedule)
    assert tiles(loaded) == tiles(aicomp.compile(model, schedule=schedule)) != tiles(aicomp.compile(model))
    same(loaded(x), model(x))


def test_a_tuned_schedule_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("aicomp.tuning._time_ratio", lambda trial, best: 0.5)  # Every trial wins.
    monkeypatch.setattr("aicomp.tuning._helpful", lambda changes, best, trial: changes)
    fast, x = aicomp.compile(nn.Linear(64, 256).eval(), tune=1), torch.randn(24, 64)
    fast(x)
    aicomp.save(fast, tmp_path / "m")
    ours, theirs = (aicomp.explain(model, x).kernels for model in (aicomp.load(tmp_path / "m"), fast))
    assert [kernel.schedule for kernel in ours] == [kernel.schedule for kernel in theirs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"weights": "int8"}, 0.3),
        pytest.param({"weights": "int4"}, 0.22, marks=pytest.mark.slow),
        pytest.param({"activations": "int8"}, 0.3, marks=pytest.mark.slow),
    ],
)
def test_quantised_weights_are_stored_small(tmp_path, options, share):
    model = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 512)).eval()
    fast, calls = aicomp.compile(model, **options), [torch.randint(300, (length,)) for length in (5, 7)]
    expected = [fast(ids) for ids in calls]
    aicomp.save(fast, tmp_path / "m")
    stored = [array for name, array in safetensors.torch.load_file(tmp_path / "m").items() if ".code." not in name]
    assert sum(array.nbytes for array in stored) < share * sum(weight.nbytes for weight in model.parameters())
    for ids, result in zip(calls, expected, strict=True):
        same(aicomp.load(tmp_path / "m")(ids), result)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(4.0))

    def forward(self, cache, position, row):
        cache.index_copy_(0, position, row[None] + self.total.add_(row))
        return cache.sum(0), self.total


def test_arguments_and_buffers_are_written_to(tmp_path):
    arguments = torch.zeros(6, 4), torch.tensor([2]), torch.ones(4)
    loaded, eager = saved(model := Stateful().eval(), tmp_path / "m", arguments), Stateful()
    eager.load_state_dict(model.state_dict())
    for ours in (np.zeros((6, 4), np.float32), np.zeros((4, 6), np.float32).T, torch.zeros(6, 4)):
        theirs, rest = torch.zeros(6, 4), (torch.tensor([3]), torch.randn(4))
        for actual, expected in zip(loaded(ours, *rest), eager(theirs, *rest), strict=True):
            same(actual, expected)
        same(np.asarray(ours), theirs)
    with pytest.raises(IndexError):
        loaded(ours, torch.tensor([6]), torch.ones(4))
    same(loaded(ours, *rest)[1], eager(theirs, *rest)[1])
    with pytest.raises(ValueError, match="cache, which must not share memory with row"):
        loaded(ours, rest[0], ours[0])
    with pytest.raises(ValueError, match="cache, which is read-only"):
        loaded(np.broadcast_to(np.float32(0), (6, 4)), *rest)


def test_branches_and_loops(tmp_path):
    def settle(x):
        def step(count, x):
            return count + 1, torch.cond(x.sum() > 0, lambda x: x / 2, lambda x: x / -3, (x,))

        count, rest = torch.while_loop(lambda count, x: x.abs().max() > 0.01, step, (torch.tensor(0), x))
        x.copy_(rest)
        return count

    loaded, ours = saved(settle, tmp_path / "m", (torch.ones(5),)), -np.arange(5, dtype=np.float32)
    assert loaded(ours) == 9
    same(ours, torch.arange(5) / 3 / 2**8)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.digamma(), r"needs PyTorch for aten\.digamma"),
        (lambda x: x + torch.rand(3), r"needs PyTorch for aten\.rand"),
        (lambda x: x + 1 if x.sum() > 0 else x, "needs PyTorch"),
        (lambda x: x.bfloat16(), "NumPy has no bfloat16"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(tmp_path, function, message):
    (path := tmp_path / "m").write_text("old")
    with pytest.raises(aicomp.UnsupportedError, match=message):
        saved(function, path, (torch.ones(3),))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_saving_needs_a_compiled_model_that_was_called_and_a_folder(tmp_path):
    with pytest.raises(TypeError, match="not a plain ReLU"):
        aicomp.save(nn.ReLU(), tmp_path / "m")
    with pytest.raises(ValueError, match="call the compiled model first"):
        aicomp.save(aicomp.compile(nn.ReLU()), tmp_path / "m")
    with pytest.raises(FileNotFoundError, match="missing/m"):
        saved(nn.ReLU(), tmp_path / "missing" / "m", (torch.ones(3),))


def test_damage_anywhere_is_noticed(network, tmp_path):
    data = network[1].read_bytes()
    manifest = data.index(b"conditions")
    flipped = [
        data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (3, manifest, len(data) // 2, len(data) - 1)
    ]
    for damaged in [b"", b"text", data[:100], data[:-1], *flipped]:
        (tmp_path / "m").write_bytes(damaged)
        with pytest.raises(aicomp.LoadError, match="damaged"):
            aicomp.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _: metadata.update({"aicomp.format": str(FORMAT + 1)}), "upgrade aicomp"),
        (lambda _, manifest: manifest["processor"].update(system="riscv64 Linux"), "code for riscv64 Linux"),
        (lambda _, manifest: manifest["processor"].update(features=["avx9"]), "which lacks avx9"),
        (lambda _, manifest: manifest["processor"].update(features=None, name="i386"), "code for i386"),
    ],
)
def test_a_file_for_another_release_or_processor(network, tmp_path, change, message):
    with pytest.raises(aicomp.LoadError, match=message):
        aicomp.load(rewritten(network[1], tmp_path / "m", change))


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the files hold x86-64 code")
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_file_of_each_format_still_runs(version):
    x = np.arange(10, dtype=np.float32).reshape(5, 2)
    loaded, expected = aicomp.load(HERE / f"format-{version}.aicomp"), x @ [[1, 2, 3], [4, 5, 6]] + np.exp([0, 1, 2])
    np.testing.assert_allclose(loaded(x), expected, rtol=1e-6)
    np.testing.assert_allclose(loaded(x), expected * min(version, 2), rtol=1e-6)  # Since format 2, it counts its calls.


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), torch.arange(3.0)
        self.register_buffer("calls", torch.tensor(-2.0))

    def forward(self, x):
        return (x @ self.weight + self.bias.exp()) * self.calls.add_(1)


if __name__ == "__main__":  # Writes the file of a new format. One that has been released stays as it is.
    calls = [(torch.ones(rows, 2),) for rows in (2, 3)]
    saved(Counting().eval(), HERE / f"format-{FORMAT}.aicomp", *calls, target="cpu:x86-64")
