"""Recurrent layers. Those that PyTorch has too stay whole, and the others are unrolled."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aicomp.onnx.registry import defines, require

Cell = Callable[..., tuple[Tensor, ...]]


def _recur(
    cell: Cell, x: Tensor, parameters: list[Any], lengths: Any, starts: list[Any], direction: str, layout: int
) -> tuple[Tensor, ...]:
    """`cell(projected input, recurrent weight, recurrent bias, side, *state)` gives the next state, hidden first."""
    weight, recurrent, bias = parameters
    x, size = x.transpose(0, 1) if layout else x, recurrent.shape[-1]
    bias = x.new_zeros(weight.shape[0], 2 * weight.shape[1]) if bias is None else bias
    sequences, finals = [], []
    for side, is_backward in enumerate(
        {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    ):
        input_bias, recurrent_bias = bias[side].chunk(2)
        projected = F.linear(x, weight[side], input_bias)
        state = [x.new_zeros(x.shape[1], size) if start is None else start.select(layout, side) for start in starts]
        outputs = {}
        for step in range(x.shape[0])[:: -1 if is_backward else 1]:
            new = cell(projected[step], recurrent[side], recurrent_bias, side, *state)
            if lengths is None:
                state, outputs[step] = list(new), new[0]
            else:
                is_live = (lengths > step)[:, None]
                state = [torch.where(is_live, after, before) for after, before in zip(new, state, strict=True)]
                outputs[step] = torch.where(is_live, new[0], 0)
        sequences.append(torch.stack([outputs[step] for step in sorted(outputs)]))
        finals.append(state)
    whole = torch.stack(sequences, 1)
    return whole.permute(2, 0, 1, 3) if layout else whole, *[
        torch.stack(part, layout) for part in zip(*finals, strict=True)
    ]


def _recur_whole(
    function: Any, order: list[int], x: Tensor, parameters: list[Any], starts: list[Any], direction: str, layout: int
) -> tuple[Tensor, ...]:
    """The same as one of PyTorch's layers, whose gates are ONNX's in that order."""
    (weight, recurrent, bias), sides = parameters, 1 + (direction == "bidirectional")
    x, size = x.transpose(0, 1) if layout else x, recurrent.shape[-1]

    def reordered(whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(0, gate * size, size) for gate in order])

    parts = [weight, recurrent, *(() if bias is None else bias.chunk(2, 1))]
    state = [x.new_zeros(sides, x.shape[1], size) if start is None else start.movedim(layout, 0) for start in starts]
    flat = [reordered(part[side]) for side in range(sides) for part in parts]
    whole, *lasts = function(
        x, state if state[1:] else state[0], flat, bias is not None, 1, 0.0, False, sides > 1, False
    )
    whole = whole.unflatten(2, (sides, size))
    return whole.transpose(0, 1) if layout else whole.transpose(1, 2), *[last.movedim(0, layout) for last in lasts]


def _require_usual(activations: list[str] | None, *usual: str) -> None:
    require(activations in (None, list(usual), list(usual) * 2), f"its activations are not {', '.join(usual)}")


@defines("RNN")
def plain_recurrence(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None, *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: list[str] | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    uses_relu = set(activations or ()) == {"Relu"}
    _require_usual(activations, "Relu" if uses_relu else "Tanh")
    if lengths is None and direction != "reverse":
        function = torch.rnn_relu if uses_relu else torch.rnn_tanh
        return _recur_whole(function, [0], x, [weight, recurrent, bias], [hidden], direction, layout)

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, state: Tensor) -> tuple[Tensor, ...]:
        return ((torch.relu if uses_relu else torch.tanh)(projected + F.linear(state, matrix, shift)),)

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden], direction, layout)


@defines("GRU")
def gated_recurrence(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None, *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: list[str] | None = None,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    _require_usual(activations, "Sigmoid", "Tanh")
    if lengths is None and direction != "reverse" and linear_before_reset:
        return _recur_whole(torch.gru, [1, 0, 2], x, [weight, recurrent, bias], [hidden], direction, layout)

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, state: Tensor) -> tuple[Tensor, ...]:
        size = 2 * state.shape[1]
        keep, reset = (projected[:, :size] + F.linear(state, matrix[:size], shift[:size])).sigmoid().chunk(2, 1)
        recalled = F.linear(state if linear_before_reset else reset * state, matrix[size:], shift[size:])
        candidate = (projected[:, size:] + (reset * recalled if linear_before_reset else recalled)).tanh()
        return ((1 - keep) * candidate + keep * state,)

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden], direction, layout)


@defines("LSTM")
def long_short_term_memory(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None,
    memory: Any = None, peepholes: Any = None, *, hidden_size: int = 0, direction: str = "forward", layout: int = 0,
    activations: list[str] | None = None, input_forget: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    _require_usual(activations, "Sigmoid", "Tanh", "Tanh")
    require(not input_forget, "its input and forget gates are coupled")
    if lengths is None and direction != "reverse" and peepholes is None:
        return _recur_whole(torch.lstm, [0, 2, 3, 1], x, [weight, recurrent, bias], [hidden, memory], direction, layout)

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, *state: Tensor) -> tuple[Tensor, ...]:
        gates = (projected + F.linear(state[0], matrix, shift)).chunk(4, 1)

        def gate(number: int, seen: Tensor) -> Tensor:
            return (
                gates[number] if peepholes is None else gates[number] + peepholes[side].chunk(3)[number] * seen
            ).sigmoid()

        kept = gate(2, state[1]) * state[1] + gate(0, state[1]) * gates[3].tanh()
        return gate(1, kept) * kept.tanh(), kept

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden, memory], direction, layout)
