"""
    call @a(%x, %p); call @b(%x, %q); call @c(%p, %q, %y)      gain      aicomp.wave = 0, 0 and 1

Only the first kernel of a wave waits for those before it, so the others run beside it.
"""

from mlir import ir

from aicomp.dialects.types import set_attributes
from aicomp.passes.lower.calls import calls_in, entry_points
from aicomp.passes.lower.merge_siblings import MAX_PARTS
from aicomp.passes.registry import define_pass, is_enabled


@define_pass
def overlap_launches(module: ir.Operation) -> None:
    """Number the runs of consecutive launches that do not read each other's results."""
    most = MAX_PARTS if is_enabled(module, "elide-barriers") else 1
    for function in entry_points(module):
        wave, count, written = 0, 0, set[ir.Value]()
        for call in calls_in(function):
            if count == most or not written.isdisjoint(call.inputs):
                wave, count, written = wave + 1, 0, set()
            written.update(call.outputs)
            count += 1
            set_attributes(call.operation, wave=wave)
