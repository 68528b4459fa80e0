"""Trains a small classifier for 200 steps, compiled and in eager PyTorch, and compares the losses."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

import aicomp

STEPS = 200


def make_batch(patterns):
    """Noisy copies of a few patterns."""
    labels = torch.randint(len(patterns), (32,))
    return patterns[labels] + 4 * torch.randn(32, *patterns.shape[1:]), labels


def train(model, patterns, wrap):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS)
    model, step = wrap(model), wrap(optimizer.step)
    torch.manual_seed(1)
    losses, times = [], []
    for _ in range(STEPS):
        images, labels = make_batch(patterns)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        step()
        schedule.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return torch.tensor(losses), torch.tensor(times).median()


torch.manual_seed(0)
patterns = torch.randn(10, 3, 16, 16)
features = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.AvgPool2d(2)]
model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(1024, 10))

expected, eager_seconds = train(copy.deepcopy(model), patterns, lambda it: it)
losses, seconds = train(model, patterns, aicomp.compile)
for step in range(0, STEPS, 25):
    print(f"step {step:3}: loss {losses[step]:.5f}, eager {expected[step]:.5f}")
print(f"The losses differ by {(losses - expected).abs().max():.0e} at most.")
print(f"A step takes {seconds * 1e3:.2f} ms, and {eager_seconds * 1e3:.2f} ms in eager PyTorch.")
torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-3)
