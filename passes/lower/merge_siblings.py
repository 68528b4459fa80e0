"""
    q = region(x); k = region(x); v = region(x)      becomes      q, k, v = region(x)

Kernels that read the same tensor, and not each other, become one launch with several independent parts.
"""

from mlir import ir

from aicomp.dialects.function import functions, input_ports, operations, returned
from aicomp.dialects.types import get_attribute, set_attributes
from aicomp.passes.lower.dataflow import captured_values, update_pairs
from aicomp.passes.lower.regions import REGION, body_of, enclose, yielded
from aicomp.passes.registry import define_pass

MAX_PARTS = 4  # All the results are alive at once, so a wide fan-out would swell the workspace.


def _merge(siblings: list[ir.Operation]) -> None:
    members = [op for region in siblings for op in operations(body_of(region))[:-1]]
    results = [value for region in siblings for value in yielded(region)]
    outer = [value for region in siblings for value in region.results]
    boundaries = dict.fromkeys(get_attribute(region, "boundary", "") for region in siblings)
    merged = enclose(members, results, siblings[0], boundary="; ".join(filter(None, boundaries)))
    if decisions := [key for region in siblings for key in get_attribute(region, "decisions", ())]:
        set_attributes(merged, decisions=decisions)
    for old, new in zip(outer, merged.results, strict=True):
        old.replace_all_uses_with(new)
    for region in siblings:
        region.erase()


@define_pass
def merge_siblings(module: ir.Operation) -> None:
    """Launch independent kernels that share an input together."""
    for function in functions(module):
        ops = operations(function.entry_block)
        steady = {value for value, port in input_ports(function) if port.is_weight}
        constant = {op: None for op in ops if op.name == REGION and get_attribute(op, "constant")}
        others = [op for op in ops if op not in constant]
        for region in constant:  # They go first, so that no sibling has to wait for one.
            steady.update(region.results)
            region.move_before(others[0])
        # What overwrites an input may have to wait for that input's other readers.
        replacing = {returned(function)[result] for result, _ in update_pairs(module)}
        groups: dict[int, list[ir.Operation]] = {}  # By the position of the first member.
        ready: dict[ir.Value, int] = {}
        latest_reader: dict[ir.Value, int] = {}
        for position, op in enumerate(others):
            if op.name == REGION and replacing.isdisjoint(op.results):
                inputs = [v for v in captured_values(op) if v not in steady and isinstance(v.type, ir.RankedTensorType)]
                earliest = max((ready.get(value, -1) for value in inputs), default=-1)
                hosts = [latest_reader[value] for value in inputs if latest_reader.get(value, -1) > earliest]
                position = next((host for host in hosts if len(groups[host]) < MAX_PARTS), position)
                groups.setdefault(position, []).append(op)
                latest_reader.update(dict.fromkeys(inputs, position))
            ready.update(dict.fromkeys(op.results, position))
        for siblings in groups.values():
            if len(siblings) > 1:
                _merge(siblings)
