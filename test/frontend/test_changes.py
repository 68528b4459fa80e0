"""Whatever changes between two calls takes effect at the second."""

import ctypes
import gc
import multiprocessing
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend import checksums, pages, snapshot, weights
from aicomp.frontend.launch import Launcher


@pytest.fixture(params=["snapshot", "no snapshot"])
def _either_check(request, monkeypatch):
    if request.param == "no snapshot":
        monkeypatch.setattr(snapshot, "_experiment", lambda: (False, False))


def convolution():
    return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3)).eval()


def through_its_address(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def doubled(model):
    return {name: value * 2 for name, value in model.state_dict().items()}


WEIGHT_CHANGES = [
    lambda model: model[0].weight.mul_(2),
    lambda model: model[0].weight.data.add_(1),
    lambda model: model[1].running_mean.fill_(3),
    lambda model: model[3].weight.data[0].zero_(),
    lambda model: setattr(model[0].weight, "data", torch.randn(2, 2, 3, 3)),
    lambda model: setattr(model[3], "bias", nn.Parameter(torch.randn(3))),
    lambda model: model.load_state_dict(doubled(model)),
    lambda model: model.load_state_dict(doubled(model), assign=True),
    lambda model: model[0].weight.detach().numpy().fill(0.5),
    lambda model: torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(2, 2, 3, 3))),
    lambda model: model.share_memory(),
    lambda model: model[0].weight.data.neg_(),
]


@pytest.mark.usefixtures("_either_check")
def test_weights_change_without_new_code(same, code_requests):
    x = torch.randn(1, 2, 2, 2)
    for changes in [*([change] for change in WEIGHT_CHANGES), WEIGHT_CHANGES]:
        fast = aicomp.compile(model := convolution(), fallback=False)
        fast(x), fast(x)
        for change in changes:
            change(model)
            same((fast(x), fast(x)), (model(x),) * 2)
        assert aicomp.explain(fast).compilations == 1
    assert len(code_requests) == 1


@pytest.mark.parametrize("alias", ["numpy", "dlpack", "from_numpy", "address"])
def test_write_through_an_earlier_alias(same, alias):
    model, x = convolution(), torch.randn(1, 2, 2, 2)
    weight = model[0].weight
    if alias == "from_numpy":
        weight.data = torch.from_numpy(array := np.ones((2, 2, 3, 3), np.float32))
    elif alias == "address":
        array = through_its_address(weight)
    else:
        array = weight.detach().numpy() if alias == "numpy" else np.from_dlpack(weight.detach())
    fast = aicomp.compile(model, fallback=False)
    for _ in range(3):
        fast(x), fast(x)
        array += 1
        same(fast(x), model(x))


needs_pages = pytest.mark.skipif(pages._descriptors() is None, reason="this system does not track writes to pages")


@pytest.mark.usefixtures("_either_check")
@pytest.mark.parametrize(("channels", "in_sandbox"), [(8, False), (64, False), (64, True), (200, True)])
def test_one_element_changes_through_an_earlier_address(same, channels, in_sandbox, monkeypatch):
    if in_sandbox:
        monkeypatch.setattr(pages, "_descriptors", lambda: None)
    model, x = nn.Conv2d(channels, channels, 3), torch.randn(1, channels, 4, 4)
    array, first, second = through_its_address(model.weight), aicomp.compile(model), aicomp.compile(model)
    for place in (len(array) // 2, 5, len(array) // 2 + 1, -5, len(array) // 3):
        first(x), first(x), second(x), second(x)
        array[place] += 1
        same((first(x), second(x)), (F.conv2d(x, torch.tensor(array).view_as(model.weight), model.bias),) * 2)


@pytest.mark.parametrize("count", [4096, 5000, 30_000, 300_001])
def test_every_part_of_shared_memory_is_watched(count):
    array = np.arange(count, dtype=np.float32)
    watch = weights.Watch([weight := torch.from_numpy(array)])
    for place in [*range(0, count - 1, 509), count - 2]:
        for holds in (False, True):  # Two neighbours change places, and back.
            array[[place, place + 1]] = array[[place + 1, place]]
            assert watch.holds([weight]) == holds


def test_trusted_addresses_spare_the_checksums_but_not_shared_memory(same, monkeypatch):
    monkeypatch.setattr(pages, "_descriptors", lambda: None)
    model, x, sums = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 4, 4), []
    compute = checksums.Checksums._compute
    monkeypatch.setattr(checksums.Checksums, "_compute", lambda self: sums.append(None) or compute(self))
    fast = aicomp.compile(model, trust_addresses=True)
    for _ in range(2):
        model.weight.data.mul_(2)
        same((fast(x), fast(x)), (model(x),) * 2)
    assert not sums
    array = model.weight.detach().numpy()
    fast(x), fast(x)
    array[32] += 1
    same(fast(x), model(x))


@needs_pages
def test_protected_weights_can_be_read_into_and_forked(tmp_path):
    array = through_its_address(weight := torch.zeros(100_000))
    watch = weights.Watch([weight])

    def child():
        assert watch.holds([weight])
        array[50_000] = 1
        assert not watch.holds([weight])

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    assert watch.holds([weight])
    (tmp_path / "one").write_bytes(np.float32(1).tobytes())
    with open(tmp_path / "one", "rb", buffering=0) as file:
        assert file.readinto(array[60_000:]) == 4
    assert not watch.holds([weight])
    assert weights.Watch([weight]).holds([weight])


def test_weights_in_a_kept_state_dict_are_watched(same):
    model, x = convolution(), torch.randn(1, 2, 2, 2)
    fast, state = aicomp.compile(model), model.state_dict()
    fast(x)
    assert weights.Watch([model[0].weight]).is_complete
    state["0.weight"].add_(1)
    same(fast(x), model(x))


def test_two_compiled_models_watch_one_weight(same):
    model, x = convolution(), torch.randn(1, 2, 2, 2)
    first, second = aicomp.compile(model), aicomp.compile(model)
    for _ in range(4):
        first(x), second(x)
        model[0].weight.data.add_(1)
        same((first(x), second(x)), (model(x),) * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="mapped files are recognised through /proc")
def test_mapped_checkpoint_is_watched_and_left_alone(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(64)}, path := tmp_path / "model.safetensors")
    before, weight = path.read_bytes(), safetensors.torch.load_file(path)["weight"]
    watch = weights.Watch([weight])
    assert watch.is_complete
    assert watch.holds([weight])
    weight.data.add_(1)
    assert not watch.holds([weight])
    assert weight.tolist() == [2] * 64
    assert path.read_bytes() == before


SCALE = 2


def helper(x):
    return x * SCALE


def make_model():
    class Base(nn.Module):
        def finish(self, x):
            return x.neg()

    class Model(Base):
        power = 1

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
            self.settings, self.shifts, self.shift = types.SimpleNamespace(gain=2.0), [1], 1
            self.activations, self.root = [torch.Tensor.sin], np.sqrt(2)

        @property
        def offset(self):
            return self.shift + sum(self.shifts)

        def forward(self, x):
            x = helper(self.layers(x)) * self.settings.gain + self.offset
            return self.finish(x**self.power) * (3 if self.training else 1) + self.activations[0](x) / self.root

    return Model().eval()


def negate(layer, args, out):
    return -out


CODE_CHANGES = {
    "attribute": lambda model, patch: setattr(model, "shift", 5),
    "nested attribute": lambda model, patch: setattr(model.settings, "gain", -0.5),
    "tensor method": lambda model, patch: setattr(model, "activations", [torch.Tensor.cos]),
    "NumPy number": lambda model, patch: setattr(model, "root", np.sqrt(5)),
    "list": lambda model, patch: model.shifts.append(4),
    "list item": lambda model, patch: model.shifts.__setitem__(0, 4),
    "class attribute": lambda model, patch: setattr(type(model), "power", 2),
    "mode": lambda model, patch: model.train(),
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 7),
    "function": lambda model, patch: patch.setitem(globals(), "helper", lambda x: x - 4),
    "code": lambda model, patch: patch.setattr(helper, "__code__", (lambda x: x - 4).__code__),
    "library function": lambda model, patch: patch.setattr(F, "relu", lambda x, inplace: x.abs()),
    "library method": lambda model, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.abs()),
    "method of tensors": lambda model, patch: patch.setattr(torch.Tensor, "neg", lambda x: x.abs()),
    "inherited method": lambda model, patch: setattr(type(model).__base__, "finish", lambda self, x: x - 9),
    "new override": lambda model, patch: setattr(type(model), "finish", lambda self, x: x - 9),
    "instance method": lambda model, patch: setattr(model, "finish", lambda x: x - 9),
    "instance forward": lambda model, patch: setattr(model.layers[1], "forward", torch.abs),
    "property": lambda model, patch: setattr(type(model), "offset", property(lambda self: 8)),
    "layer": lambda model, patch: model.layers.__setitem__(1, nn.Tanh()),
    "new layer": lambda model, patch: model.layers.append(nn.Tanh()),
    "class": lambda model, patch: setattr(model.layers[1], "__class__", nn.Tanh),
    "strides": lambda model, patch: setattr(model.layers[0].weight, "data", model.layers[0].weight.data.t()),
    "hook": lambda model, patch: model.layers[0].register_forward_hook(negate),
    "outer hook": lambda model, patch: model.register_forward_pre_hook(lambda layer, args: (-args[0],)),
    "global hook": lambda model, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, negate),
}


@pytest.mark.parametrize("change", CODE_CHANGES)
def test_python_changes(same, monkeypatch, change):
    """Both in memory, and for a second model that finds the first one's code in the disk cache."""
    model, x = make_model(), torch.randn(3, 4)
    fast = aicomp.compile(model)
    before = fast(x), fast(x)
    twin = aicomp.compile(model)
    twin(x)
    assert aicomp.explain(twin).history[0].from_cache
    CODE_CHANGES[change](model, monkeypatch)
    expected = model(x)
    assert not torch.allclose(expected, before[0])
    same((aicomp.compile(model)(x), fast(x), twin(x)), (expected,) * 3)


def test_tied_weights_come_apart(same):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    fast = aicomp.compile(model)
    for weight in (model[0].weight, nn.Parameter(torch.randn(4, 4)), model[0].weight):
        model[1].weight = weight
        same((fast(x), fast(x)), (model(x),) * 2)


def test_numpy_array_changes(same):
    array, x = np.ones(3, np.float32), torch.randn(3)
    fast = aicomp.compile(lambda x: x * torch.from_numpy(array), fallback=False)
    for scale in (1, 2, 3):
        array.fill(scale)
        same(fast(x), x * scale)


def test_removed_hook_stops(same):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast, handle = aicomp.compile(model), model.register_forward_hook(negate)
    same(fast(x), model(x))
    handle.remove()
    same(fast(x), model(x))


def test_hook_collects_activations(same):
    model, x, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4), {}
    model[0].register_forward_hook(lambda layer, args, out: seen.update(out=out))
    fast = aicomp.compile(model)
    for scale in range(3):
        fast(x * scale)
        same(seen["out"], F.linear(x * scale, model[0].weight, model[0].bias))


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.level = self.level.lerp(x, 0.25)
        return x - self.level + self.calls


@pytest.mark.usefixtures("_either_check")
def test_state_that_changes_at_each_call_stays_warm(same, cold_calls):
    model, fast = Smooth(), aicomp.compile(Smooth(), fallback=False)
    for call in range(12):
        if call == 8:
            cold_calls.clear()
        x = torch.randn(4)
        same(fast(x), model(x))
    assert fast.calls == 12
    assert not cold_calls


def test_globals_of_code_that_is_in_no_module(same):
    for scale in (2, 3):
        scope = {"__name__": __name__, "SCALE": scale}
        exec("def function(x): return x * SCALE", scope)
        fast, x = aicomp.compile(scope["function"], fallback=False), torch.randn(3)
        same(fast(x), x * scale)
        scope["SCALE"] = 9
        same(fast(x), x * 9)


@pytest.mark.parametrize(("has_break", "is_trained"), [(False, False), (True, False), (False, True)])
def test_nothing_outlives_the_model(has_break, is_trained):
    class Model(nn.Conv1d):
        def forward(self, x):
            if has_break:
                torch._dynamo.graph_break()
            return super().forward(x) * 2

    def programs():
        return [item for item in gc.get_objects() if type(item) is Launcher]

    model, x, before = Model(2, 2, 1), torch.randn(1, 2, 3), programs()
    fast = aicomp.compile(model)
    with torch.set_grad_enabled(is_trained):
        fast(x), fast(x)
    argument, others = weakref.ref(x), [weakref.ref(item) for item in (model, model.weight.untyped_storage())]
    del x
    gc.collect()
    assert argument() is None
    del model, fast
    gc.collect()
    assert [reference() for reference in others] == [None, None]
    gc.collect()
    assert has_break or set(programs()) <= set(before)  # The graphs between breaks are shared by all models.


@torch.no_grad()
def test_inductors_freezing_leaves_weights_as_weights(same):
    from torch._inductor import config

    model, x = torch.nn.Conv2d(32, 32, 3).eval(), torch.randn(1, 32, 9, 9)
    with config.patch(freezing=True):
        assert "@prepare" in aicomp.lower(model, (x,))
        fast = aicomp.compile(model)
        fast(x)
        model.weight.data = model.weight * 2
        same(fast(x), model(x))
    assert aicomp.explain(fast).compilations == 1


def test_a_model_that_adds_hooks_in_its_first_call_is_one_graph_afterwards(same):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock, self.is_ready = nn.Linear(4, 4), threading.Lock(), False

        def forward(self, x):
            if not self.is_ready:
                with self.lock:
                    self.layer.register_forward_hook(negate)
                    self.is_ready = True
            return self.layer(x).sin()

    fast, x = aicomp.compile(model := Model().eval()), torch.randn(2, 4)
    same([fast(x) for _ in range(3)], [model(x)] * 3)
    assert not aicomp.explain(fast).fallbacks
