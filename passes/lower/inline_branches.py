"""
    scf.if %c { %y = func.call @then(%x); scf.yield %y }      becomes      scf.if %c { %y = region(%x); scf.yield %y }

Each branch and loop body has been fused and scheduled as a function of its own. From here on, all the kernels of a
call belong to `@main`, so that they share its workspace, its barriers and its `@prepare`.
"""

from mlir import ir

from aicomp.dialects.context import IRError
from aicomp.dialects.function import functions, operations, returned
from aicomp.passes.lower.calls import in_order
from aicomp.passes.registry import define_pass


@define_pass
def inline_branches(module: ir.Operation) -> None:
    """Put the kernels of each branch and loop body in the place of its call."""
    callees = {function.name.value: function for function in functions(module)}
    calls = [op for function in callees.values() for op in in_order(function.entry_block) if op.name == "func.call"]
    for call in [call for call in calls if call.attributes["callee"].value in callees]:
        if (callee := callees.pop(call.attributes["callee"].value, None)) is None:
            raise IRError(call, "must be the only call of its function")
        if [value.type for value in call.operands] != callee.type.inputs:
            raise IRError(call, f"has other operands than its function takes: {callee.type}")
        for argument, operand in zip(callee.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        for result, value in zip(call.results, returned(callee), strict=True):
            result.replace_all_uses_with(value)
        for op in operations(callee.entry_block)[:-1]:
            op.move_before(call)
        call.erase()
        callee.erase()
