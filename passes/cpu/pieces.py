"""Cuts a large module in the LLVM dialect into several, so that LLVM can compile them on several cores.

Nearly all the code is in the kernels' tasks, which call nothing of ours but `meet`. So those are what is shared out.
"""

from mlir import ir

from aicomp.dialects.function import operations
from aicomp.passes.cpu.codegen.teamwork import MEET

PIECE_OPERATIONS = 4000  # LLVM takes about a tenth of a second for these.


def cut_into_pieces(module: ir.Operation, most: int) -> tuple[list[ir.Operation], set[str]]:
    """The module, with less in it, and the new ones; and the functions that one piece may call in another."""
    functions = {op.attributes["sym_name"].value: op for op in operations(module.regions[0].blocks[0])}
    sizes = {name: sum(len(block.operations) for block in op.regions[0]) for name, op in functions.items()}
    tasks = sorted((name for name in functions if "_task" in name and sizes[name]), key=lambda name: -sizes[name])
    count = min(most, len(tasks), sum(sizes.values()) // PIECE_OPERATIONS)
    if count < 2:
        return [module], set()
    pieces = [module, *(ir.Operation.create("builtin.module", regions=1, ip=False) for _ in range(count - 1))]
    for piece in pieces[1:]:
        block = piece.regions[0].blocks.append()
        for name, op in functions.items():
            if name == MEET or not sizes[name]:
                _declare(op, ir.InsertionPoint(block))
    loads, exported = [sum(sizes.values()) - sum(sizes[name] for name in tasks), *[0] * (count - 1)], {MEET}
    for name in tasks:
        loads[lightest := loads.index(min(loads))] += sizes[name]
        if lightest:
            _declare(functions[name], ir.InsertionPoint(functions[name]))
            pieces[lightest].regions[0].blocks[0].append(functions[name])
            exported.add(name)
    return pieces, exported


def _declare(function: ir.Operation, place: ir.InsertionPoint) -> None:
    attributes = {name: function.attributes[name] for name in function.attributes}
    ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=place)
