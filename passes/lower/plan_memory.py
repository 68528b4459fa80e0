"""
    %a = memref.alloc() {aicomp.bytes = 100}      gains      {aicomp.offset = 128}

Buffers whose lifetimes do not meet share a slot of the workspace, whose size the function gets as
`aicomp.workspace_bytes`. Calls with the same `aicomp.wave` may run at once, so time is counted in waves.
What a loop uses from before it lives until the loop ends.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from aicomp.dialects.function import size_hints
from aicomp.dialects.types import get_attribute, set_attributes, to_size
from aicomp.passes.lower.calls import entry_points, in_order, steps_in
from aicomp.passes.registry import define_pass, is_enabled
from aicomp.symbolic import ZERO, Expr, round_up, upper_bound

ALIGNMENT = 128  # The pair of cache lines that a processor fetches together, and a GPU's line.


@dataclass
class Lifetime:
    bytes: Expr
    first: int
    last: int


def pack[Key: Hashable](lifetimes: Mapping[Key, Lifetime], hints: Sequence[int]) -> tuple[dict[Key, Expr], Expr]:
    """An offset for each buffer, and the size of the whole. Buffers come in the order of their births."""
    sizes: list[Expr] = []
    slots: dict[Key, int] = {}
    free: list[int] = []
    released: dict[int, list[int]] = defaultdict(list)
    now = 0
    for key, lifetime in lifetimes.items():
        for moment in range(now, lifetime.first):
            free += released.pop(moment, [])
        now, wanted = lifetime.first, lifetime.bytes.evaluate(hints)
        # The nearest in size. A far larger slot is kept for a buffer that needs it.
        fits = {slot: size for slot in free if (size := sizes[slot].evaluate(hints)) <= 8 * wanted}
        if fits:
            free.remove(slot := min(fits, key=lambda slot: (fits[slot] < wanted, abs(fits[slot] - wanted))))
        else:
            slot, sizes = len(sizes), [*sizes, ZERO]
        sizes[slot], slots[key] = upper_bound([sizes[slot], lifetime.bytes]), slot
        released[lifetime.last].append(slot)
    starts = [ZERO]
    for size in sizes:
        starts.append(starts[-1] + round_up(size, ALIGNMENT))
    return {key: starts[slot] for key, slot in slots.items()}, starts[-1]


@define_pass
def plan_memory(module: ir.Operation) -> None:
    """Place every allocation in one workspace, sharing memory between those that are never alive together."""
    shares = is_enabled(module, "share-memory")
    for function in entry_points(module):
        waves = {op: get_attribute(op, "wave", number) for number, op in enumerate(steps_in(function.entry_block))}
        end = max(waves.values(), default=0)
        lifetimes: dict[ir.Value, Lifetime] = {}
        for op, wave in waves.items():
            for buffer in op.operands:
                if isinstance(buffer, ir.OpResult):
                    size = to_size(get_attribute(buffer.owner.operation, "bytes"))
                    lifetimes.setdefault(buffer, Lifetime(size, wave, wave)).last = wave if shares else end
        for loop in in_order(function.entry_block):
            if loop.name == "scf.while":
                inside = [waves[op] for region in loop.regions for op in steps_in(region.blocks[0])]
                for lifetime in lifetimes.values():
                    if lifetime.first < inside[0] <= lifetime.last:
                        lifetime.last = max(lifetime.last, inside[-1])
        offsets, total = pack(lifetimes, size_hints(module))
        for buffer, offset in offsets.items():
            set_attributes(buffer.owner.operation, offset=offset)
        set_attributes(function.operation, workspace_bytes=total)
