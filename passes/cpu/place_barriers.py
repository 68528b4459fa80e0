"""Numbers the calls in waves, `aicomp.wave`. Threads meet at a barrier between waves, and nowhere else.

A call joins the current wave unless it reads what another thread may still be writing. A kernel of one task
runs on the thread `aicomp.thread`: after its producers if they are on one thread, or else beside its neighbours.
No wave spans two blocks. The load of a condition is a wave of its own, so all threads read the same.
"""

from mlir import ir

from aicomp.dialects.types import set_attributes
from aicomp.passes.cpu.codegen.task_writer import Tasks
from aicomp.passes.lower.calls import calls_in, entry_points, kernel_functions, steps_in
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import cpu_target_of, define_pass, is_enabled
from aicomp.target import CpuTarget

EVERY_THREAD = -1
MAX_WAVE = 8  # Calls. Memory is only reused between waves.


def _is_one_task(kernel: KernelBody, target: CpuTarget) -> bool:
    parts = [kernel.stages(result) for result in kernel.results]
    return all(stages and Tasks(stages, target).count == 1 for stages in parts)


@define_pass
def place_barriers(module: ir.Operation) -> None:
    """Let independent kernels run side by side, with a barrier only where data crosses threads."""
    target = cpu_target_of(module)
    serial = {name: _is_one_task(KernelBody(kernel), target) for name, kernel in kernel_functions(module).items()}
    limit = MAX_WAVE if is_enabled(module, "elide-barriers") else 1
    for function in entry_points(module):
        calls = {call.operation: call for call in calls_in(function)}
        is_parallel = not all(serial[call.callee] for call in calls.values())
        set_attributes(function.operation, parallel=is_parallel)
        wave = members = branches = 0
        writers: dict[ir.Value, int] = {}  # The thread that writes each buffer in this wave.
        block = function.entry_block
        for op in steps_in(block):
            if block != (block := op.block) or op not in calls:
                wave, members, branches, writers = wave + 1, 0, 0, {}
            if (call := calls.get(op)) is None:
                set_attributes(op, wave=wave)
                members = limit
                continue
            waits = {writers[buffer] for buffer in call.inputs if buffer in writers}
            follows = serial[call.callee] and len(waits) == 1 and EVERY_THREAD not in waits
            if (waits and not (follows and is_parallel)) or members == limit:
                wave, members, branches, writers, waits = wave + 1, 0, 0, {}, set()
            thread = EVERY_THREAD if not serial[call.callee] else waits.pop() if waits else branches * is_parallel
            if thread != EVERY_THREAD:
                set_attributes(call.operation, thread=thread)
                branches = max(branches, thread + 1)
            set_attributes(call.operation, wave=wave)
            writers |= dict.fromkeys(call.outputs, thread)
            members += 1
