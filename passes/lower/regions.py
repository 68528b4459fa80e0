"""A kernel in the mixed IR: an `scf.execute_region` around its nests or graph ops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlir import ir

from aicomp.dialects.context import merge_locations
from aicomp.dialects.function import operations
from aicomp.dialects.types import set_attributes

REGION = "scf.execute_region"


def regions(block: ir.Block) -> list[ir.Operation]:
    return [op for op in operations(block) if op.name == REGION]


def body_of(region: ir.Operation) -> ir.Block:
    return region.regions[0].blocks[0]


def yielded(region: ir.Operation) -> list[ir.Value]:
    return list(body_of(region).operations[-1].operands)


def enclose(
    members: Sequence[ir.Operation], results: Sequence[ir.Value], before: ir.Operation, **attributes: Any
) -> ir.Operation:
    """Move the operations into a new region. Nothing inside may use the results, nor anything outside the rest."""
    location = merge_locations(member.location for member in members)
    region = ir.Operation.create(
        REGION,
        [result.type for result in results],
        attributes={"no_inline": ir.UnitAttr.get()},
        regions=1,
        loc=location,
        ip=ir.InsertionPoint(before),
    )
    block = region.regions[0].blocks.append()
    for member in members:
        block.append(member)
    for inner, outer in zip(results, region.results, strict=True):
        inner.replace_all_uses_with(outer)
    ir.Operation.create("scf.yield", [], list(results), ip=ir.InsertionPoint(block))
    set_attributes(region, **attributes)
    return region


def rename_operands(op: ir.Operation, renamed: Mapping[ir.Value, ir.Value]) -> None:
    """In the op, and in all that is inside it."""
    operands = op.operands
    for number, operand in enumerate(operands):
        if operand in renamed:
            operands[number] = renamed[operand]
    for region in op.regions:
        for block in region:
            for inner in operations(block):
                rename_operands(inner, renamed)


def copy_operations(ops: Iterable[ir.Operation], copies: dict[ir.Value, ir.Value]) -> None:
    """Builds the ops again at the insertion point. `copies` has the values that they read, and gains their results."""
    for op in ops:
        rename_operands(copy := op.clone().operation, copies)
        copies.update(zip(op.results, copy.results, strict=True))
