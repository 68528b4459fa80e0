"""Runs an ONNX graph with PyTorch's operators, on real tensors or on the fake ones of a trace.

ONNX computes shapes with the same operators as data. An input that decides a shape is therefore worked out a second
time, apart from the trace: from constants with real tensors, and from symbolic sizes with arrays of Python objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aicomp.differences import tensors_in
from aicomp.errors import UnsupportedError
from aicomp.onnx.reader import Graph, Node
from aicomp.onnx.registry import Condition, Known, Operand, lone
from aicomp.onnx.shapes import shape_of
from aicomp.onnx.tracing import DependsOnDataError, note_source, outside_trace

_MEASURES: dict[str, Callable[..., Any]] = {"Shape": shape_of, "Size": lambda x: x.numel(), "SequenceLength": len}
# For each operator that only moves elements: how many of its inputs those come from.
_MOVES = {
    "Concat": None,
    **dict.fromkeys(["Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Expand", "Identity", "Transpose"], 1),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": lambda x, y: x // y if (x >= 0) == (y > 0) else -(-x // y),
    "Min": lambda *values: reduce(torch.sym_min, values),
    "Max": lambda *values: reduce(torch.sym_max, values),
    "Equal": lambda x, y: bool(x == y),
    "Less": lambda x, y: bool(x < y),
    "Greater": lambda x, y: bool(x > y),
    "Where": lambda condition, x, y: x if condition else y,
}


def deciding_inputs(graph: Graph, *kinds: Any) -> list[int]:
    """The positions of the inputs whose values, and not only their shapes, may reach an operand of these kinds."""
    seen = graph.deciding_names(*kinds)
    return [position for position, value in enumerate(graph.inputs) if value.name in seen]


class Scope:
    """One run of a graph. `weights` stand for its large constants in the trace, and `given` are known inputs."""

    def __init__(
        self, graph: Graph, weights: Mapping[int, Tensor], given: Mapping[str, Any], outer: Scope | None = None
    ) -> None:
        self._graph, self._weights, self._outer = graph, weights, outer
        self._producers = {name: node for node in graph.nodes for name in node.outputs}
        self._values: dict[str, Any] = {}
        self._inner: dict[Graph, Scope] = {}  # The latest run of each branch or body.
        self._known: dict[str, Any] = {**graph.constants, **given}
        self._substitutes: dict[
            int, Tensor
        ] = {}  # A branch that is traced apart has its own tensor for each outer one.

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self._values = {value.name: tensor for value, tensor in zip(self._graph.inputs, inputs, strict=True)}
        for node in self._graph.nodes:
            note_source(*node.source)
            results = self._apply(node, self._value)
            if len(results) < len(node.outputs) and any(node.outputs[len(results) :]):
                raise UnsupportedError(f"cannot compile {node.label}: it can give only {len(results)} of its outputs")
            self._values.update(zip(node.outputs, results, strict=False))
        return [self._value(name) for name in self._graph.outputs]

    def numbers(self, name: str) -> Any:
        """The value, as numbers in lists."""
        value = self._find(name)
        with outside_trace():
            return value.tolist()

    def _owner(self, name: str) -> Scope:
        return self if name in self._values or name in self._known or not self._outer else self._outer._owner(name)

    def _value(self, name: str) -> Any:
        scope = self._owner(name)
        if name not in scope._values:
            constant = scope._graph.constants[name]
            if (tensor := self._weights.get(id(constant))) is None:
                with outside_trace():
                    number = constant.item() if constant.numel() else 0
                tensor = torch.full(constant.shape, number, dtype=constant.dtype)
            scope._values[name] = tensor
        return self._local(scope._values[name])

    def _local(self, value: Any) -> Any:
        if not self._outer:
            return value
        if isinstance(value, list):
            return [*map(self._local, value)]
        return self._substitutes.get(id(outer := self._outer._local(value)), outer)

    def _apply(self, node: Node, fetch: Callable[[str], Any]) -> list[Any]:
        def argument(position: int, name: str) -> Any:
            kind, constant = node.operator.kind_of(position), self._owner(name)._graph.constants.get(name)
            if kind is Condition:
                try:
                    return self.numbers(name)
                except DependsOnDataError:
                    return fetch(name)
            is_number = kind is Operand and constant is not None and not constant.dim()
            return self.numbers(name) if kind is Known or is_number else fetch(name)

        attributes = {name: self._bound(value) for name, value in node.attributes.items()}
        if "first_dtype" in attributes:
            attributes["first_dtype"] = fetch(node.inputs[0]).dtype
        try:
            arguments = [argument(position, name) if name else None for position, name in enumerate(node.inputs)]
            results = node.operator.function(*arguments, **attributes)
        except UnsupportedError as error:
            raise type(error)(f"cannot compile {node.label}: {error}") from None
        except Exception as error:
            error.add_note(f"in the ONNX operator {node.label}")
            raise
        return list(results) if isinstance(results, tuple) else [results]

    def _bound(self, attribute: Any) -> Any:
        if isinstance(attribute, Tensor):
            with outside_trace():
                return attribute.item(), attribute.dtype
        return _Body(self, attribute) if isinstance(attribute, Graph) else attribute

    def _find(self, name: str) -> Any:
        """A real tensor, or an array of integers of which some are symbolic."""
        scope = self._owner(name)
        if name not in scope._known:
            if type(scope._values[name]) is Tensor:
                return scope._values[name]
            if name not in scope._producers:
                raise DependsOnDataError(f"a shape or a branch depends on the data in {name!r}")
            node = scope._producers[name]
            scope._known.update(zip(node.outputs, scope._compute(node), strict=False))
        return scope._known[name]

    def _compute(self, node: Node) -> list[Any]:
        if node.kind in _MEASURES:
            return [_settled(_MEASURES[node.kind](self._value(node.inputs[0]), **node.attributes))]
        if node.kind == "If":
            branch = node.attributes["then_branch" if lone(self.numbers(node.inputs[0])) else "else_branch"]
            return [self._inner[branch]._find(name) for name in branch.outputs]
        if any(isinstance(attribute, Graph) for attribute in node.attributes.values()):
            raise DependsOnDataError(f"a shape or a branch depends on the result of {node.label}")
        if node.kind == "CastLike":
            source = _fixed(self._find(node.inputs[0]))
            with outside_trace():
                return [source.to(self._values[node.outputs[0]].dtype)]
        operands = [self._find(name) for name in node.inputs if name]
        with outside_trace():
            if any(isinstance(operand, np.ndarray) for operand in operands):
                if node.kind in _MOVES:
                    return self._move(node)
                if node.kind == "Cast" and node.attributes["to"] == torch.int64:
                    return operands
                if node.kind in _ARITHMETIC:
                    function = np.frompyfunc(_ARITHMETIC[node.kind], len(operands), 1)
                    return [_settled(function(*map(_objects, operands)))]
                if node.kind == "ReduceProd" and operands[0].ndim == 1 and len(operands) == 1:
                    return [_settled(operands[0].prod(keepdims=bool(node.attributes.get("keepdims", 1))))]
            return self._apply(node, lambda name: _fixed(self._find(name)))

    def _move(self, node: Node) -> list[Any]:
        """Moves the positions of the elements in a table, in their place."""
        table: list[Any] = []
        places = {}
        for name in node.inputs[: _MOVES[node.kind]]:
            source = _objects(self._find(name))
            places[name] = torch.arange(len(table), len(table) + source.size).reshape(source.shape)
            table += source.ravel().tolist()
        (moved,) = self._apply(node, lambda name: places[name] if name in places else _fixed(self._find(name)))
        return [_settled(np.array(table, dtype=object)[moved.numpy()])]


@dataclass(frozen=True)
class _Body:
    """See `control.Body`."""

    outer: Scope
    graph: Graph

    def __call__(self, inputs: Sequence[Any], known: Sequence[Any] = ()) -> tuple[list[Any], Callable[[], Any]]:
        with outside_trace():
            given = {value.name: torch.tensor(number) for value, number in zip(self.graph.inputs, known, strict=False)}
        scope = self.outer._inner[self.graph] = Scope(self.graph, self.outer._weights, given, self.outer)
        return scope.run(inputs), partial(scope.numbers, self.graph.outputs[0])

    def captured(self) -> list[Tensor]:
        held = [self.outer._weights.get(id(value)) for part in self.graph.walk() for value in part.constants.values()]
        values = [*map(self.outer._value, self.graph.outer_names()), *map(self.outer._local, held)]
        return [*{id(tensor): tensor for tensor in tensors_in(values)}.values()]

    def apart(self, inputs: Sequence[Any], captured: Sequence[Tensor], *substitutes: Tensor) -> list[Any]:
        scope = Scope(self.graph, self.outer._weights, {}, self.outer)
        scope._substitutes = dict(zip(map(id, captured), substitutes, strict=True))
        return scope.run(inputs)


def _objects(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else value.numpy().astype(object)


def _settled(numbers: Any) -> Any:
    array = np.array(numbers, dtype=object)
    if any(isinstance(number, torch.SymInt) for number in array.flat):
        return array
    with outside_trace():
        return torch.tensor(array.tolist(), dtype=None if array.size else torch.int64).reshape(array.shape)


def _fixed(value: Any) -> Any:
    """Symbolic sizes as they are now, to which the guards then hold them."""
    return _settled(np.frompyfunc(int, 1, 1)(value)) if isinstance(value, np.ndarray) else value
