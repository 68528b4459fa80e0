"""What each optimisation is worth: the time without it over the time with it, as a Markdown table."""

import argparse
import statistics

import torch
from measure import build, median_seconds

import aicomp
from aicomp.optimisations import OPTIMISATIONS

MODELS = ("blur", "norm_softmax", "resnet18", "mobilenet_v2", "minilm")


def slowdown(reference, variant, inputs):
    """The two take turns, so that both meet the same noise."""
    variant(*inputs)
    times = [[median_seconds(lambda run=run: run(*inputs), 0.05) for run in (variant, reference)] for _ in range(5)]
    return statistics.median(without / full for without, full in times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument(
        "--only", nargs="+", default=[name for name in OPTIMISATIONS if name != "winograd"], choices=OPTIMISATIONS
    )
    options = parser.parse_args()
    cases = [(model, inputs, aicomp.compile(model, fallback=False)) for model, inputs in map(build, options.names)]
    print(f"| Without | {' | '.join(options.names)} |\n|---|{'---:|' * len(cases)}")
    for name in options.only:
        ratios = [
            slowdown(full, aicomp.compile(model, fallback=False, disable=[name]), inputs)
            for model, inputs, full in cases
        ]
        print(f"| `{name}` | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
