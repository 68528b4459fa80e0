"""Measures what surrounds the kernels: a call's overhead, changing shapes, start-up, and memory under load.

python benchmarks/frontend.py overhead shapes startup soak
"""

import argparse
import math
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import aicomp

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def bert(**sizes: int) -> nn.Module:
    return transformers.BertModel(transformers.BertConfig(**sizes)).eval()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1, 20000, (batch, length))


def tiny_mlp() -> nn.Module:
    layers = [layer for sizes in [(8, 8), (8, 4), (4, 2)] for layer in (nn.Linear(*sizes), nn.Sigmoid())]
    return nn.Sequential(*layers, nn.Linear(2, 2)).eval()


def median_microseconds(model: Callable[[Tensor], object], x: Tensor, seconds: float = 0.3) -> float:
    model(x)
    samples, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(samples) < 5:
        model(x)
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples)


def overhead() -> None:
    """Whole calls of models that have the usual number of weights and next to no arithmetic."""
    narrow = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4, 4, 4])
    models = {
        "tiny MLP": (tiny_mlp(), torch.randn(97, 8)),
        "BERT, 12 layers of width 4": (bert(hidden_size=4, num_attention_heads=1, intermediate_size=4), tokens(1, 2)),
        "ResNet-50 of width 4": (transformers.ResNetModel(narrow).eval(), torch.randn(1, 3, 4, 4)),
    }
    for name, (model, x) in models.items():
        microseconds = median_microseconds(aicomp.compile(model, fallback=False), x)
        print(f"{name}, {len(model.state_dict())} weights: {microseconds:.1f} us a call")


def time_ratio(first: Callable[[Tensor], object], second: Callable[[Tensor], object], x: Tensor) -> float:
    """They take turns, so that the machine's noise falls on both."""
    return statistics.median(
        median_microseconds(first, x, 0.03) / median_microseconds(second, x, 0.03) for _ in range(31)
    )


def shapes() -> None:
    model = bert(**MINILM)
    fast = aicomp.compile(model, fallback=False)
    pairs = random.Random(0).sample([(batch, length) for batch in range(2, 9) for length in range(2, 65)], 40)
    for shape in pairs:
        x = tokens(*shape)
        torch.testing.assert_close(fast(x)[0], model(x)[0], rtol=1e-3, atol=1e-4)
    print(f"MiniLM on 40 shapes: {aicomp.explain(fast).compilations} compilations")
    ratios = {}
    for shape in sorted(pairs[1:], key=math.prod):  # The first has specialised code.
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AICOMP_CACHE_DIR=folder):
            x, specialised = tokens(*shape), aicomp.compile(model, fallback=False)  # Or it would load symbolic code.
            specialised(x)
        ratios[shape] = time_ratio(fast, specialised, x)
        print(f"  at {shape}, symbolic code takes {ratios[shape]:.2f} times as long as specialised code")
    print(f"Geometric mean {statistics.geometric_mean(ratios.values()):.2f}, worst {max(ratios.values()):.2f}")


def first_result(engine: str, is_symbolic: bool) -> None:
    """Prints the seconds from BERT-base to its first result."""
    model, x = bert(), tokens(2 if is_symbolic else 1, 128)
    start = time.perf_counter()
    if is_symbolic:
        torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    (aicomp.compile(model) if engine == "aicomp" else torch.compile(model))(x)
    print(time.perf_counter() - start)


def startup() -> None:
    for kind in ("specialised", "symbolic"):
        for engine, caches in [("aicomp", ["cold", "warm"]), ("torch.compile", ["cold"])]:
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {"AICOMP_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
                for cache in caches:
                    command = [sys.executable, __file__, "--first-result", engine, kind]
                    seconds = float(subprocess.check_output(command, env=environment).split()[-1])
                    print(f"BERT-base, {kind}, {engine}, {cache} cache: {seconds:.2f} s to the first result")


def soak() -> None:
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 8)).eval()
    fast = aicomp.compile(model, fallback=False)

    @torch.no_grad()
    def serve(calls: int) -> None:
        x = torch.randn(4, 8, 8, 8)
        torch.testing.assert_close(first := fast(x), model(x), rtol=1e-4, atol=1e-4)
        if not all(torch.equal(fast(x), first) for _ in range(calls)):
            raise AssertionError("a call gave another result")

    with ThreadPoolExecutor(4) as pool:
        for done in range(20_000, 100_001, 20_000):
            list(pool.map(serve, [5_000] * 4))
            print(
                f"{done:,} calls from 4 threads: peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,} KiB"
            )


def main() -> None:
    measures = {measure.__name__: measure for measure in (overhead, shapes, startup, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(measures)}; all by default")
    parser.add_argument("--first-result", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(measures):
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if arguments.first_result:
            return first_result(arguments.first_result[0], arguments.first_result[1] == "symbolic")
        os.environ["AICOMP_CACHE_DIR"] = folder
        for name in arguments.measures or measures:
            measures[name]()


if __name__ == "__main__":
    main()
