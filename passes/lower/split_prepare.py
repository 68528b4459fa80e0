"""
    @main(%x, %w, %y) { %p = alloc; call @pack(%w, %p) {aicomp.constant}; call @conv(%x, %p, %y) }

becomes

    @prepare(%x, %w, %p) { call @pack(%w, %p) }
    @main(%x, %w, %y, %p) { call @conv(%x, %p, %y) }

This is constant folding for weights that stay out of the IR: packing, the scale and shift of a batch norm,
and whatever else depends on weights alone runs once, and again when one of them changes. The prepared
arguments lie in one block of `aicomp.prepared_bytes`, each at the offset that is its `aicomp.prepared`.
"""

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.function import size_arguments
from aicomp.dialects.types import get_attribute, set_attributes, to_attribute
from aicomp.passes.lower.calls import add_arguments, arguments, calls_in, entry_points, steps_in
from aicomp.passes.lower.plan_memory import ALIGNMENT
from aicomp.passes.registry import define_pass
from aicomp.symbolic import round_up


@define_pass
def split_prepare(module: ir.Operation) -> None:
    """Move the kernels that depend on weights alone from @main to @prepare."""
    for main in entry_points(module):
        calls = calls_in(main)
        early = {call: None for call in calls if get_attribute(call.operation, "constant")}
        if not early:
            continue
        needed = {
            buffer for op in steps_in(main.entry_block) if not get_attribute(op, "constant") for buffer in op.operands
        }
        kept = [buffer for call in early for buffer in call.outputs if buffer in needed]
        marks, end = [], 0
        for buffer in kept:
            marks.append(to_attribute({"aicomp.prepared": end}))
            end += round_up(get_attribute(buffer.owner.operation, "bytes"), ALIGNMENT)
        set_attributes(module, prepared_bytes=end)

        shared = [*size_arguments(main), *arguments(main, "input", "weight")]
        prepare = func.FuncOp("prepare", ([], []), ip=ir.InsertionPoint(main))
        block = prepare.add_entry_block()
        types = [value.type for value in (*shared, *kept)]
        added = add_arguments(prepare, types, [*list(main.arg_attrs)[: len(shared)], *marks])
        renamed = dict(zip((*shared, *kept), added, strict=True))
        for call in early:
            for buffer in call.outputs:
                if buffer not in renamed:
                    block.append(buffer.owner.operation)
            block.append(call.operation)
            for number, operand in enumerate(call.operation.operands):
                call.operation.operands[number] = renamed.get(operand, operand)
        func.ReturnOp([], ip=ir.InsertionPoint(block))
        for buffer, argument in zip(kept, add_arguments(main, types[len(shared) :], marks), strict=True):
            buffer.replace_all_uses_with(argument)
            buffer.owner.erase()
