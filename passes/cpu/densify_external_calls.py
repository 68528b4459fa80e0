"""
    %y = call @external(%x)      becomes      %dense = copy(%x); %0 = call @external(%dense); %y = copy(%0)

A user's function is promised dense, row-major tensors. Only the graph's own inputs and results can be anything else.
"""

from mlir import ir

from aicomp.dialects.external import is_external_call
from aicomp.dialects.function import Port, functions, input_ports, operations, output_ports, size_arguments
from aicomp.dialects.linalg import write_nest
from aicomp.dialects.nest import copy_nest
from aicomp.dialects.types import type_of
from aicomp.passes.registry import define_pass


@define_pass
def densify_external_calls(module: ir.Operation) -> None:
    """Copy the operands and results of users' kernels that the caller lays out in another way than row-major."""
    for function in functions(module):
        if not (calls := [op for op in operations(function.entry_block) if is_external_call(op)]):
            continue
        crossing = {value for call in calls for value in (*call.operands, *call.results)}
        terminator, sizes = operations(function.entry_block)[-1], size_arguments(function)
        for number, (value, port) in enumerate(output_ports(function)):
            if value in crossing and port.buffer != Port(port.type).buffer:
                with ir.InsertionPoint(terminator), value.owner.location:
                    terminator.operands[number] = write_nest(copy_nest(port.type), [value], sizes).result
        strided = {value for value, port in input_ports(function) if port.buffer != Port(port.type).buffer}
        for call in calls:
            for number, value in enumerate(call.operands):
                if value in strided:
                    with ir.InsertionPoint(call), call.location:
                        call.operands[number] = write_nest(copy_nest(type_of(value)), [value], sizes).result
