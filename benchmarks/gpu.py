#!/usr/bin/env python3
"""Everything that needs a GPU. It starts 36 processes at once, so it wants a host with many cores.

    python benchmarks/gpu.py                    # all four steps
    python benchmarks/gpu.py tests sanitizer

tests       test/gpu on the GPU, PyTorch's operator samples included
sanitizer   the kernels' tests again, under compute-sanitizer's memcheck
kernels     a large product beside cuBLAS, and memory-bound kernels beside a copy
models      compare.py's measurement of each workload; they compile at once, and are then timed one by one
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import compare
import torch
import torch.nn.functional as F
from workloads import WORKLOADS

import aicomp
from aicomp.tools import engines, racing

PYTEST = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", "--tb=short", "-n", "8"]
TESTS = Path(__file__).parents[1] / "test" / "gpu"
PEERS = ["eager", "inductor_graphs"]  # torch.compile without CUDA graphs is never the faster of the two.
OURS = {"aicomp": {}, "trust_addresses": {"trust_addresses": True}}
SETTINGS = (("float32", 1, []), ("bfloat16", 1, PEERS), ("bfloat16", 32, PEERS))
UNSANITISED = "runtime", "operator_samples", "whole_models"  # They fail on purpose, take long, or launch nothing.
turns = None  # A barrier and a lock, which the workers inherit.


def tests() -> bool:
    return subprocess.run([*PYTEST, TESTS], check=False).returncode == 0


def sanitizer() -> bool:
    """Without PyTorch's caching allocator, each tensor is an allocation whose bounds the sanitizer knows."""
    tool = ["compute-sanitizer", "--target-processes=all", "--error-exitcode=1", "--report-api-errors=no"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*tool, *PYTEST, TESTS, *[f"--ignore={TESTS}/test_{name}.py" for name in UNSANITISED]]
    return subprocess.run(command, env=environment, check=False).returncode == 0


def device_microseconds(*runs) -> list[float]:
    """Medians over bursts of ten calls, taken in turn so that all see the same clocks."""
    samples = [[] for _ in runs]
    for _ in range(15):
        for run, times in zip(runs, samples, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            run()
            start.record()
            for _ in range(10):
                run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 100)
    return [statistics.median(times) for times in samples]


def _time_kernels() -> None:
    def beside(name, function, inputs, peer, share=1.0):
        fast = aicomp.compile(function, fallback=False)
        torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=2e-2, atol=2e-2)
        ours, theirs = device_microseconds(lambda: fast(*inputs), peer)
        print(f"{name:28}{ours:8.1f} us, {theirs * share / ours:.0%} of its peer's rate ({theirs:.1f} us)", flush=True)

    a, b = (torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) / 8 for _ in range(2))
    beside("linear 4096^3, cuBLAS", lambda a, b: F.linear(a, b), (a, b), lambda: F.linear(a, b))
    beside("matmul 4096^3, cuBLAS", lambda a, b: a @ b, (a, b), lambda: a @ b)
    x = torch.randn(65536, 4096, device="cuda", dtype=torch.bfloat16)
    copy = torch.empty_like(x).copy_
    beside("gelu, copy", lambda x: F.gelu(x), (x,), lambda: copy(x))
    beside("layer norm, copy", lambda x: F.layer_norm(x, (4096,)), (x,), lambda: copy(x))
    beside("softmax, copy", lambda x: x.softmax(1), (x,), lambda: copy(x))
    beside("transpose, copy", lambda x: x.t().contiguous(), (x,), lambda: copy(x))
    beside("column sum, copy", lambda x: x.sum(0), (x,), lambda: copy(x), share=0.5)


def kernels() -> bool:
    """In a process of its own, since one that has used the GPU cannot fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_time_kernels).result()
    return True


def _measure(name: str, dtype: str, batch: int, peers: list[str]) -> dict[str, dict]:
    compiled, alone = turns
    time_block, has_turn = racing.block_median_ms, False

    def take_turn() -> None:
        nonlocal has_turn
        if not has_turn:
            compiled.wait()
            has_turn = alone.acquire()

    def time_in_turn(*arguments):
        take_turn()
        return time_block(*arguments)

    racing.block_median_ms = time_in_turn
    engines.ENGINES |= {label: partial(engines.compiled, fallback=False, **own) for label, own in OURS.items()}
    options = argparse.Namespace(device="cuda", dtype=dtype, batch=batch, engines=[*OURS, *peers], rounds=1)
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            return compare.measure(WORKLOADS[name], options)
    finally:
        take_turn()
        alone.release()


def models() -> bool:
    global turns
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, count = multiprocessing.get_context("fork"), len(SETTINGS) * len(WORKLOADS)
    turns, passed = (context.Barrier(count), context.Lock()), True
    with ProcessPoolExecutor(count, context) as pool:
        jobs = [{name: pool.submit(_measure, name, *setting) for name in WORKLOADS} for setting in SETTINGS]
        for (dtype, batch, peers), futures in zip(SETTINGS, jobs, strict=True):
            table = {name: future.result() for name, future in futures.items()}
            print(f"{f'{dtype}, batch {batch}, ms':24}" + "".join(f"{name:>18}" for name in (*OURS, *peers)))
            for name, row in table.items():
                cells = [f"{cell['ms']:.4g}" if "ms" in cell else cell["failed"] for cell in row.values()]
                print(f"{name:24}" + "".join(f"{cell:>18}" for cell in cells))
                passed &= all("ms" in row[label] for label in OURS)
            if peers:
                table = {name: {label: row[label] for label in ("aicomp", *peers)} for name, row in table.items()}
                print("speed-up:", ", ".join(f"{x:.2f}x {name}" for name, x in compare.speedups(table).items()))
    return passed


def main() -> None:
    steps = {step.__name__: step for step in (tests, sanitizer, kernels, models)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="step")
    chosen = parser.parse_args().steps or steps
    if unknown := set(chosen) - set(steps):
        parser.error(f"there is no step {', '.join(unknown)}: choose from {', '.join(steps)}")
    if not torch.cuda.device_count():
        parser.error("PyTorch finds no GPU")
    if failed := [name for name in chosen if not steps[name]()]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
