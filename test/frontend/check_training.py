"""Compares each parameter's gradient with eager's on whole workloads, and lists what PyTorch computed meanwhile.

    python test/frontend/check_training.py [--batch 2] [resnet18 ...]

Rounding flips ReLUs and maxima, so eager's own gradients can be far from float64's. Ours must be about as near.
"""

import argparse
import copy
import os
import re
import runpy
import sys
from pathlib import Path

import torch

import aicomp

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]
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


def check(name, batch):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name](batch)
    model.train()
    exact = gradients(copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs])
    eager, fast = worst_error(gradients(model, inputs), exact), aicomp.compile(model)
    ours = worst_error(gradients(fast, inputs), exact)
    with torch.profiler.profile() as profile:
        gradients(fast, inputs)
    borrowed = sorted({event.name for event in profile.events() if HEAVY.match(event.name)})
    print(f"{name:14} error {ours:.0e} (eager {eager:.0e})", *borrowed, flush=True)
    return ours <= max(1e-4, 10 * eager) and not borrowed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each use.
    sys.exit(not all([check(name, options.batch) for name in options.names or WORKLOADS]))  # noqa: C419
