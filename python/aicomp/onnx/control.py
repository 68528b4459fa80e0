"""Branches and loops, and sequences, which are Python lists.

What depends on data becomes control flow in the IR. A known branch is taken while tracing, and a loop is unrolled if
it is short, or its steps differ in their shapes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from aicomp.errors import UnsupportedError
from aicomp.onnx import tracing
from aicomp.onnx.registry import Condition, Known, defines, lone, require
from aicomp.onnx.tracing import DependsOnDataError

_MOST_UNROLLED = 8  # Steps fuse with each other, but the time to compile grows with their number.


class Body(Protocol):
    """A graph attribute."""

    def __call__(self, inputs: Sequence[Any], known: Sequence[Any] = ()) -> tuple[list[Any], Callable[[], Any]]:
        """The outputs, and a function for the first of them as numbers. `known` are the first inputs as numbers."""

    def captured(self) -> list[Tensor]:
        """The tensors that it reads from outside."""

    def apart(self, inputs: Sequence[Any], captured: Sequence[Tensor], *substitutes: Tensor) -> list[Any]:
        """The outputs, with other tensors in the place of the captured ones."""


@defines("If")
def branch(condition: Condition, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if not isinstance(condition, Tensor):
        return tuple((then_branch if lone(condition) else else_branch)([])[0])
    operands = [*{id(tensor): tensor for tensor in (*then_branch.captured(), *else_branch.captured())}.values()]
    arms = [partial(arm.apart, [], operands) for arm in (then_branch, else_branch)]
    return tuple(tracing.cond(condition.reshape(()), arms, operands))


@defines("Loop")
def loop(most: Condition = None, condition: Condition = None, *carried: Any, body: Body, outputs: int) -> Any:
    if outputs > len(carried) or not tracing.is_active():
        return _unrolled(most, condition, carried, body, outputs)
    is_short = type(lone(most)) is int and lone(most) <= _MOST_UNROLLED
    ways: list[Callable[..., Any]] = [partial(_unrolled, outputs=outputs), _rolled]
    first, second = ways if is_short else ways[::-1]
    try:
        return first(most, condition, carried, body)
    except UnsupportedError:
        return second(most, condition, carried, body)


def _rolled(most: Any, condition: Any, carried: Sequence[Any], body: Body) -> tuple[Any, ...]:
    def as_tensor(value: Any, absent: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.reshape(())
        return torch.full(
            (), absent if value is None else lone(value), dtype=torch.bool if absent is True else torch.int64
        )

    def test(number: Tensor, goes_on: Tensor, *rest: Tensor) -> Tensor:
        return goes_on & (number < rest[-1])

    def step(number: Tensor, goes_on: Tensor, *rest: Tensor) -> list[Tensor]:
        verdict, *values = body.apart([number, goes_on, *rest[: len(carried)]], captured, *rest[len(carried) : -1])
        return [number + 1, goes_on if condition is None else verdict.reshape(()), *values]

    captured, limit = body.captured(), as_tensor(most, torch.iinfo(torch.int64).max)
    start = [as_tensor(0, 0), as_tensor(condition, True), *carried]
    return tuple(tracing.while_loop(test, step, start, [*captured, limit])[2:])


def _unrolled(most: Any, condition: Any, carried: Sequence[Any], body: Body, outputs: int) -> tuple[Any, ...]:
    if isinstance(most, Tensor) or isinstance(condition, Tensor):
        raise DependsOnDataError("the number of its steps depends on data, and so do its shapes")
    goes_on, values = condition is None or lone(condition), list(carried)
    rows: list[list[Any]] = []
    while goes_on and (most is None or len(rows) < lone(most)):
        step = len(rows)
        results, first = body([torch.full((), step), torch.full((), True), *values], [step, True])
        values = results[1 : 1 + len(carried)]
        rows.append(results[1 + len(carried) :])
        goes_on = condition is None or lone(first())
    require(rows or outputs == len(carried), "it runs no step, so the shapes of its results are unknown")
    return *values, *[torch.stack(column) for column in zip(*rows, strict=True)]


@defines("Scan")
def scan(
    *inputs: Tensor, body: Body, num_scan_inputs: int, scan_input_axes: Any = None, scan_input_directions: Any = None,
    scan_output_axes: Any = None, scan_output_directions: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    require(inputs[0] is not None, "its form before opset 9 is not supported")

    def option(values: Any, number: int) -> int:
        return int(values[number]) if values else 0

    state, rows = list(inputs[:-num_scan_inputs]), []
    slices = [
        x.unbind(option(scan_input_axes, number))[:: -1 if option(scan_input_directions, number) else 1]
        for number, x in enumerate(inputs[-num_scan_inputs:])
    ]
    require(slices[0], "it runs no step, so the shapes of its results are unknown")
    for step in zip(*slices, strict=True):
        results = body([*state, *step])[0]
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return *state, *[
        torch.stack(column[:: -1 if option(scan_output_directions, number) else 1], option(scan_output_axes, number))
        for number, column in enumerate(zip(*rows, strict=True))
    ]


defines("SequenceEmpty")(lambda dtype=None: [])
defines("SequenceConstruct")(lambda *tensors: list(tensors))
defines("SequenceLength")(lambda sequence: torch.full((), len(sequence)))
defines("ConcatFromSequence")(lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis))


@defines("SequenceAt")
def item_at(sequence: list[Tensor], position: Known) -> Tensor:
    return sequence[int(lone(position))]


@defines("SequenceInsert")
def insert(sequence: list[Tensor], tensor: Tensor, position: Known = None) -> list[Tensor]:
    place = len(sequence) if position is None else lone(position)
    return [*sequence[:place], tensor, *sequence[place:]]


@defines("SequenceErase")
def erase(sequence: list[Tensor], position: Known = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else lone(position)]
    return rest


@defines("SplitToSequence")
def split_to_sequence(x: Tensor, split: Known = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else x.split(1 if split is None else split, axis))
