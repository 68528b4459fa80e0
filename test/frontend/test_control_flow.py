"""`torch.cond` and `torch.while_loop` are part of one native call."""

import pytest
import torch
from torch import nn

import aicomp


@pytest.fixture
def native(same, code_requests):
    """Compares with eager on each call, and requires one program for each compilation."""

    def check(model, *calls, **options):
        fast = aicomp.compile(model, fallback=False, **options)
        before = len(code_requests)
        actual = [fast(*args) for args in calls]
        assert len(code_requests) - before == aicomp.explain(fast).compilations
        same(actual, [model(*args) for args in calls])
        return fast

    return check


def eager_cond(condition, if_true, if_false, operands=()):
    return (if_true if condition else if_false)(*operands)


def eager_while_loop(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return tuple(carried)


def cond(*args):
    """PyTorch's own would start Dynamo for each eager call."""
    return (torch.cond if torch.compiler.is_compiling() else eager_cond)(*args)


def while_loop(*args):
    return (torch.while_loop if torch.compiler.is_compiling() else eager_while_loop)(*args)


def test_branch_with_several_results():
    def function(x, flag):
        arms = lambda x: (x.cos().t() * 2, x.sum()), lambda x: (x.sin().t() + 1, x.amax())
        return cond(flag, *arms, (x + 1,))

    fast, x = aicomp.compile(function, fallback=False), torch.randn(3, 4)
    for flag in torch.tensor([True, False]):
        torch.testing.assert_close(fast(x, flag.clone()), function(x, flag), check_stride=True)
    text = aicomp.lower(function, (x, flag), stage="graph")
    assert "scf.if" in text
    assert "// -----" not in text


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.second = nn.Conv2d(16, 32, 3)
        self.use_tail = nn.Buffer(torch.tensor([1.0]))

    def forward(self, x):
        y = cond(x.mean() > 0, lambda x: self.first(x), lambda x: self.second(x), (x.relu() - 0.5,))
        return cond(self.use_tail > 0, lambda y: y.mean((2, 3)), lambda y: y.amax((2, 3)), (y,)).t()


@pytest.mark.slow
def test_weights_in_branches_are_prepared_and_watched(native, same):
    model, x = Experts().eval(), torch.rand(2, 16, 12, 12)
    fast = native(model, (x,), (-x,))
    assert "aicomp.prepared" in aicomp.lower(model, (x,))
    model.first[1].running_mean.add_(1)
    model.use_tail.neg_()
    same(fast(x), model(x))
    assert aicomp.explain(fast).compilations == 1


class Iterated(nn.Module):
    """A loop in a loop with a branch in it, on tensors that are large enough for every thread."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(96, 96)

    def forward(self, x, limit):
        skip = x.tanh()

        def inner(count, h):
            return count + 1, self.layer(h).softmax(-1) + skip

        def outer(count, h, other):
            settled = while_loop(lambda n, h: n < count, inner, (torch.zeros_like(count), h))[1]
            mixed = cond(count % 2 == 0, lambda h: h.flip(0) * torch.tensor(0.5), lambda h: h.cumsum(0), (settled,))
            return count + 1, other.clone(), mixed

        start = torch.zeros((), dtype=torch.int64), x, x * 2
        count, first, second = while_loop(lambda count, *_: count < limit, outer, start)
        return count, first, second + x


@pytest.mark.sampled(2)
@pytest.mark.parametrize("disable", [(), ("elide-barriers", "fuse-elementwise")], ids=["default", "plain"])
def test_nested_with_symbolic_sizes(native, disable):
    calls = [(torch.randn(rows, 96), torch.tensor(limit)) for rows, limit in [(200, 4), (150, 0), (77, 5), (2, 1)]]
    fast = native(Iterated().eval(), *calls, disable=disable)
    assert aicomp.explain(fast).compilations == 2


def test_narrow_weights_in_a_branch():
    layer = nn.Linear(64, 64).bfloat16()
    function = lambda x: cond(x.sum() > 0, lambda x: layer(x), torch.neg, (x,)) + layer(x)
    x = torch.rand(1, 64).bfloat16()
    torch.testing.assert_close(aicomp.compile(function, fallback=False)(x), function(x), rtol=2e-2, atol=2e-2)


@pytest.mark.filterwarnings("ignore:Pred is a Python constant")
def test_condition_on_sizes(native):
    native(lambda x: cond(x.shape[0] > 3, torch.sin, torch.cos, (x,)), *[(torch.randn(size),) for size in (2, 5, 3)])


def test_a_failure_ends_the_loop_and_only_the_branch_taken_fails(same):
    def follow(links, start):
        def step(at):
            return (cond(at < 0, lambda: -at, lambda: links.take(at), ()),)

        return while_loop(lambda at: at != 1, step, (start,))

    fast, links = aicomp.compile(follow, fallback=False), torch.tensor([0, 1, 3, 1, 9])
    same(fast(links, torch.tensor(-2)), (torch.tensor(1),))
    with pytest.raises(IndexError, match="out of range"):
        fast(links, torch.tensor(4))  # The kernel reads element 0 in its place, which leads to itself.


def test_a_branch_that_needs_pytorch_is_chosen_by_the_host(same):
    def function(x):
        return cond(x.sum() > 0, lambda x: torch.linalg.inv(x).contiguous() * 2, lambda x: x + 1, (x,))

    fast = aicomp.compile(function)
    for x in (torch.eye(3), -torch.eye(3)):
        same(fast(x), function(x))
    assert "linalg_inv" in str(aicomp.explain(fast))


def test_cuda_branches_on_the_host():
    function = lambda x: cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    assert aicomp.lower(function, (torch.ones(4),), "cuda:sm_80", "graph").count("func.func @main") == 3


def test_gradients_through_a_branch(same):
    function = lambda x: cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x, (x,)).sum()
    fast = aicomp.compile(function, fallback=False)
    with torch.enable_grad():
        for x in (torch.rand(5, requires_grad=True), (-torch.rand(5)).requires_grad_()):
            same(torch.autograd.grad(fast(x), x), torch.autograd.grad(function(x), x))


def test_loop_in_eval_mode_with_autograd_on(same):
    class Repeated(nn.Linear):
        def forward(self, x):
            step = lambda count, x: (count + 1, nn.functional.linear(x, self.weight).tanh())
            return while_loop(lambda count, x: count < 3, step, (torch.tensor(0), x))[1] + 1

    model, x = Repeated(4, 4).eval(), torch.randn(2, 4)
    with torch.enable_grad():
        same(aicomp.compile(model, fallback=False)(x), model(x))
