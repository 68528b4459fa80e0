"""Branches and loops, which a trace unrolls, and sequences, which are Python lists.

A graph attribute arrives as a function of its inputs. It gives its outputs, and a function for the first as numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aicomp.onnx.registry import Known, defines, lone, require

Body = Callable[..., tuple[list[Any], Callable[[], Any]]]


@defines("If")
def branch(condition: Known, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if lone(condition) else else_branch)([])[0])


@defines("Loop")
def loop(most: Known = None, condition: Known = None, *carried: Any, body: Body, outputs: int) -> tuple[Any, ...]:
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
