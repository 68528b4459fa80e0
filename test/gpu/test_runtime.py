"""What only a real GPU can show: graphs, streams, addresses and errors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aicomp
from aicomp.errors import CompileError
from aicomp.frontend.devices import chip_for, target_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def model():
    layers = [nn.Conv1d(32, 64, 3), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.LayerNorm(64)]
    return nn.Sequential(*layers).eval().to("cuda", torch.float16)


def example(batch=4):
    return torch.randn(batch, 32, 66, device="cuda", dtype=torch.float16)


def agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


def test_each_gpu_gets_a_chip_or_a_clear_error():
    capabilities = [(8, 0), (8, 9), (9, 0), (10, 3), (12, 1)]
    assert [chip_for("", *each) for each in capabilities] == ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
    with pytest.raises(CompileError, match=r"8\.0 or more, and the Tesla T4 has 7\.5"):
        chip_for("Tesla T4", 7, 5)


def test_amds_gpus_are_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(aicomp.UnsupportedError, match="AMD"):
        target_for(torch.device("cuda", 99), None)


@needs_gpu
def test_results_survive_later_calls_at_new_addresses_and_sizes(model):
    fast, inputs = (
        aicomp.compile(model, fallback=False),
        [example(batch) for batch in [4] * 12 + [2, 9, 30, 4, 9]],
    )
    for result, x in zip([fast(x) for x in inputs], inputs, strict=True):
        agree(result, model(x))


@needs_gpu
@pytest.mark.parametrize("trust_addresses", [False, True])
def test_sees_new_weights(model, trust_addresses):
    fast, x = aicomp.compile(model, fallback=False, trust_addresses=trust_addresses), example()
    fast(x)
    model[0].weight.data.neg_()
    model[1].running_mean.add_(1)
    model[3].weight.mul_(-2)
    agree(fast(x), model(x))


@needs_gpu
def test_sees_weights_that_a_cuda_graph_has_changed(model):
    fast, x, step = aicomp.compile(model, fallback=False), example(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(step):
        model[0].weight.neg_()
        model[1].running_mean.add_(1)
    for _ in range(3):
        agree(fast(x), model(x))
        step.replay()


@needs_gpu
def test_input_at_an_odd_address(model):
    fast, x = (
        aicomp.compile(model, fallback=False),
        example(5).flatten()[3:][: 4 * 32 * 66].view(4, 32, 66),
    )
    for _ in range(2):
        agree(fast(x.neg_()), model(x))


@needs_gpu
def test_threads_on_their_own_streams(model):
    fast = aicomp.compile(model, fallback=False)
    fast(example())

    def serve(_):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            inputs = [example() for _ in range(30)]
            for result, x in zip([fast(x) for x in inputs], inputs, strict=True):
                agree(result, model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


@needs_gpu
def test_inside_the_callers_own_graph(model):
    fast, x, graph = aicomp.compile(model, fallback=False), example(), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.copy_(example())
    graph.replay()
    agree(result, model(x))


@needs_gpu
def test_tensors_on_both_devices():
    def function(x, scale, shift):
        return x * scale + shift.to(x.device)

    inputs = torch.randn(8, device="cuda"), torch.tensor(3.0), torch.randn(8)
    torch.testing.assert_close(aicomp.compile(function)(*inputs), function(*inputs))
    with pytest.raises(RuntimeError, match="device"):
        aicomp.compile(lambda x, y: x + y)(inputs[0], inputs[2])


@needs_gpu
def test_follows_the_tf32_setting(monkeypatch):
    fast, x = aicomp.compile(lambda x: x @ x.t(), fallback=False), torch.randn(256, 256, device="cuda")
    errors = []
    for precision in ("ieee", "tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors.append(float((fast(x) - x.double() @ x.double().t()).abs().max()))
    assert max(errors[::2]) < 5e-4 < errors[1]


@needs_gpu
@pytest.mark.parametrize("scales", [(1.2,), (1.2, 1.7), (1.2, 1.1), (2.2, 1.1), (1.2, 1.1, 1.1), (1.2, 1.7, 2.1)])
@pytest.mark.filterwarnings("ignore")
def test_resizing_an_axis_whose_size_stays_picks_the_pixels_of_cudas_kernels(scales):
    modes = "nearest", "nearest-exact", *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][len(scales) - 1]

    def resize(x):
        return [nn.functional.interpolate(x, scale_factor=scales, mode=mode) for mode in modes]

    x = torch.randn(1, 2, *[4, 5, 4][: len(scales)], device="cuda")
    torch.testing.assert_close(aicomp.compile(resize, fallback=len(scales) != 2)(x), resize(x), rtol=1e-4, atol=1e-4)


@needs_gpu
def test_running_out_of_memory_is_pytorchs_error():
    fast = aicomp.compile(lambda x: (x[:, None] * x).softmax(0).sum(1), fallback=False)
    with pytest.raises(torch.OutOfMemoryError):
        fast(torch.randn(1 << 19, device="cuda").exp())


@needs_gpu
def test_bad_index_is_an_assertion_as_in_eager():
    script = (
        "import torch, aicomp; fast = aicomp.compile(lambda x, i: x[i]); "
        "print(fast(torch.ones(4).cuda(), torch.tensor([4]).cuda()))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode
    assert "index out of range" in result.stdout + result.stderr
    assert "device-side assert" in result.stderr
