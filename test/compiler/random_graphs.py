"""Seeded random programs, for any size of input. For a long sweep: random_graphs.py FIRST COUNT [narrow]."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.optimisations import OPTIMISATIONS

SIZES = (1, 2, 3, 5, 8, 16, 17, 24, 33, 48, 64, 70)
TARGETS = ("cpu:host-avx512", "cpu:host-avx2", "cpu:host-neon")
NARROW = (
    (torch.bfloat16, {}),
    (torch.float32, {"activations": "int8"}),
    (torch.bfloat16, {"weights": "int4"}),
    (torch.float16, {"weights": "int8"}),
)


def _step(rng, x, y):
    """A function of two earlier values and a list of weights, with the shapes of those weights."""
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    width, stride, kernel, low = rng.choice(SIZES), rng.choice((1, 1, 2)), rng.choice((1, 3, 3, 5)), rng.randrange(3)
    groups = rng.choice((1, 1, x.shape[1] if x.dim() == 4 else 1))
    filters = width if groups == 1 else groups * rng.choice((1, 2))
    steps = [
        (lambda x, y, w: torch.tanh(x), []),
        (lambda x, y, w: F.gelu(x) - 0.25, []),
        (lambda x, y, w: x.relu() * 0.7, []),
        (lambda x, y, w: x + y, []),
        (lambda x, y, w: x * y.sigmoid(), []),
        (lambda x, y, w: x.maximum(y), []),
        (lambda x, y, w: x - x.mean(axis, keepdim=True) * 0.5, []),
        (lambda x, y, w: x.amax(axis, keepdim=True), []),
        (lambda x, y, w: x.softmax(axis), []),
        (lambda x, y, w: F.layer_norm(x, x.shape[-1:], w[0], eps=0.1), [x.shape[-1:]]),
        (lambda x, y, w: x.transpose(axis, other), []),
        (lambda x, y, w: x.flatten(min(axis, other), max(axis, other)), []),
        (lambda x, y, w: x.unflatten(axis, (2, -1)), []),
        (lambda x, y, w: x.flip(axis), []),
        (lambda x, y, w: x.movedim(axis, 0)[low::stride].movedim(0, axis), []),
        (lambda x, y, w: torch.cat([x, y], axis), []),
        (lambda x, y, w: F.pad(x, (low, stride), value=0.5), []),
        (lambda x, y, w: x[..., 1:] + x[..., :-1], []),
        (lambda x, y, w: x.index_select(axis, torch.arange(width) * 7 % x.shape[axis]), []),
        (lambda x, y, w: F.linear(x, *w), [(width, x.shape[-1]), (width,)]),
        (lambda x, y, w: F.linear(x, *w).relu(), [(width, x.shape[-1]), (width,)]),
        (lambda x, y, w: x @ w[0], [(x.shape[-1], width)]),
        (lambda x, y, w: (x @ y.mT / x.shape[-1]).softmax(-1) @ y, []),
        (lambda x, y, w: F.scaled_dot_product_attention(x, y, y, is_causal=low == 0), []),
        (lambda x, y, w: F.max_pool2d(x, 3, stride, 1), []),
        (lambda x, y, w: F.avg_pool2d(x, 2), []),
    ]
    if x.dim() == 4:
        weight = (filters, x.shape[1] // groups, kernel, kernel)
        steps += 6 * [(lambda x, y, w: F.conv2d(x, *w, stride, kernel // 2, 1, groups), [weight, (filters,)])]
    return rng.choice(steps)


class RandomGraph(nn.Module):
    def __init__(self, seed, length=10):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.shape = [rng.choice((1, 2, 3)), *[rng.choice(SIZES[1:]) for _ in range(rng.choice((1, 2, 3, 3)))]]
        self.steps, self.weights = [], nn.ModuleList()
        values = [torch.randn(self.shape)]
        while len(self.steps) < length:
            first, second = (
                max(rng.randrange(len(values)), len(values) - rng.choice((1, 1, 1, 3))),
                rng.randrange(len(values)),
            )
            step, shapes = _step(rng, values[first], values[second])
            weights = [torch.randn(shape) / max(1, torch.Size(shape[1:]).numel()) ** 0.5 for shape in shapes]
            try:
                result = step(values[first], values[second], weights)
            except (RuntimeError, IndexError, ValueError):
                continue
            if 0 < result.numel() < 500_000 and 2 <= result.dim() <= 5:
                self.steps.append((step, first, second))
                self.weights.append(nn.ParameterList(weights))
                values.append(result)
        self.extra = rng.randrange(1, length)

    def forward(self, x):
        values = [x]
        for (step, first, second), weights in zip(self.steps, self.weights, strict=True):
            values.append(step(values[first], values[second], list(weights)))
        return values[-1], values[self.extra]


def _inputs(model, varies):
    """With `varies`, the sizes that the model can take others of change from call to call."""
    shape = list(model.shape)
    yield torch.randn(shape)
    for growth in (3, 17) if varies else ():
        for axis in range(len(shape)):
            shape[axis] += growth
            try:
                model(torch.randn(shape))
            except (RuntimeError, IndexError, ValueError):
                shape[axis] -= growth
        yield torch.randn(shape)


@torch.no_grad()
def check(seed, **options):
    model = RandomGraph(seed)
    fast = aicomp.compile(model, fallback=False, target=TARGETS[seed % 3], **options)
    for x in _inputs(model, varies=seed % 4 == 0):
        for actual, expected in zip(fast(x), model(x), strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()) + 1e-6)


@torch.no_grad()
def check_narrow(seed):
    """In a narrow type, against the same numbers multiplied one by one."""
    dtype, options = NARROW[seed % len(NARROW)]
    model, options = RandomGraph(seed).to(dtype), {"fallback": False, "target": TARGETS[seed % 3], **options}
    fast, plain = (aicomp.compile(model, disable=names, **options) for names in ((), ("dot-products", "prefetch")))
    for x in _inputs(RandomGraph(seed), varies=seed % 7 == 0):
        for actual, expected in zip(fast(x.to(dtype)), plain(x.to(dtype)), strict=True):
            assert (actual.float() - expected.float()).norm() <= 0.01 * expected.float().norm()


def check_unoptimised(seed):
    check(seed, disable=tuple(OPTIMISATIONS))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    failures = 0
    for seed in range(first, first + count):
        try:
            torch.set_num_threads(1 + seed % 5)
            if sys.argv[3:] == ["narrow"]:
                check_narrow(seed)
            else:
                check(seed, disable=random.Random(seed).sample(list(OPTIMISATIONS), seed % 7 // 5 * 3))
        except Exception as error:
            failures += 1
            print(
                seed,
                type(error).__name__,
                " ".join(str(error).split())[:300],
                *getattr(error, "__notes__", ()),
                flush=True,
            )
    print(f"{count - failures} passed, {failures} failed")
    sys.exit(bool(failures))
