"""Applies patterns to graph ops. MLIR's own driver would leave dead IRDL ops behind, and so miscount uses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import functions, is_unused, operations

ELEMENTWISE = ("unary", "binary", "select", "cast", "quantize")
Rule = Callable[[graph.Op], ir.Value | None]


@dataclass(frozen=True)
class Pattern:
    names: tuple[str, ...]  # The ops that it is tried on; all, if there are none.
    rule: Rule  # Gives the op's replacement, or None.


def pattern(*names: str) -> Callable[[Rule], Pattern]:
    return lambda rule: Pattern(names, rule)


def has_one_use(value: ir.Value) -> bool:
    return len(list(islice(value.uses, 2))) == 1


def rewrite(module: ir.Operation, patterns: Iterable[Pattern], revisit: bool = True) -> None:
    """One sweep from inputs to results. With `revisit`, the ops that a pattern builds are visited next."""
    patterns = list(patterns)
    for function in functions(module):
        settled: set[ir.Value] = set()
        pending = [graph.Op(op) for op in reversed(operations(function.entry_block)) if graph.is_graph_op(op)]
        while pending:
            op = pending.pop()
            if (replacement := _replacement(graph.Op(op.operation), patterns)) is None:
                settled.add(op.result)
                continue
            op.result.replace_all_uses_with(replacement)
            pending += reversed(_new_ops(replacement, settled, {}) if revisit else [])
            _erase_with_inputs(op.result, settled)


def _replacement(op: graph.Op, patterns: list[Pattern]) -> ir.Value | None:
    if is_unused(op.result):
        return None
    with ir.InsertionPoint(op.operation), op.operation.location:
        for candidate in patterns:
            if (op.name in candidate.names or not candidate.names) and (result := candidate.rule(op)) is not None:
                return result
    return None


def _new_ops(value: ir.Value, settled: set[ir.Value], found: dict[ir.Value, graph.Op]) -> list[graph.Op]:
    if value not in settled and value not in found and (op := graph.producer(value)):
        for operand in op.operands:
            _new_ops(operand, settled, found)
        found[value] = op
    return list(found.values())


def _erase_with_inputs(value: ir.Value, settled: set[ir.Value]) -> None:
    dead = [value]
    while dead:
        if op := graph.producer(dead.pop()):
            settled.discard(op.result)
            op.operation.erase()
            dead += [operand for operand in dict.fromkeys(op.operands) if is_unused(operand)]
