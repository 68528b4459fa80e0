"""Inputs that a graph writes to are updated by the compiled code itself."""

import pytest
import torch
from torch import nn

import aicomp
from aicomp.frontend.module import dispatcher_of


def overwritten(fast):
    """How many inputs the latest code writes itself."""
    return sum(len(part.program.in_place) for part in dispatcher_of(fast)._variants[-1].recipe.plan.parts)


def adam(p, m, v, g):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.99).add_(g * g, alpha=0.01)
    p.sub_(m / (v.abs().sqrt() + 1e-3), alpha=0.1)


def step_after_use(w, x, dy):
    dx = dy @ w
    w -= 0.1 * dy.t() @ x
    return dx


def reads_old_and_new(x):
    old = x.sum(0)
    x.mul_(2)
    return old + x.sum(1)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def returns_value(x):
    y = x + 1
    x.copy_(y)
    return y


def old_needed_with_new(x):
    old = x.clone()
    return x.exp_().flip(0) * old


WHOLE = {
    "adam": (adam, [(37, 70)] * 4, 3),
    "reader first": (step_after_use, [(33, 20), (9, 20), (9, 33)], 1),
    "old and new": (reads_old_and_new, [(40, 40)], None),
    "overwritten": (lambda x, y: x.copy_(y.tanh()), [(5, 33)] * 2, 1),
    "most rows": (lambda x: x[1:].add_(1), [(9, 33)], 1),
    "other elements": (lambda x: x.copy_(x.flip(1) + 1), [(9, 300)], 0),
    "own product": (lambda x: x.copy_(x @ x), [(40, 40)], None),
    "swap": (swap, [(7, 50)] * 2, None),
    "old needed with new": (old_needed_with_new, [(50, 50)], 0),
    "value returned too": (returns_value, [(7, 5)], None),
}


@pytest.mark.parametrize(("function", "shapes", "count"), WHOLE.values(), ids=WHOLE)
def test_whole_updates(agree, function, shapes, count):
    fast = agree(function, lambda: [torch.randn(shape) for shape in shapes])
    assert count is None or overwritten(fast) == count


def nested_slices(cache, new, at):
    cache[:1, :, 3:5] = new[:1]
    cache[1, 2, 7] += 1
    return cache[:, :, :9].sum(2)


def stacked(cache, new, at):
    total = 0
    for layer in range(2):
        cache[layer].index_copy_(1, at, new[layer] + total)
        total = cache[layer].mean()
    return total


def by_two_indices(cache, new, at):
    cache[torch.arange(2), :, at] = new[:, :, 0]
    return cache.amax(2)


def shifts(cache, new, at):
    cache[:, :, 1:4] = cache[:, :, :3].clone()


PARTS = {
    "slices": nested_slices,
    "index_copy": lambda cache, new, at: cache.index_copy_(2, at, new).sum(2),
    "index_put": lambda cache, new, at: cache.__setitem__((slice(None), slice(None), at), new),
    "index_add": lambda cache, new, at: cache.index_add_(2, at * 0, new),
    "columns": lambda cache, new, at: cache.index_fill_(3, at, 2.0),
    "scatter": lambda cache, new, at: cache.scatter_(2, (new > 0).long() + at[:, None] * 2, new),
    "transposed": lambda cache, new, at: cache.transpose(1, 2)[:, 4:6].copy_(new.transpose(1, 2)),
    "stacked": stacked,
    "two indices": by_two_indices,
    "shifts": shifts,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("function", PARTS.values(), ids=PARTS)
def test_partial_updates(agree, function):
    def make():
        return torch.randn(2, 3, 50, 21), torch.randn(2, 3, 2, 21), torch.randperm(20)[:2]

    assert overwritten(agree(function, make)) == 1
    assert "graph.update" in aicomp.lower(function, make(), stage="fused")


def test_symbolic_position_and_strided_input(same):
    def append(cache, new, length):
        cache[:, length : length + new.shape[1]] = new
        return cache[:, : length + new.shape[1]].sum(1)

    fast, ours, theirs = aicomp.compile(append, fallback=False), torch.zeros(3, 64, 40), torch.zeros(3, 64, 40)
    for length in range(2, 40, 3):
        new = torch.randn(3, 2 + length % 2, 20)
        same(fast(ours[..., ::2], new, length), append(theirs[..., ::2], new, length))
        assert torch.equal(ours, theirs)
    assert overwritten(fast) == 1 and aicomp.explain(fast).compilations == 2


def test_a_failed_call_writes_nothing_after_the_fault():
    def step(state, cache, table, ids, at):
        rows = table[ids]
        state.add_(1)
        return cache.index_copy_(0, at, rows).sum()

    state, cache, table = torch.zeros(100), torch.zeros(9, 4), torch.ones(5, 4)
    fast = aicomp.compile(step)
    fast(state, cache, table, torch.tensor([1, 2]), torch.tensor([0, 1]))
    assert overwritten(fast) == 2
    with pytest.raises(IndexError):
        fast(state, cache, table, torch.tensor([1, 7]), torch.tensor([2, 3]))
    assert state.eq(1).all() and cache.sum() == 8


def test_the_rerun_for_infinities_updates_once(same):
    convolution = nn.Conv2d(64, 64, 3, padding=1)
    convolution.weight.abs_()

    def step(x, total):
        y = convolution(x)
        total.add_(y.mean((0, 2, 3)).clamp(-1, 1) + 2)
        return y

    fast, x, ours, theirs = (
        aicomp.compile(step, winograd=True),
        torch.randn(1, 64, 28, 28),
        torch.zeros(64),
        torch.zeros(64),
    )
    x[0, 0, 5, 5] = torch.inf
    same(fast(x, ours), step(x, theirs))
    same(ours, theirs)
    assert overwritten(fast) == 1


def test_versions_and_lazy_clones_see_the_write():
    fast, x = aicomp.compile(lambda x: x.add_(1).sum()), torch.zeros(64)
    fast(x)
    version, twin = x._version, torch._lazy_clone(x)
    fast(x)
    assert x._version > version and x.eq(2).all() and twin.eq(1).all()


def test_tuning_leaves_the_inputs_alone():
    fast, x = aicomp.compile(lambda x, w: x.add_(w @ w).sum(), tune=0.3), torch.zeros(16, 16)
    fast(x, torch.eye(16))
    assert torch.equal(x, torch.eye(16))
