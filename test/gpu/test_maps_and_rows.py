import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend.replay import Replay
from aicomp.importer.registry import Call
from gpu.emulator.interpreter import DeviceAssertionError

bfloat16 = torch.bfloat16


def kinds(schedules):
    return [schedule.split()[0] for schedule in schedules]


@pytest.mark.parametrize("shape", [(), (7,), (3, 1001), (40, 256)])
@pytest.mark.parametrize("dtype", [torch.float32, bfloat16, torch.float64])
def test_map_with_a_broadcast(matches, shape, dtype):
    x, y = torch.randn(shape, dtype=dtype), torch.randn(shape[-1:], dtype=dtype)
    assert kinds(matches(lambda x, y: F.silu(x * y) / 3 + x.cos(), (x, y))) == ["map"]


def test_quick_math_is_right_to_the_last_bit_or_so(matches):
    x = torch.cat([torch.linspace(-12, 12, 4000), torch.tensor([1e4, -1e4, 1e-6, torch.inf, torch.nan] * 8)]).half()
    for function in (F.gelu, lambda x: F.gelu(x, approximate="tanh"), torch.sigmoid):
        matches(lambda x, f=function: f(x) / (f(x.float()).abs() + 1e-3).half(), (x,), rounding=2**-10)


def test_integers_and_bools(matches):
    x, y = torch.randint(-50, 50, (5, 24)), torch.randint(1, 9, (24,), dtype=torch.uint8)
    matches(lambda x, y: (x // y, x % 7 > 2, (x > 0).any(1), x.amax(1), (y + 200).max(), x.argmin(1)), (x, y))
    matches(lambda x: x.cummax(0).values, (torch.randint(256, (40,), dtype=torch.uint8),))


def test_views_pads_and_concatenation(matches):
    def function(x):
        return torch.cat([-x[:, 16:], x[:, :16]], 1), F.pad(x, (3, 2, 1, 0), value=2.0), x.flip(1)[:, 1::3] + 1

    matches(function, (torch.randn(9, 32, dtype=bfloat16),))


def test_transposition_reads_and_writes_whole_sectors(matches):
    (schedule,) = matches(lambda x: x.permute(0, 2, 1).contiguous() + 1, (torch.randn(2, 48, 33),))
    assert "across" in schedule


def test_stencil_shares_loads_between_rows(matches):
    def blur(x):
        return sum(F.pad(x, (0, 0, 2, 2))[t : t + 128] for t in range(5))

    (schedule,) = matches(blur, (torch.randn(128, 64),), multiprocessors=1)
    assert "repeats=8" in schedule


def test_vectors_that_span_rows_reach_the_last_element(matches):
    matches(lambda x: (x + 1, x.new_ones(130, 17).tril(2)), (torch.randn(3),), multiprocessors=1)


def test_pools_and_depthwise_convolution(matches):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1))
    matches(model, (torch.randn(2, 16, 28, 28).to(memory_format=torch.channels_last),), multiprocessors=1)
    matches(model, (torch.randn(1, 16, 15, 13),))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(5, 10), (70, 384), (3, 1000), (2, 9001), (1, 40000)])
def test_norm_and_softmax_are_one_kernel(matches, shape):
    def chain(x, y):
        return x + y, torch.softmax(F.layer_norm(x + y, shape[-1:]) * 3, -1)

    assert kinds(matches(chain, (torch.randn(shape), torch.randn(shape)), multiprocessors=2, rounding=1e-6)) == ["rows"]


def test_reductions_along_any_axes(matches):
    x = torch.randn(6, 300, 12)
    matches(lambda x: (x.sum(1), x.amax(0), x.mean((0, 2)), x.softmax(1), F.group_norm(x, 3)), (x,))


def test_long_reductions_and_scans_are_split(matches):
    assert len(matches(lambda x: x.sum(), (torch.randint(9, (70001,)),))) == 2
    assert len(matches(lambda x: x.amax(0), (torch.randn(2100, 8),))) == 2
    matches(lambda x: (x.cumsum(0), x.cumsum(1)), (torch.randint(9, (3, 333)),))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("length", [70, 1300])
def test_sort_is_stable_and_puts_nan_last(matches, length):
    x = torch.randint(20, (2, length)).float().masked_fill(torch.rand(length) < 0.1, torch.nan)
    matches(lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True), x.topk(5, 1).values), (x,))


def test_sizes_that_change(matches):
    calls = [(torch.randn(rows, columns),) for rows, columns in ((4, 9), (6, 33), (11, 700))]
    matches(lambda x: (x.softmax(1) + x.sum(0), x.t().contiguous()), *calls)


def test_gather_and_scatter(matches):
    def function(table, rows, values):
        spread = rows[:, None].expand(-1, 16)
        sums, peaks = table.index_add(0, rows, values), table.scatter_reduce(0, spread, values, "amax")
        return F.embedding(rows, table), sums, peaks, table.index_copy(0, rows[:2], values[:2])

    matches(function, (torch.randn(10, 16), torch.tensor([3, 9, 0, 3, 3]), torch.randn(5, 16)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="an assertion ends the process's use of the GPU")
def test_bad_index_asserts_before_it_reads(matches, monkeypatch):
    monkeypatch.setattr(Replay, "around", lambda self, run, *_: run)  # A GPU asserts after the call has returned.
    with pytest.raises(DeviceAssertionError, match="index out of range"):
        matches(F.embedding, (torch.tensor([1, 10]), torch.randn(10, 16)))


def test_a_recurrent_layer_is_unrolled(matches):
    matches(nn.LSTM(5, 20, bidirectional=True).eval(), (torch.randn(3, 2, 5),))


def test_nearest_resizing_leaves_an_axis_whose_size_stays_as_cuda_does(monkeypatch):
    monkeypatch.setattr(Call, "is_cpu", False)
    x = torch.randn(1, 2, 4, 5)
    fast = aicomp.compile(lambda x: F.interpolate(x, scale_factor=(1.2, 1.7)), fallback=False)
    assert torch.equal(fast(x), x[..., [0, 0, 1, 1, 2, 2, 3, 4]])
