"""
    %y = memref.alloc(); call @add(%x, %skip, %y)      becomes      call @add(%x, %skip, %skip)

A kernel may write its result over an input that nothing needs afterwards, if it reads each element of that input
only to compute the same element of the result. The lines are then in its cache already.
"""

from mlir import ir

from aicomp.dialects.nest import loads_in
from aicomp.dialects.types import get_attribute, symbol_count
from aicomp.passes.lower.calls import calls_in, entry_points, kernel_functions
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import define_pass


def _overwritable(kernel: KernelBody) -> list[int]:
    """The numbers of the arguments."""
    if len(kernel.results) != 1 or not (stages := kernel.stages(kernel.results[0])):
        return []
    *earlier, root = stages
    nest = root.nest
    if symbol_count(nest.type.shape):  # Symbolic code may compute a row twice.
        return []
    elsewhere = {load.data.operand for load in loads_in(nest.body) if load.data.index != nest.type.index}
    elsewhere |= {load.data.operand for load in nest.term_loads}
    return [
        kernel.arguments[value].arg_number
        for operand, value in enumerate(root.inputs)
        if operand not in elsewhere
        and value in kernel.arguments
        and all(value not in stage.inputs for stage in earlier)
    ]


@define_pass
def update_in_place(module: ir.Operation) -> None:
    """Let a kernel overwrite an input that dies with it."""
    candidates = {name: _overwritable(KernelBody(kernel)) for name, kernel in kernel_functions(module).items()}
    for function in entry_points(module):
        for call in calls_in(function):
            result, wave = call.outputs[0], get_attribute(call.operation, "wave")
            for input in [call.operation.operands[number] for number in candidates[call.callee]]:
                if wave is None or not all(isinstance(value, ir.OpResult) for value in (input, result)):
                    continue
                still_needed = sum(get_attribute(use.owner.operation, "wave") >= wave for use in input.uses) > 1
                if input.type == result.type and not still_needed:
                    result.replace_all_uses_with(input)
                    result.owner.erase()
                    break
