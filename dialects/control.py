"""Control flow on tensors: `scf.if` and `scf.while`, whose regions call private functions.

    %y = scf.if %condition { %0 = func.call @then(%s0, %x); scf.yield %0 } else { ... @else ... }

So each function is one block, and the passes up to the `fused` stage need not know about regions. Such a function
takes the run-time sizes first and has ports, as `@main` does, and is called from one place.
"""

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import func, scf

from aicomp.dialects.function import Port, build_function, input_ports, output_ports, size_arguments
from aicomp.dialects.types import type_of

CONTROL = ("scf.if", "scf.while")
# Builds a function's ops on its tensors, and gives its results with their ports.
Body = Callable[[list[ir.Value]], Sequence[tuple[ir.Value, Port]]]


def branch(condition: ir.Value, arms: Sequence[tuple[Body, Sequence[ir.Value]]]) -> list[ir.Value]:
    """The condition is a bool of rank 0. Each of the two arms comes with its operands."""
    callees = [_define(name, *arm) for name, arm in zip(("then", "else"), arms, strict=True)]
    types = [value.type for value, port in output_ports(callees[0]) if not port.is_discarded]
    op = scf.IfOp(_extract(condition), types, has_else=True)
    for block, callee, (_, operands) in zip((op.then_block, op.else_block), callees, arms, strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp(_call(callee, operands))
    return list(op.results)


def loop(
    carried: Sequence[ir.Value], test: tuple[Body, Sequence[ir.Value]], step: tuple[Body, Sequence[ir.Value]]
) -> list[ir.Value]:
    """The test and the step each take the carried values and then their own operands.

    The carried values enter as copies, and are copied back after each step. So they can stay in one set of buffers,
    which nothing else needs and which the step does not write while it reads them.
    """

    def call(name: str, body: Body, operands: Sequence[ir.Value]) -> list[ir.Value]:
        return _call(_define(name, body, operands), operands)

    def copy(values: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
        return [(value, Port(type_of(value))) for value in values]

    types = [value.type for value in carried]
    op = scf.WhileOp(types, call("enter", copy, carried))
    with ir.InsertionPoint(block := op.before.blocks.append(*types)):
        (condition,) = call("test", test[0], [*block.arguments, *test[1]])
        scf.ConditionOp(_extract(condition), list(block.arguments))
    with ir.InsertionPoint(block := op.after.blocks.append(*types)):
        scf.YieldOp(call("carry", copy, call("step", step[0], [*block.arguments, *step[1]])))
    return list(op.results)


def _extract(condition: ir.Value) -> ir.Value:
    return ir.Operation.create("tensor.extract", [condition.type.element_type], [condition]).result


def _caller() -> func.FuncOp:
    owner = ir.InsertionPoint.current.block.owner
    while not isinstance(owner, func.FuncOp):
        owner = owner.operation.parent.opview
    return owner


def _define(name: str, body: Body, operands: Sequence[ir.Value]) -> func.FuncOp:
    """What the caller was given keeps its port, so a weight is still a weight."""
    caller = _caller()
    given, module = dict(input_ports(caller)), caller.operation.parent.regions[0].blocks[0]
    ports = [given.get(operand) or Port(type_of(operand)) for operand in operands]
    with ir.InsertionPoint(module):
        function = build_function(f"{name}_{len(module.operations)}", len(size_arguments(caller)), ports, body)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    return function


def _call(callee: func.FuncOp, operands: Sequence[ir.Value]) -> list[ir.Value]:
    results = func.CallOp(callee, [*size_arguments(_caller()), *operands]).results
    return [value for value, (_, port) in zip(results, output_ports(callee), strict=True) if not port.is_discarded]
