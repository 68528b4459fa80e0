"""Calls that keep failing the test of Winograd's algorithm go straight to the other code."""

import torch
from torch import nn

import aicomp
from aicomp.frontend.backoff import Backoff
from aicomp.runtime.program import Status


def attempts(failures):
    """The numbers of the calls that were tried."""
    tried = []
    run = Backoff().around(lambda number: tried.append(number) or Status.NOT_FINITE * failures[number])
    statuses = [*map(run, range(len(failures)))]
    assert all(statuses[number] == Status.NOT_FINITE for number in range(len(failures)) if number not in tried)
    return tried


def test_occasional_failures_skip_nothing():
    assert attempts([True, True, False, False] * 50) == [*range(200)]


def test_steady_failures_are_seldom_tried_and_recovery_is_noticed():
    tried = attempts([True] * 1000 + [False] * 200)
    assert sum(number < 1000 for number in tried) < 25
    assert tried[-135:] == [*range(1065, 1200)]


def test_deterministic_algorithms_do_not_depend_on_earlier_calls():
    torch.use_deterministic_algorithms(True)
    try:
        assert attempts([True] * 20) == [*range(20)]
    finally:
        torch.use_deterministic_algorithms(False)


def test_skipped_calls_are_right_and_write_to_their_input_once():
    layer = nn.Conv1d(64, 64, 7, bias=False)

    def model(x, count):
        count += 1
        return layer(x)

    fast, count = aicomp.compile(model, fallback=False, winograd=True), torch.zeros(4)
    for step in [1e4] * 8 + [1] * 8:
        x = torch.randn(1, 64, 400)
        x[..., :201] *= step
        torch.testing.assert_close(fast(x, count)[..., 201:], layer(x)[..., 201:], rtol=1e-5, atol=2e-5)
    assert count.tolist() == [16] * 4
