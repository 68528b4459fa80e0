"""Who writes and who reads each tensor of a function whose ops are nests, or graph ops among them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import scalar
from aicomp.dialects.control import CONTROL
from aicomp.dialects.function import Port, input_ports, operations, output_ports, size_arguments, size_hints
from aicomp.dialects.linalg import Generic, read_nests
from aicomp.dialects.nest import Nest
from aicomp.dialects.types import Buffer, get_attribute, symbol_count, type_of
from aicomp.passes.registry import is_enabled
from aicomp.symbolic import CACHE_SIZE, Expr


class Dataflow:
    def __init__(self, function: func.FuncOp) -> None:
        module = function.operation.parent
        self.function, self.sizes, self.hints = function, size_arguments(function), size_hints(module)
        self.generics = read_nests(function.entry_block)
        self.producers = {generic.result: generic for generic in self.generics}
        self.consumers: dict[ir.Value, list[Generic]] = defaultdict(list)
        for generic in self.generics:
            for value in generic.inputs:
                self.consumers[value].append(generic)

        parts = {part for generic in self.generics for part in generic.parts}
        others = [op for op in operations(function.entry_block) if op not in parts]
        # What something other than a nest reads, such as the caller, has to be in memory.
        self.escaping = {value for op in others for value in captured_values(op)}
        if any(op.name == "graph.update" for op in others):  # Fused with what follows an update, a check would be late.
            self.escaping |= {generic.result for generic in self.generics if can_fail(generic.nest)}
        inputs, outputs = input_ports(function), output_ports(function)
        self.results = {value for value, _ in outputs}
        # The layouts that are not ours to choose.
        opaque = [value for op in others if op.name.startswith("graph.") for value in (*op.operands, *op.results)]
        crossing = [op for op in others if op.name in (*CONTROL, "func.call")]
        opaque += [value for op in crossing for value in (*captured_values(op), *op.results) if _is_tensor(value)]
        self.fixed: dict[ir.Value, Buffer] = {value: Port(type_of(value)).buffer for value in opaque}
        self.fixed |= {value: port.buffer for value, port in (*inputs, *outputs)}

        self.weights = {value for value, port in inputs if port.is_weight}
        self.from_weights = set(self.weights)  # What depends on nothing else.
        self.prepares = is_enabled(module, "split-prepare")
        kept = [generic for generic in self.generics if "aicomp.stage" not in generic.operation.attributes]
        steady = {generic.operation: generic.inputs for generic in kept if _is_static(generic.nest)}
        steady |= {op: list(op.operands) for op in others if _is_static_line(op)}
        for op in operations(function.entry_block):
            if op in steady and op.result not in self.results and self.from_weights >= {*steady[op]}:
                self.from_weights.add(op.result)
        self.constants = set(self.from_weights if self.prepares else self.weights)  # What is there before a call.

    def measure(self, size: Expr) -> int:
        """A size, in the call that is being compiled."""
        return int(size.evaluate(self.hints))


def update_pairs(module: ir.Operation) -> list[tuple[int, int]]:
    """The numbers of each result, and of the input that it replaces."""
    return [(result, input) for result, input in get_attribute(module, "updates", ())]


def captured_values(op: ir.Operation) -> Sequence[ir.Value]:
    """The values from outside that an op, or anything inside it, uses."""
    used = dict.fromkeys(op.operands)
    for region in op.regions:
        for block in region:
            inside = set(block.arguments)
            for inner in operations(block):
                used.update((value, None) for value in captured_values(inner) if value not in inside)
                inside.update(inner.results)
    return list(used)


def _is_static_line(op: ir.Operation) -> bool:
    """Whether it is a scan or a scatter that cannot fail, of a fixed size."""
    is_safe = op.name == "graph.scan" or (op.name == "graph.scatter" and get_attribute(op, "in_range"))
    return bool(is_safe) and not symbol_count(type_of(op.result).shape)


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


@lru_cache(CACHE_SIZE)
def _is_static(nest: Nest) -> bool:
    """Whether it neither depends on the run-time sizes nor can fail."""
    sized = symbol_count(nest.extents) or any(v.kind == "s" for root in nest.roots for v in root.variables)
    return not sized and not can_fail(nest)


@lru_cache(CACHE_SIZE)
def can_fail(nest: Nest) -> bool:
    return any(node.op == "check" for node in scalar.walk(*nest.roots))
