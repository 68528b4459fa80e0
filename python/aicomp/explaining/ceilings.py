"""The most arithmetic and memory traffic that this host can do: the two sides of its roofline."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from aicomp.passes.cpu.machine_code import machine_for
from aicomp.runtime.cpu import link
from aicomp.target import CpuTarget
from aicomp.timing import median_seconds

_CHAINS = 12  # Independent multiply-adds: enough for two units with a latency of 5.
_STEPS = 5_000_000  # About 10 ms.
_BUDGET_SECONDS = 0.15


@cache
def peak_flops(target: CpuTarget) -> float:
    """float32 multiply-adds on registers alone, on each of the target's threads."""
    lanes, threads = target.vector_bytes // 4, target.threads
    code = machine_for(target).emit_object(llvm.parse_assembly(str(_spinning(lanes))))
    library = link(llvm.JITLibraryBuilder().add_object_img(code), "spin")
    spin = ctypes.CFUNCTYPE(ctypes.c_float)(library["spin"])
    with ThreadPoolExecutor(threads) as pool:
        run = lambda: [job.result() for job in [pool.submit(spin) for _ in range(threads)]]
        return 2 * lanes * _CHAINS * _STEPS * threads / median_seconds(run, _BUDGET_SECONDS)


@cache
def memory_bandwidth() -> float:
    """Bytes per second, reading a tensor that is far larger than the caches."""
    data = torch.ones(1 << 27, dtype=torch.float32, device="cpu")
    return data.nbytes / median_seconds(data.sum, _BUDGET_SECONDS)


def _spinning(lanes: int) -> ir.Module:
    count, vector, module = ir.IntType(64), ir.VectorType(ir.FloatType(), lanes), ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(ir.FloatType(), []), "spin")
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)
    builder = ir.IRBuilder(loop)
    step, *chains = [builder.phi(kind) for kind in (count, *[vector] * _CHAINS)]
    results = [builder.call(fma, [chain, vector([0.731] * lanes), vector([1.3] * lanes)]) for chain in chains]
    following = builder.add(step, count(1))
    starts = [count(0), *[vector([n + lane / 7 for lane in range(lanes)]) for n in range(_CHAINS)]]
    for phi, start, result in zip([step, *chains], starts, [following, *results], strict=True):
        phi.add_incoming(start, entry)
        phi.add_incoming(result, loop)
    builder.cbranch(builder.icmp_signed("<", following, count(_STEPS)), loop, done)
    builder = ir.IRBuilder(done)
    total = results[0]
    for result in results[1:]:
        total = builder.fadd(total, result)
    builder.ret(builder.extract_element(total, count(0)))
    return module
