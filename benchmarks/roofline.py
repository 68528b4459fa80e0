"""Each kernel's time and its share of this host's roofline, through both ways of calling aicomp."""

import argparse
import statistics
from collections import defaultdict

import torch
from measure import WORKLOADS, build, median_seconds

import aicomp
from aicomp.explaining.ceilings import memory_bandwidth, peak_flops
from aicomp.runtime.cpu import record_kernels
from aicomp.target import parse_target

CALLS = 11


def kernel_seconds(run, seconds):
    """Each kernel, with its median share of a call's time."""
    with record_kernels() as recording:
        for _ in range(CALLS):
            run()
    count = len(recording) // CALLS
    ticks = [statistics.median(ticks for _, ticks in recording[number::count]) for number in range(count)]
    return [(kernel, seconds * share / sum(ticks)) for (kernel, _), share in zip(recording, ticks, strict=False)]


def report(name, options, flops, bandwidth):
    model, inputs = build(name, options.batch)
    fast = aicomp.compile(model, fallback=False, target=options.target)
    seconds = median_seconds(lambda: fast(*inputs))
    kernels = kernel_seconds(lambda: fast(*inputs), seconds)
    line = f"{name}: {seconds * 1e3:.4g} ms, {sum(k.flops for k, _ in kernels) / seconds / flops:.0%} of the peak"
    if options.backend:
        torch.compiler.reset()
        through_torch = torch.compile(model, backend="aicomp")
        line += f"; {median_seconds(lambda: through_torch(*inputs)) * 1e3:.4g} ms through torch.compile"
    print(line, flush=True)
    by_name = defaultdict(list)
    for kernel, time in kernels:
        by_name[kernel.name].append((kernel, time))
    for calls in sorted(by_name.values(), key=lambda calls: -sum(time for _, time in calls))[: options.kernels]:
        kernel, time = calls[0][0], statistics.mean(time for _, time in calls)
        floors = {"arithmetic": kernel.flops / flops, "memory": kernel.bytes / bandwidth}
        bound = max(floors, key=floors.get)
        print(f"  {len(calls):3} x {time * 1e6:8.1f} us {floors[bound] / time:5.0%} of {bound:10} {kernel.results}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--target", default="cpu", help="cpu:x86-64-v3 measures AVX2 on an AVX-512 host")
    parser.add_argument("--kernels", type=int, default=8, help="how many of the costliest to list")
    parser.add_argument("--backend", action="store_true", help='also time torch.compile(backend="aicomp")')
    options = parser.parse_args()
    flops, bandwidth = peak_flops(parse_target(options.target, torch.get_num_threads())), memory_bandwidth()
    print(f"{flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s. Data that is in the caches can pass 100% of memory.")
    with torch.no_grad():
        for name in options.names or WORKLOADS:
            report(name, options, flops, bandwidth)


if __name__ == "__main__":
    main()
