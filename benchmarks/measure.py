"""What the benchmarks share: the models and a timer."""

import models
import torch
import workloads

from aicomp.timing import median_seconds

__all__ = ["WORKLOADS", "build", "median_seconds"]

WORKLOADS = workloads.WORKLOADS | models.WORKLOADS


def build(name, batch=1):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name](batch)
    return model.eval(), inputs
