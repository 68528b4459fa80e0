"""Threads, processes, progress and interruption."""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend import codegen, progress


def convolution():
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()).eval()


def test_threads_share_one_model_from_the_first_call(same):
    model = convolution()
    fast, inputs = aicomp.compile(model, fallback=False), [torch.randn(1, 8, 24, 24) for _ in range(4)]
    expected = [model(x) for x in inputs]

    def serve(number):
        with torch.inference_mode() if number % 2 else torch.no_grad():
            for _ in range(50):
                same(fast(inputs[number]), expected[number])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert aicomp.explain(fast).compilations == 1


def test_saving_the_weights_while_serving(same):
    model, x = convolution(), torch.randn(1, 8, 24, 24)
    fast, expected = aicomp.compile(model, fallback=False), model(x)

    @torch.no_grad()
    def serve(saves):
        for _ in range(30):
            if saves:
                torch.save(model.state_dict(), io.BytesIO())
            same(fast(x), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, [False, True, False]))


def test_thread_count_changes_between_calls(same):
    model, x, usual = convolution(), torch.randn(2, 8, 64, 64), torch.get_num_threads()
    fast = aicomp.compile(model, fallback=False)
    try:
        for threads in (2, 1, 2 * os.cpu_count() + 1, 2):
            torch.set_num_threads(threads)
            same(fast(x), model(x))
    finally:
        torch.set_num_threads(usual)
    assert aicomp.explain(fast).compilations == 1


class Features(torch.utils.data.Dataset):
    def __init__(self, model, images):
        self.model, self.images = model, images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        with torch.no_grad():
            return self.model(self.images[index])


def test_data_loader_workers(same):
    """The workers run code from before the fork, and then compile more at the same time, into one cache."""
    model = convolution()
    fast, images = aicomp.compile(model, fallback=False), [torch.randn(1, 8, side, 32) for side in (32, 32, 9, 9)]
    fast(images[0])
    loader = torch.utils.data.DataLoader(
        Features(fast, images), batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    same(list(loader), [model(image) for image in images])


@pytest.mark.parametrize("where", ["tracing", "generating"])
def test_ctrl_c_stops_a_compilation(same, monkeypatch, where):
    model, x = convolution(), torch.randn(1, 8, 4, 4)
    fast = aicomp.compile(model)
    tracer = torch._dynamo.output_graph.OutputGraph
    owner, name = (codegen, "generate") if where == "generating" else (tracer, "compile_subgraph")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
        fast(x)
    same(fast(x), model(x))
    assert aicomp.explain(fast).kernels


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_is_erased(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr("sys.stderr", stream := Stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.showing("Model\x1b"):
        progress.stage("generating code")
        while is_terminal and "generating" not in stream.getvalue():
            time.sleep(0.01)
    text = stream.getvalue()
    assert ("aicomp: Model: generating code" in text and text.endswith("\r\x1b[K")) if is_terminal else text == ""
