"""Quantises a graph's weights ahead of saving, so that the file needs only the integers and their scales."""

from collections.abc import Sequence

import torch
from mlir import ir
from mlir.dialects import func
from torch import Tensor

from aicomp.dialects import graph
from aicomp.dialects.context import parse_module
from aicomp.dialects.function import (
    Port,
    functions,
    input_ports,
    is_unused,
    operations,
    output_ports,
    set_results,
    size_hints,
)
from aicomp.dialects.types import symbol_count, type_of
from aicomp.frontend import codegen, private
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.pipeline import CLEAN_UP
from aicomp.passes.lower.calls import add_arguments
from aicomp.passes.lower.dataflow import captured_values
from aicomp.passes.quantize.find_quantized import find_quantized
from aicomp.passes.quantize.quantize_activations import quantize_activations
from aicomp.passes.quantize.quantize_weights import quantize_weights
from aicomp.runtime.cpu import Executable
from aicomp.target import parse_target

_REQUESTS = ("aicomp.weights", "aicomp.activations")


def shrink_weights(module: ir.Module, weights: Sequence[Tensor]) -> tuple[list[bool], list[Tensor]]:
    """Makes what is derived from the weights, and is smaller, into further weights of the module.

    `weights` are the values of its last inputs. Gives which of them are still needed, and the new ones.
    """
    with module.context, ir.Location.unknown():
        for step in (*CLEAN_UP, find_quantized, quantize_activations, quantize_weights):
            step(module.operation)
        for name in _REQUESTS:
            if name in module.operation.attributes:
                del module.operation.attributes[name]
        main = functions(module.operation)[0]
        old = [value for value, port in input_ports(main) if port.is_weight]
        smaller = _worth_storing(main)
        values = _evaluate(codegen.text_of(module), weights) if smaller else []
        ports, results = [Port(type_of(value), is_weight=True) for value in smaller], output_ports(main)
        added = add_arguments(main, [value.type for value in smaller], [port.attributes for port in ports])
        set_results(main, results)
        for value, argument in zip(smaller, added, strict=True):
            value.replace_all_uses_with(argument)
        graph_dce(module.operation)
        return [not is_unused(value) for value in old], values


def _worth_storing(main: func.FuncOp) -> list[ir.Value]:
    """The values that depend on weights alone, and take fewer bytes than what they could be computed from."""

    def size(value: ir.Value) -> int:
        return int(type_of(value).size) * type_of(value).dtype.bytes

    weights = [value for value, port in input_ports(main) if port.is_weight]
    costs = {value: size(value) for value in weights if not symbol_count(type_of(value).shape)}
    smaller, needed = set(), []
    for op in operations(main.entry_block):
        if _is_steady(op, costs):
            costs[op.result] = sum(costs[operand] for operand in set(op.operands))
            if 0 < size(op.result) < costs[op.result]:
                costs[op.result] = size(op.result)
                smaller.add(op.result)
        else:
            needed += [value for value in captured_values(op) if value in costs]
    found: dict[ir.Value, None] = {}
    while needed:
        if (value := needed.pop()) not in found:
            found[value] = None
            if value not in smaller and isinstance(value, ir.OpResult):
                needed += value.owner.operands
    return [value for value in found if value in smaller]


def _is_steady(op: ir.Operation, costs: dict[ir.Value, int]) -> bool:
    """Whether it is the same in every call, and cannot fail. Maps and paddings may hold run-time sizes."""
    if not graph.is_graph_op(op) or op.name in ("graph.gather", "graph.scatter"):
        return False
    if not all(operand in costs for operand in op.operands) or symbol_count(type_of(op.result).shape):
        return False
    described = graph.Op(op)
    if described.name == "binary" and not described.type.dtype.is_float:
        return not any(word in described["fn"] for word in ("div", "rem", "mod"))
    if described.name == "pad":
        return not symbol_count(described["low"])
    return "map" not in op.attributes or not symbol_count(described["map"].results)


def _evaluate(text: str, weights: Sequence[Tensor]) -> list[Tensor]:
    """Computes what is worth storing, on this host, whatever the target."""
    module = parse_module(text)
    with module.context, ir.Location.unknown():
        main, *branches = functions(module.operation)
        wanted, others = _worth_storing(main), len(input_ports(main)) - len(weights)
        types, sizes = [*map(type_of, wanted)], size_hints(module.operation)
        set_results(main, [(value, Port(type)) for value, type in zip(wanted, types, strict=True)])
        for op in reversed(operations(main.entry_block)[:-1]):
            if all(map(is_unused, op.results)):
                op.erase()
        for branch in branches:
            branch.erase()
        if "aicomp.updates" in module.operation.attributes:
            del module.operation.attributes["aicomp.updates"]
    threads = torch.get_num_threads()
    executable = Executable(codegen.generate(codegen.text_of(module), parse_target("cpu", threads), ["split-prepare"]))
    results = [torch.empty([*map(int, type.shape)], dtype=getattr(torch, type.dtype.name)) for type in types]
    executable.run(threads, *sizes, *[0] * others, *map(private.read_address, weights), *map(Tensor.data_ptr, results))
    return results
