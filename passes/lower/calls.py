"""`@main` and `@prepare` once the kernels are outlined: allocations, and calls inside any `scf.if` and `scf.while`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.context import IRError, origins
from aicomp.dialects.control import CONTROL
from aicomp.dialects.function import functions, is_unused, operations, size_arguments
from aicomp.dialects.types import from_attribute, get_attribute
from aicomp.runtime.program import Kernel


@dataclass(eq=False)
class Call:
    operation: ir.Operation
    callee: str
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    def describe(self, results: str, schedule: str) -> Kernel:
        found = origins(self.operation.location)
        names, lines = (tuple(dict.fromkeys(filter(None, [origin[part] for origin in found]))) for part in (0, 1))
        facts = [get_attribute(self.operation, *fact) for fact in (("boundary", ""), ("flops", 0), ("bytes", 0))]
        return Kernel(self.callee, names, lines, results, schedule, *facts)


def is_kernel(function: func.FuncOp) -> bool:
    return "sym_visibility" in function.attributes


def entry_points(module: ir.Operation) -> list[func.FuncOp]:
    return [function for function in functions(module) if not is_kernel(function)]


def kernel_functions(module: ir.Operation) -> dict[str, func.FuncOp]:
    return {function.name.value: function for function in functions(module) if is_kernel(function)}


def in_order(block: ir.Block) -> Iterator[ir.Operation]:
    """The block's ops, with those inside each branch and loop after it."""
    for op in operations(block):
        yield op
        for region in op.regions if op.name in CONTROL else ():
            yield from in_order(region.blocks[0])


def steps_in(block: ir.Block) -> list[ir.Operation]:
    """What touches memory: the calls, and the loads of conditions."""
    return [op for op in in_order(block) if op.name in ("func.call", "memref.load")]


def calls_in(function: func.FuncOp) -> list[Call]:
    calls, sizes = [], len(size_arguments(function))
    for op in in_order(function.entry_block):
        if op.name == "func.call":
            buffers = list(op.operands)[sizes:]
            if not 0 < (outputs := get_attribute(op, "outputs", 0)) <= len(buffers):
                raise IRError(op, "needs `aicomp.outputs`, the number of its last operands that it writes")
            calls.append(Call(op, op.attributes["callee"].value, buffers[:-outputs], buffers[-outputs:]))
    return calls


def arguments(function: func.FuncOp, *roles: str) -> list[ir.Value]:
    """Those marked "input", "weight", "output" or "prepared"."""
    marks = from_attribute(function.arg_attrs) if "arg_attrs" in function.attributes else ()
    return [
        value
        for value, mark in zip(function.arguments, marks, strict=False)
        if any(f"aicomp.{r}" in mark for r in roles)
    ]


def inputs_read(function: func.FuncOp) -> tuple[int, ...]:
    """The numbers of the inputs, weights included, that an entry point uses."""
    return tuple(n for n, value in enumerate(arguments(function, "input", "weight")) if not is_unused(value))


def add_arguments(function: func.FuncOp, types: list[ir.Type], marks: list[ir.Attribute]) -> list[ir.Value]:
    block, old_marks = function.entry_block, list(function.arg_attrs) if len(function.arguments) else []
    added = [block.add_argument(type, function.location) for type in types]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([a.type for a in block.arguments], []))
    function.arg_attrs = [*old_marks, *marks]
    return added


def program_fields(module: ir.Operation, summaries: Mapping[str, tuple[str, str]]) -> dict[str, Any]:
    """What a `Program` holds for any target. `summaries` has each kernel's results and schedule, in words."""
    entries = {function.name.value: function for function in entry_points(module)}
    main = entries["main"]
    return {
        "size_count": len(size_arguments(main)),
        "input_count": len(arguments(main, "input", "weight")),
        "output_count": len(arguments(main, "output")),
        "prepared_from": inputs_read(entries["prepare"]) if "prepare" in entries else (),
        "read_by_main": inputs_read(main),
        "prepared_bytes": get_attribute(module, "prepared_bytes", 0),
        "kernels": tuple(call.describe(*summaries[call.callee]) for call in calls_in(main)),
    }
