"""The functions of a module, and the facts that it carries for the passes.

    func.func @main(%s0: index, %x: tensor<...> {aicomp.strides = ...}, %w: tensor<...> {aicomp.weight})

Every function takes the run-time sizes first, so symbol `s<i>` is argument `i`. A tensor that comes in or goes
out has the strides in its attribute, or else is dense and row-major.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph
from aicomp.dialects.context import IRError
from aicomp.dialects.types import (
    Buffer,
    Tensor,
    from_attribute,
    get_attribute,
    set_attributes,
    symbol_count,
    to_attribute,
    to_size,
    type_of,
)
from aicomp.symbolic import Shape, dense_strides, dot

DEFAULT_HINT = 128  # What a size is taken to be when the module does not say.


@dataclass(frozen=True)
class Port:
    """A tensor that crosses the boundary of a function."""

    type: Tensor
    strides: Shape | None = None
    is_weight: bool = False  # It seldom changes, so what is derived from it may be kept between calls.
    is_discarded: bool = False  # A result that the caller does not get: it is computed because that may fail.

    @property
    def buffer(self) -> Buffer:
        strides = dense_strides(self.type.shape) if self.strides is None else self.strides
        return Buffer(self.type, dot(self.type.index, strides))

    @property
    def attributes(self) -> ir.DictAttr:
        flags = {"aicomp.weight": self.is_weight, "aicomp.discarded": self.is_discarded}
        entries = {name: ir.UnitAttr.get() for name, is_set in flags.items() if is_set}
        if self.buffer != Port(self.type).buffer:
            entries["aicomp.strides"] = to_attribute(self.strides)
        return ir.DictAttr.get(entries)


def build_module(
    inputs: Sequence[Port],
    body: Callable[[list[ir.Value]], Sequence[tuple[ir.Value, Port | Shape | None]]],
    hints: Sequence[int] = (),
) -> ir.Module:
    """A module whose `@main` is `body(inputs)`, which gives each result with its port, or just its strides.

    There is a run-time size for each hint, which is its value in the call that is being compiled.
    """
    module = ir.Module.create()
    if hints:
        set_attributes(module.operation, hints=tuple(hints))

    def with_ports(arguments: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
        return [(value, it if isinstance(it, Port) else Port(type_of(value), it)) for value, it in body(arguments)]

    with ir.InsertionPoint(module.body):
        build_function("main", len(hints), inputs, with_ports)
    return module


def build_function(
    name: str, sizes: int, inputs: Sequence[Port], body: Callable[[list[ir.Value]], Sequence[tuple[ir.Value, Port]]]
) -> func.FuncOp:
    function = func.FuncOp(name, ([ir.IndexType.get()] * sizes + [port.type.to_ir() for port in inputs], []))
    function.arg_attrs = [ir.DictAttr.get({})] * sizes + [port.attributes for port in inputs]
    with ir.InsertionPoint(function.add_entry_block()):
        results = body(list(function.arguments)[sizes:])
        func.ReturnOp([])
    set_results(function, results)
    return function


def set_results(function: func.FuncOp, results: Sequence[tuple[ir.Value, Port]]) -> None:
    block = function.entry_block
    terminator = block.operations[-1]
    func.ReturnOp([value for value, _ in results], ip=ir.InsertionPoint(terminator), loc=terminator.location)
    terminator.erase()
    signature = ir.FunctionType.get(
        [argument.type for argument in block.arguments], [value.type for value, _ in results]
    )
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.result_attrs = ir.ArrayAttr.get([port.attributes for _, port in results])


def functions(module: ir.Operation) -> list[func.FuncOp]:
    return [op for op in module.regions[0].blocks[0] if isinstance(op, func.FuncOp) and not op.is_external]


def operations(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block]


def is_unused(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is None


def size_arguments(function: func.FuncOp) -> list[ir.Value]:
    sizes = []
    for argument in function.arguments:
        if not isinstance(argument.type, ir.IndexType):
            break
        sizes.append(argument)
    return sizes


def returned(function: func.FuncOp) -> list[ir.Value]:
    return list(function.entry_block.operations[-1].operands)


def _ports(function: func.FuncOp, values: list[ir.Value], name: str) -> list[tuple[ir.Value, Port]]:
    listed: Any = from_attribute(function.attributes[name]) if name in function.attributes else [{}] * len(values)
    ports = []
    for value, entries in zip(values, listed, strict=True):
        if isinstance(value.type, ir.RankedTensorType):
            strides = tuple(map(to_size, entries["aicomp.strides"])) if "aicomp.strides" in entries else None
            if strides is not None and len(strides) != value.type.rank:
                raise IRError(function.operation, f"needs a stride for each axis of {value.type}")
            ports.append(
                (value, Port(type_of(value), strides, "aicomp.weight" in entries, "aicomp.discarded" in entries))
            )
    return ports


def input_ports(function: func.FuncOp) -> list[tuple[ir.Value, Port]]:
    return _ports(function, list(function.arguments), "arg_attrs")


def output_ports(function: func.FuncOp) -> list[tuple[ir.Value, Port]]:
    return _ports(function, returned(function), "res_attrs")


def size_hints(module: ir.Operation) -> tuple[int, ...]:
    hints = get_attribute(module, "hints", ())
    count = max((len(size_arguments(function)) for function in functions(module)), default=0)
    return (*hints, *[DEFAULT_HINT] * (count - len(hints)))


def verify_graph(module: ir.Operation) -> None:
    """Check the shapes and types of the graph ops, which IRDL cannot."""
    for function in functions(module):
        sizes = len(size_arguments(function))
        for op in operations(function.entry_block):
            if graph.is_graph_op(op):
                graph.verify(op)
                if symbol_count(type_of(op.result).shape) > sizes:
                    raise IRError(op, f"uses more run-time sizes than the {sizes} that its function takes first")
