"""One piece of code serves any number of rows: by short tiles, and by threads that share a task."""

import pytest
import torch
from torch import nn

import aicomp


@pytest.fixture
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@torch.no_grad()
def test_any_rows_on_any_threads(restored_threads):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    model = nn.Sequential(nn.Linear(256, 1000), nn.GELU(), nn.Linear(1000, 264), nn.LayerNorm(264)).eval()
    fast, x = aicomp.compile(model, fallback=False), torch.randn(300, 256)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    assert "aicomp.shared_rows" in aicomp.lower(model, (x,), stage="fused")
    fast(x)
    expected = model(x)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for rows in (*range(2, 20), 63, 64, 65, 75, 299):
            torch.testing.assert_close(fast(x[:rows].clone()), expected[:rows], rtol=1e-4, atol=1e-4)
    assert aicomp.explain(fast).compilations == 1


@torch.no_grad()
def test_rows_that_always_fill_whole_tasks():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    fast = aicomp.compile(model, fallback=False)
    for batch in (2, 3, 5):
        x = torch.randn(batch, 4096, 64)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_short_example_is_planned_as_a_longer_one():
    def hints(function, axes=(0, 1)):
        x = torch.randn(3, 5, 8)
        torch._dynamo.maybe_mark_dynamic(x, list(axes))
        return aicomp.lower(function, (x,), stage="graph").partition("aicomp.hints = array<i64: ")[2].partition(">")[0]

    assert hints(lambda x: x + 1) == "3, 50"
    assert hints(lambda x: x + 1, axes=[0]) == "9"
    assert hints(lambda x: nn.functional.pad(x, (0, 0, 0, 16 - x.shape[1])) * (x.shape[1] < 16)) == "3, 15"
