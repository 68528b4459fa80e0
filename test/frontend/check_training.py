"""Compares each parameter's gradient with eager's on whole workloads, and lists what PyTorch computed meanwhile.

    python test/frontend/check_training.py [--batch 2] [resnet18 ...]

Errors are against eager in float64. Rounding flips a few ReLUs and maxima, in eager's float32 too, and that moves
gradients by up to a few percent. So a model that has them is checked again, strictly, with smooth layers instead.
"""

import argparse
import copy
import os
import re
import runpy
import sys
from pathlib import Path

import torch
from torch import nn

import aicomp

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]
KINKED = (nn.ReLU, nn.ReLU6, nn.MaxPool2d)
HEAVY = re.compile(r"aten::.*(mm|matmul|linear|conv|norm(?!al)|pool|attention|softmax|embedding)")


def gradients(model, inputs):
    torch.manual_seed(0)
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = model(*inputs)
    leaves = [x for x in (*model.parameters(), *inputs) if x.requires_grad]
    return torch.autograd.grad(result, leaves, torch.randn(result.shape).to(result.dtype), materialize_grads=True)


def worst_error(found, exact):
    """Some gradients are zero but for rounding, such as that of a key's bias."""
    floor = 1e-4 * max(tensor.norm() for tensor in exact)
    return max(float((a - b).norm() / (b.norm() + floor)) for a, b in zip(found, exact, strict=True))


def smoothed(model):
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, KINKED):
            model.set_submodule(name, nn.AvgPool2d(3, 2, 1) if isinstance(layer, nn.MaxPool2d) else nn.SiLU())
    return model


def check(name, batch):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name](batch)
    if not any(isinstance(layer, KINKED) for layer in model.train().modules()):
        return compare(name, model, inputs, 1e-4)
    return compare(name, model, inputs, 5e-2) & compare("  smoothed", smoothed(model), inputs, 1e-4)


def compare(name, model, inputs, tolerance):
    exact = gradients(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs])
    eager, fast = worst_error(gradients(model, inputs), exact), aicomp.compile(model)
    ours = worst_error(gradients(fast, inputs), exact)
    with torch.profiler.profile() as profile:
        gradients(fast, inputs)
    borrowed = sorted({event.name for event in profile.events() if HEAVY.match(event.name)})
    print(f"{name:14} error {ours:.0e} (eager {eager:.0e})", *borrowed, flush=True)
    return ours <= max(tolerance, 3 * eager) and not borrowed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each use.
    sys.exit(not all([check(name, options.batch) for name in options.names or WORKLOADS]))  # noqa: C419
