"""
    concat(x[:n], part, x[n + 1:])      becomes      update(x, [0], part) {map = (_, i) -> (n + i)}

The module's `aicomp.updates` pairs a result with the input that the caller will replace by it. Where that result
differs from the input only in some slices or scattered rows, it becomes a chain of `graph.update`s, which have
nothing else to write once `order-updates` has put the whole chain in the input's memory.
"""

from typing import NamedTuple

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import functions, input_ports, operations, returned
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import IndexMap, Tensor, compose, loop_index, type_of
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.views import VIEWS, source_index
from aicomp.passes.lower.dataflow import update_pairs
from aicomp.passes.registry import define_pass, is_enabled
from aicomp.symbolic import ONE, ZERO, Shape, dense_strides, dot, unflatten

_REARRANGEMENTS = ("reshape", "transpose")


class Write(NamedTuple):
    """A part that fills a window of the tensor, or a scatter into that window."""

    value: ir.Value
    window: Shape  # The tensor's index, in the loops over the value.
    scatter: Op | None = None


class Change(NamedTuple):
    base: ir.Value
    writes: list[Write]


def _result_index(view: Op) -> Shape:
    """Where an element of the operand is in its reshape or transpose."""
    source = type_of(view.input)
    if view.name == "transpose":
        return tuple(source.index[axis] for axis in view["permutation"])
    return unflatten(dot(source.index, dense_strides(source.shape)), view.type.shape)


class _Versions:
    """The values that are an updated input, or one of those with some writes."""

    def __init__(self, inputs: list[ir.Value], ops: list[Op]) -> None:
        self.changes: dict[ir.Value, Change | None] = dict.fromkeys(inputs)
        types = set(map(type_of, inputs))
        for op in ops:
            if op.type in types and (change := self._within(op.result, op.type.index, op.type)):
                self.changes[op.result] = change

    def _shown(self, value: ir.Value, window: Shape, whole: Tensor) -> ir.Value | None:
        """The version of which the value is just that window."""
        index = type_of(value).index
        while value not in self.changes or type_of(value) != whole or index != window:
            if not (view := producer(value, *VIEWS)):
                return None
            value, index = view.input, compose(source_index(view), view.type.shape, index)
        return value

    def _within(self, value: ir.Value, window: Shape, whole: Tensor) -> Change | None:
        """How the value differs from that window of a version."""
        if base := self._shown(value, window, whole):
            return Change(base, [])
        if not (op := producer(value, "scatter", "concat", *_REARRANGEMENTS)):
            return None
        if op.name in _REARRANGEMENTS:
            return self._within(op.input, compose(window, op.type.shape, _result_index(op)), whole)
        if op.name == "scatter":
            earlier = self._within(op.input, window, whole)
            return earlier and Change(earlier.base, [*earlier.writes, Write(value, window, op)])
        axis, start = op["dim"], ZERO
        writes: list[Write] = []
        for part in op.operands:
            index = type_of(part).index
            inner = compose(window, op.type.shape, (*index[:axis], index[axis] + start, *index[axis + 1 :]))
            start += type_of(part).shape[axis]
            if (change := self._within(part, inner, whole)) and (base is None or base == change.base):
                base, writes = change.base, writes + change.writes
            else:
                writes.append(Write(part, inner))
        return Change(base, writes) if base else None

    def chain(self, input: ir.Value, result: ir.Value) -> list[tuple[ir.Value, Change]]:
        """The versions from the input to the result, if the one leads to the other."""
        links = []
        while change := self.changes.get(result):
            links.append((result, change))
            result = change.base
        return links[::-1] if result == input else []


def _build(base: ir.Value, write: Write, current: dict[ir.Value, ir.Value]) -> ir.Value:
    shape, window = type_of(write.value).shape, write.window
    if write.scatter:
        (_, indices, updates), axis = Op(write.scatter.operation).operands, write.scatter["axis"]
        # A gather checks the indices in a kernel of its own, which can run before anything is overwritten.
        lines = (*type_of(updates).shape[:axis], shape[axis], *type_of(updates).shape[axis + 1 :])
        indices = graph.reshape(indices, (ONE,) * (len(shape) - type_of(indices).rank) + type_of(indices).shape)
        positions = graph.reindex(graph.indices([shape[axis]], lambda i: i), lines, lambda *i: [i[axis]])
        checked = graph.gather(positions, indices, axis)
        return graph.update(base, checked, updates, write.scatter["combiner"], axis, IndexMap(window, len(shape)))
    # Along a new axis, whose only index is 0.
    rows = (ONE, *shape)
    window = compose(window, shape, loop_index(rows)[1:])
    part = graph.reshape(current.get(write.value, write.value), rows)
    return graph.update(base, graph.indices([1], lambda _: 0), part, "replace", 0, IndexMap(window, len(rows)))


@define_pass
def find_updates(module: ir.Operation) -> None:
    """Turn a result that changes only part of the input which it replaces into updates of that part."""
    if not (pairs := update_pairs(module)) or not is_enabled(module, "update-in-place"):
        return
    for function in functions(module):
        inputs, results = [value for value, _ in input_ports(function)], returned(function)
        ops = [Op(op) for op in operations(function.entry_block) if graph.is_graph_op(op)]
        versions = _Versions([inputs[input] for _, input in pairs], ops)
        current: dict[ir.Value, ir.Value] = {}
        for result, input in pairs:
            latest = inputs[input]
            for value, change in versions.chain(latest, results[result]):
                with ir.InsertionPoint(value.owner), value.owner.location:
                    for write in change.writes:
                        latest = _build(latest, write, current)
                value.replace_all_uses_with(latest)
                current[value] = latest
    graph_dce(module)
