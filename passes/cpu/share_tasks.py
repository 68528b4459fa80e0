"""
    {aicomp.task = [32, 0]}      becomes      {aicomp.task = [64, 0], aicomp.shared_rows = 64}

Cutting a kernel by rows makes every thread stream all its weights, which only pays with many rows. When their number
is symbolic, the same code serves few rows too: up to `aicomp.shared_rows` there is one task, in which the threads share
out each stage (a contraction by its columns) and meet between stages. See teamwork.py for that code.
An even cut may leave a task half of `aicomp.task`, which is raised so that this half is still enough rows.
"""

from mlir import ir

from aicomp.dialects.function import functions, input_ports, size_arguments
from aicomp.dialects.linalg import Generic, read_nests
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.passes.cpu.costs.register_tiles import Vectorised
from aicomp.passes.cpu.costs.spans import Stage, row_unit
from aicomp.passes.lower.regions import body_of, regions
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.target import CpuTarget

ROWS_PER_THREAD = 32  # With more, a thread's arithmetic hides its reading of all the weights.
WEIGHT_BYTES = 128 << 10  # For each meeting. Reading less than this twice costs less than the meeting does.


def _members(stages: list[Generic], weights: set[ir.Value], target: CpuTarget) -> int:
    """How many threads can share a task, if that pays."""
    shape, task = stages[-1].nest.type.shape, stages[-1].attributes["task"]
    if len(shape) != 2 or shape[0].is_constant or not task[0] or task[1] or not shape[1].is_constant:
        return 0
    if task[0] % row_unit([Stage(Vectorised.of(stage, target), ()) for stage in stages]):  # It is not cut evenly.
        return 0
    products = [stage for stage in stages if stage.nest.factors and not weights.isdisjoint(stage.inputs)]
    read = [type_of(value) for stage in products for value in stage.inputs if value in weights]
    if sum(weight.size.constant * weight.dtype.bytes for weight in read) < WEIGHT_BYTES * len(stages):
        return 0
    return min(target.threads, *map(_panels, products))


def _panels(product: Generic) -> int:
    """How many threads its columns have work for."""
    axes = zip(product.nest.type.shape, product.attributes["tile"], strict=False)
    return max((extent.constant // tile for extent, tile in axes if extent.is_constant), default=0)


@define_pass
def share_tasks(module: ir.Operation) -> None:
    """Let the threads work on one task together when a symbolic kernel has few rows."""
    target = cpu_target_of(module)
    for function in functions(module):
        kernels = regions(function.entry_block)
        weights = {value for value, port in input_ports(function) if port.is_weight}
        weights |= {value for kernel in kernels if get_attribute(kernel, "constant") for value in kernel.results}
        for kernel in kernels if size_arguments(function) else ():
            if (stages := read_nests(body_of(kernel))) and (members := _members(stages, weights, target)) > 1:
                rows = max(stages[-1].attributes["task"][0], 2 * ROWS_PER_THREAD)
                set_attributes(stages[-1].operation, task=(rows, 0), shared_rows=min(rows, ROWS_PER_THREAD * members))
