"""What the benchmarks share: the models, a timer, and this host's ceilings."""

import ctypes
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import models
import torch
import workloads
from llvmlite import ir

from aicomp.target import parse_target

WORKLOADS = workloads.WORKLOADS | models.WORKLOADS
CHAINS = 12  # Independent multiply-adds: enough for two units with a latency of 5.


def build(name, batch=1):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name](batch)
    return model.eval(), inputs


def median_seconds(run, budget=0.5):
    samples, deadline = [], time.perf_counter() + budget
    while len(samples) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def peak_flops(target_name="cpu", steps=5_000_000):
    """float32 multiply-adds on registers alone, on every thread."""
    target, threads = parse_target(target_name), torch.get_num_threads()
    lanes, count = target.vector_bytes // 4, ir.IntType(64)
    vector, module = ir.VectorType(ir.FloatType(), lanes), ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fma.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(ir.FloatType(), []), "spin")
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)
    builder = ir.IRBuilder(loop)
    step, *chains = [builder.phi(kind) for kind in (count, *[vector] * CHAINS)]
    results = [builder.call(fma, [chain, vector([0.731] * lanes), vector([1.3] * lanes)]) for chain in chains]
    following = builder.add(step, count(1))
    starts = [count(0), *[vector([n + lane / 7 for lane in range(lanes)]) for n in range(CHAINS)]]
    for phi, start, result in zip([step, *chains], starts, [following, *results], strict=True):
        phi.add_incoming(start, entry)
        phi.add_incoming(result, loop)
    builder.cbranch(builder.icmp_signed("<", following, count(steps)), loop, done)
    builder = ir.IRBuilder(done)
    total = results[0]
    for result in results[1:]:
        total = builder.fadd(total, result)
    builder.ret(builder.extract_element(total, count(0)))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(target.processor, target.features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    spin = ctypes.CFUNCTYPE(ctypes.c_float)(engine.get_function_address("spin"))
    with ThreadPoolExecutor(threads) as pool:
        seconds = median_seconds(lambda: [job.result() for job in [pool.submit(spin) for _ in range(threads)]])
    return 2 * lanes * CHAINS * steps * threads / seconds


def memory_bandwidth():
    """Bytes per second, reading a tensor that is far larger than the caches."""
    data = torch.ones(1 << 27)
    return data.nbytes / median_seconds(data.sum)
