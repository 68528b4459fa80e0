"""The time and the peak memory of a forward and backward step, beside eager PyTorch's and torch.compile's."""

import argparse
import copy
import itertools
import os
import statistics
from unittest import mock

import torch
from measure import WORKLOADS, build, median_seconds

import aicomp
from aicomp.frontend.training.arena import Arena, Lease

ENGINES = {"aicomp": aicomp.compile, "torch.compile": torch.compile, "eager": lambda model: model}
ROUNDS = 3  # The engines take turns, so that a busy moment does not fall on one of them.


def make_step(model, inputs):
    def step():
        model.zero_grad()
        model(*inputs).square().mean().backward()

    return step


def lend_from_pytorch(_, size):
    """In place of aicomp's own allocator, which the profiler does not see."""
    memory = torch.empty(size, dtype=torch.uint8)
    return Lease(memory.data_ptr(), size, memory.numpy())


def peak_bytes(model, step):
    """The most that is allocated during a step, beyond the weights and the inputs."""
    model.zero_grad()
    with mock.patch.object(Arena, "lend", lend_from_pytorch), torch.profiler.profile(profile_memory=True) as profile:
        step()
    model.zero_grad()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def prepare(name, batch, engines):
    """Each engine's model and step, compiled."""
    model, inputs = build(name, batch)
    models = {engine: ENGINES[engine](copy.deepcopy(model).train()) for engine in engines}
    steps = {engine: make_step(model, inputs) for engine, model in models.items()}
    for step in steps.values():
        step()
    return models, steps


def report(name, models, steps):
    rounds = [{engine: median_seconds(step) for engine, step in steps.items()} for _ in range(ROUNDS)]
    for engine, step in steps.items():
        seconds = statistics.median(times[engine] for times in rounds)
        memory = peak_bytes(models[engine], step)
        print(f"{name:14} {engine:14} {seconds * 1e3:8.1f} ms {memory / 2**20:8.1f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each use.
    for name in options.names or ("resnet18", "minilm"):
        report(name, *prepare(name, options.batch, options.engines))


if __name__ == "__main__":
    main()
