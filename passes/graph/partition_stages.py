"""
    @main(%x, %w0, %w1)      becomes      @stage_0(%x, %w0) { ...; stage.send %h {to = 1} }
                                          @stage_1(%w1) { %h = stage.receive {from = 0}; ...; return %y }

The module's `aicomp.stages` gives each device's `speed`, and may give the `bytes` of weights that it can hold. The cuts
make the slowest stage, transfers included, as quick as they can. Inputs enter at the first stage, results leave from
the last, and a stage talks only to its neighbours. What depends on no input, such as a mask, is computed again by each
stage that needs it. A stage's `aicomp.arguments` are the positions that its arguments had in `@main`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from aicomp.dialects import stage
from aicomp.dialects.context import IRError
from aicomp.dialects.function import Port, build_function, functions, input_ports, operations, output_ports, size_hints
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.errors import CompileError
from aicomp.passes.lower.dataflow import captured_values
from aicomp.passes.lower.estimate import operation_cycles
from aicomp.passes.lower.regions import copy_operations
from aicomp.passes.registry import define_pass

LINK_RATE = 1.0  # Bytes between two processes, for each cycle of one core: about what TCP gives on loopback.
SHARPNESS = 8  # The sum of the stages' times to this power stands for their maximum, and balances the others too.


class _Graph:
    """`work` is the ops that depend on an input. Cut `n` lies before the op of that number."""

    def __init__(self, main: func.FuncOp) -> None:
        self.ops = operations(main.entry_block)[:-1]
        self.inputs, self.outputs = dict(input_ports(main)), output_ports(main)
        self.births = {value: 0 for value, port in self.inputs.items() if not port.is_weight}
        self.deaths: dict[ir.Value, int] = {}
        self.weights = {value: {value} for value, port in self.inputs.items() if port.is_weight}  # Behind each value.
        self.work: list[ir.Operation] = []
        for op in self.ops:
            if self.births.keys().isdisjoint(reads := captured_values(op)):
                self.weights |= dict.fromkeys(op.results, self.weights_behind(reads))
            else:
                self.work.append(op)
                self.births |= dict.fromkeys(op.results, len(self.work))
                self.deaths |= dict.fromkeys(reads, len(self.work))
        self.deaths |= {value: len(self.work) for value, port in self.outputs if not port.is_discarded}

    def weights_behind(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        return {weight for value in values for weight in self.weights.get(value, ())}

    def bytes_of(self, value: ir.Value) -> int:
        return int(type_of(value).size) * type_of(value).dtype.bytes

    def crossing(self, cut: int) -> list[ir.Value]:
        return [value for value, birth in self.births.items() if birth <= cut < self.deaths.get(value, 0)]


def _choose_cuts(graph: _Graph, devices: Sequence[Mapping[str, Any]]) -> list[int]:
    count, known = len(graph.work), dict[Any, float]()
    cycles = np.cumsum([0, *[operation_cycles(op, known) for op in graph.work]])
    transfers = np.zeros(count + 1)
    for value, birth in graph.births.items():
        transfers[max(birth, 1) : graph.deaths.get(value, 0)] += graph.bytes_of(value) / LINK_RATE

    # From the last op back: the least cost of running everything from a cut on, on the devices from some one on.
    least, ends = np.full((len(devices) + 1, count + 1), math.inf), np.zeros((len(devices), count + 1), dtype=int)
    least[-1, -1] = 0
    first_uses: dict[ir.Value, int] = {}
    gained = np.zeros(count + 1)
    for start in reversed(range(count)):
        for weight in graph.weights_behind(captured_values(graph.work[start])):
            if weight in first_uses:
                gained[first_uses[weight]] -= graph.bytes_of(weight)
            first_uses[weight] = start + 1
            gained[start + 1] += graph.bytes_of(weight)
        held = np.cumsum(gained[start + 1 :])
        for number, device in enumerate(devices):
            time = (cycles[start + 1 :] - cycles[start]) / device["speed"] + transfers[start] + transfers[start + 1 :]
            costs = time**SHARPNESS + least[number + 1, start + 1 :]
            costs[held > device.get("bytes", math.inf)] = math.inf
            least[number, start], ends[number, start] = costs.min(), start + 1 + costs.argmin()

    if count < len(devices):
        raise CompileError(f"the model has {count} operations on its inputs, too few for {len(devices)} stages")
    if math.isinf(least[0, 0]):
        limits = ", ".join(f"{device['bytes']:,}" if "bytes" in device else "any number of" for device in devices)
        raise CompileError(f"{int(gained.sum()):,} bytes of weights cannot be cut into stages of {limits} bytes")
    cuts = [0]
    for row in ends:
        cuts.append(int(row[cuts[-1]]))
    return cuts


def _build_stage(graph: _Graph, number: int, start: int, end: int) -> None:
    is_last, own = end == len(graph.work), set(graph.work[start:end])
    results = [
        (value, port)
        for value, port in graph.outputs
        if (start < graph.births.get(value, len(graph.work)) <= end if port.is_discarded else is_last)
    ]
    received, sent = graph.crossing(start) if number else [], graph.crossing(end)
    needed, members = {*sent, *(value for value, _ in results)}, []
    for op in reversed(graph.ops):
        if op in own or any(value in needed and value in graph.weights for value in op.results):
            needed.update(captured_values(op))
            members.append(op)
    kept = {
        position: (value, port)
        for position, (value, port) in enumerate(graph.inputs.items())
        if (value in needed if port.is_weight else not number)
    }

    def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
        copies = dict(zip([value for value, _ in kept.values()], arguments, strict=True))
        copies |= {value: stage.receive(type_of(value), number - 1) for value in received}
        copy_operations(reversed(members), copies)
        for value in sent:
            stage.send(copies[value], number + 1)
        return [(copies[value], port) for value, port in results]

    function = build_function(f"stage_{number}", 0, [port for _, port in kept.values()], body)
    set_attributes(function.operation, arguments=list(kept))


@define_pass
def partition_stages(module: ir.Operation) -> None:
    """Cut the graph into a function for each device, balanced by time and within each one's memory."""
    devices = get_attribute(module, "stages", ())
    for main in [function for function in functions(module) if devices and function.name.value == "main"]:
        if size_hints(module):
            raise IRError(main.operation, "has run-time sizes, and a pipeline's micro-batches have one shape")
        graph = _Graph(main)
        cuts = _choose_cuts(graph, devices)
        with ir.InsertionPoint(main), main.location:
            for number in range(len(devices)):
                _build_stage(graph, number, cuts[number], cuts[number + 1])
        main.erase()
