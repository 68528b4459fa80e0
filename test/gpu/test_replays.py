"""Which graphs the runtime records, rewrites and replays, seen through a stand-in for the driver."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

import aicomp
from aicomp import pipeline
from aicomp.dialects.context import parse_module
from aicomp.runtime import cuda
from aicomp.target import CudaTarget

INPUT, OUTPUT = 1 << 20, 2 << 20


@pytest.fixture(scope="module")
def program():
    """Three launches, of which the second alone reads and writes only the workspace."""
    function = lambda x: x.sum(0).view(8, 8).sum(0).view(2, 4).sum(0)
    text = aicomp.lower(function, (torch.randn(4, 64),), target="cuda", stage="graph")
    return pipeline.compile_module(parse_module(text), CudaTarget("sm_90a"))


@pytest.fixture
def driver(monkeypatch):
    driver = mock.Mock(context_of=lambda _: contextlib.nullcontext(), is_capturing=lambda stream: stream == 99)
    monkeypatch.setattr(cuda, "cuda_driver", driver)
    return driver


@pytest.fixture
def executable(program, driver):
    addresses = itertools.count(1 << 30, 1 << 20)
    return cuda.Executable(program, 0, lambda size: cuda.Memory(next(addresses), size))


def test_the_same_addresses_replay_one_graph(executable, driver):
    for _ in range(3):
        executable.run(0, INPUT, OUTPUT)
    assert (driver.Graph.call_count, driver.Graph().replay.call_count) == (1, 3)


def test_further_addresses_rewrite_only_the_launches_that_use_them(executable, driver):
    outputs = [OUTPUT + 512 * number for number in range(cuda.GRAPHS_PER_SHAPE + 1)]
    for output in outputs:
        executable.run(0, INPUT, output)
    assert driver.Graph.call_count == cuda.GRAPHS_PER_SHAPE
    (((number, launch), _),) = driver.Graph().update.call_args_list
    assert number == 2
    assert outputs[-1] in launch.arguments
    executable.run(0, INPUT, outputs[0])
    assert outputs[0] in driver.Graph().update.call_args.args[1].arguments


def test_streams_do_not_share_a_workspace(executable, driver):
    for stream in (1, 2):
        executable.run(stream, INPUT, OUTPUT)
    first, second = ({*call.args[1][1].arguments} - {1} for call in driver.Graph.call_args_list)
    assert first.isdisjoint(second)


def test_an_unaligned_input_is_copied_on_each_call(executable, driver):
    for _ in range(2):
        executable.run(0, INPUT + 4, OUTPUT)
    assert [call.args[1:3] for call in driver.copy.call_args_list] == [(INPUT + 4, 4 * 64 * 4)] * 2
    assert driver.copy.call_args.args[0] in driver.Graph.call_args.args[1][0].arguments


def test_a_stream_that_is_being_captured_gets_plain_launches(executable, driver):
    executable.run(99, INPUT, OUTPUT)
    assert len(driver.Module().launch.call_args.args[0]) == 3
    driver.Graph.assert_not_called()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_no_driver_is_a_clear_error(program):
    with pytest.raises(cuda.cuda_driver.CudaError, match="no working NVIDIA driver"):
        cuda.Executable(program, 0, cuda.Memory)
