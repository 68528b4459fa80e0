"""
    %y = memref.alloc(); call @add(%x, %skip, %y)      becomes      call @add(%x, %skip, %skip)

A kernel may write its result over an input that nothing needs afterwards, if it reads each element of that input
only to compute the same element of the result. The lines are then in its cache already.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.external import is_external_call
from aicomp.dialects.types import get_attribute, set_attributes, symbol_count
from aicomp.passes.lower.calls import Call, calls_in, entry_points, kernel_functions
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import define_pass


def may_overwrite(kernel: KernelBody, result: int, argument: int) -> bool:
    """Whether the kernel's result of that number can be in the memory of one of its arguments."""
    old = next(value for value, memref in kernel.arguments.items() if memref.arg_number == argument)
    new = kernel.results[result]
    if op := graph.producer(new):
        return op.name == "update" and old not in op.operands[1:] and kernel.buffer(old) == kernel.buffer(new)
    if is_external_call(new.owner.operation) or any(is_external_call(use.owner.operation) for use in old.uses):
        return False
    root = kernel.stages(new)[-1]
    nest = root.nest
    if nest.reduction and symbol_count(nest.type.shape):  # Symbolic code may compute a row twice.
        return False
    loads = [load for load in nest.loads if root.inputs[load.data.operand] == old]
    return all(old not in generic.inputs for generic in kernel.generics if generic is not root) and all(
        load not in nest.term_loads and kernel.buffer(old).at(load.data.index) == kernel.buffer(new).offset
        for load in loads
    )


def _overwritable(kernel: KernelBody) -> list[int]:
    """The numbers of the arguments."""
    if len(kernel.results) != 1:
        return []
    numbers = [memref.arg_number for value, memref in kernel.arguments.items() if value not in kernel.results]
    return [number for number in numbers if may_overwrite(kernel, 0, number)]


def _separate_waves(calls: list[Call]) -> None:
    """A call that overwrites an input of the function starts a new wave if it has to wait for its own."""
    waves: list[int] = []
    added = 0
    for call in calls:
        wave, distance = get_attribute(call.operation, "wave", len(waves)), get_attribute(call.operation, "after")
        added += bool(distance) and waves[-distance] == wave + added
        waves.append(wave + added)
        if added:
            set_attributes(call.operation, wave=wave + added)


@define_pass
def update_in_place(module: ir.Operation) -> None:
    """Let a kernel overwrite an input that dies with it."""
    candidates = {name: _overwritable(KernelBody(kernel)) for name, kernel in kernel_functions(module).items()}
    for function in entry_points(module):
        _separate_waves(calls := calls_in(function))
        for call in calls:
            if call.operation.block != function.entry_block:  # A loop reads its inputs again; branches share results.
                continue
            result, wave = call.outputs[0], get_attribute(call.operation, "wave")
            for input in [call.operation.operands[number] for number in candidates[call.callee]]:
                if wave is None or not all(isinstance(value, ir.OpResult) for value in (input, result)):
                    continue
                still_needed = sum(get_attribute(use.owner.operation, "wave") >= wave for use in input.uses) > 1
                if input.type == result.type and not still_needed:
                    result.replace_all_uses_with(input)
                    result.owner.erase()
                    break
