"""What a graph costs, for choices that come before fusion: what to compute twice, and where to cut a model."""

from typing import Any

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph
from aicomp.dialects.function import Port, build_module, functions, operations
from aicomp.dialects.nest import Nest
from aicomp.dialects.types import type_of
from aicomp.passes.graph.decompose import decompose
from aicomp.passes.graph.decompose_attention import decompose_attention
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.fuse_elementwise import ROUND_TRIP
from aicomp.passes.lower.graph_to_linalg import graph_to_linalg
from aicomp.passes.lower.work import SIMPLE, work
from aicomp.symbolic import product

LANES = 16  # These choices are the same for every target.
_IN_ORDER = 4.0 * LANES  # Cycles for a vector of a scan, a scatter or a sort, which may take one element at a time.


def estimate_cycles(module: ir.Module) -> float:
    """For one core, if maps fuse with their neighbours. It lowers the module as it goes."""
    for step in (decompose_attention, decompose, graph_to_linalg):
        step(module.operation)
    with module.context, ir.Location.unknown():
        return _total(*functions(module.operation))


def operation_cycles(operation: ir.Operation, known: dict[Any, float]) -> float:
    """The same for one op of static shape, which stays as it is. `known` remembers the answers."""
    if not graph.is_graph_op(operation):
        return 0
    op = graph.Op(operation)
    types = tuple(map(type_of, op.operands))
    key = op.name, op.type, types, tuple(str(operation.attributes[name]) for name in operation.attributes)
    if key not in known:
        known[key] = estimate_cycles(build_module([*map(Port, types)], lambda inputs: [(op.rebuild(*inputs), None)]))
    return known[key]


def _total(function: func.FuncOp) -> float:
    flow = Dataflow(function)
    cycles = sum(_cycles(generic.nest, flow) for generic in flow.generics)
    others = [op for op in operations(function.entry_block) if graph.is_graph_op(op)]
    return (cycles + sum(flow.measure(type_of(op.result).size) * _IN_ORDER for op in others)) / LANES


def _cycles(nest: Nest, flow: Dataflow) -> float:
    """As if a vector had one lane."""
    size = flow.measure(nest.type.size)
    streams = sum(flow.measure(operand.size) >= size for operand in nest.operands)
    if not nest.reduction:
        return size * (work(nest.body) + max(streams - 1, 0) * ROUND_TRIP / 2)
    terms = flow.measure(product(nest.extents)) * (work(nest.reduction.term) + SIMPLE * (not nest.factors))
    return terms + size * ROUND_TRIP + sum(flow.measure(operand.size) for operand in nest.operands) * ROUND_TRIP / 2
