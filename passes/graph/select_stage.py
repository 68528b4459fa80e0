"""
    @stage_1(%w) { %h = stage.receive; ...; stage.send %g }      becomes      @main(%h, %w) { ...; return %g }

Keeps the stage whose number is the module's `aicomp.stage`, as a graph that any back end can compile. Its transfers
become its first arguments and results, which the runtime moves while the code works on another micro-batch.
"""

from mlir import ir

from aicomp.dialects import stage
from aicomp.dialects.context import IRError
from aicomp.dialects.function import Port, build_function, functions, input_ports, operations, output_ports
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.passes.lower.regions import copy_operations
from aicomp.passes.registry import define_pass, upstream


@define_pass
def select_stage(module: ir.Operation) -> None:
    """Make one stage of a pipeline the module's `@main`, with its transfers as arguments and results."""
    if (number := get_attribute(module, "stage")) is None:
        return
    stages = {
        function.name.value: function for function in functions(module) if "aicomp.arguments" in function.attributes
    }
    if (chosen := stages.get(f"stage_{number}")) is None:
        raise IRError(module, f"has no @stage_{number}: run partition-stages first")
    ops = operations(chosen.entry_block)[:-1]
    received = [(op.result, Port(type_of(op.result))) for op in ops if op.name == stage.RECEIVE]
    sent = [(op.operands[0], Port(type_of(op.operands[0]))) for op in ops if op.name == stage.SEND]
    inputs = dict([*received, *input_ports(chosen)])

    def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
        copies = dict(zip(inputs, arguments, strict=True))
        copy_operations([op for op in ops if op.name not in (stage.RECEIVE, stage.SEND)], copies)
        return [(copies[value], port) for value, port in (*sent, *output_ports(chosen))]

    with ir.InsertionPoint(chosen), chosen.location:
        main = build_function("main", 0, list(inputs.values()), body)
    set_attributes(main.operation, arguments=list(get_attribute(chosen.operation, "arguments")))
    for function in stages.values():
        function.erase()
    upstream("symbol-dce")(module)  # The other stages' branches.
