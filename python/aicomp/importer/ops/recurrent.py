"""The operators behind `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from collections.abc import Sequence
from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, concatenate, full
from aicomp.dialects.cells import CELLS
from aicomp.importer.ops.layers import linear
from aicomp.importer.registry import Call, Results, converts, require
from aicomp.symbolic import round_up

_LSTM = 2  # oneDNN's number for this kind of cell.


def _reversed(x: Array) -> Array:
    return x.along(0, x.shape[0], lambda step: x.shape[0] - 1 - step)


def _layer(cell: str, x: Array, parameters: Sequence[Array], state: Sequence[Array], is_reversed: bool) -> list[Array]:
    """One direction of one layer, on [steps, batch, features]: its outputs, and then its last state."""
    (weight, recurrent, *biases), gates = [parameter.wide for parameter in parameters], CELLS[cell].gates
    steps, (rows, size), width = x.shape[0], recurrent.shape, graph.RECURRENT_BLOCK
    require(size.is_constant and rows == gates * size, "its recurrent weight has the wrong size")
    projected = linear(_reversed(x) if is_reversed else x, weight, *biases[:1])
    padded = recurrent.reshape((gates, size, size)).pad((0, 0, 0), (gates, round_up(size, width), size))
    blocks = padded.reshape((gates, padded.shape[1] // width, width, size)).permute((1, 3, 0, 2))
    bias = biases[1] if biases else full(0, [rows], weight.dtype)
    first = concatenate([part.wide for part in state], 0)
    history = Array(graph.recurrence(projected.value, blocks.value, bias.value, first.value, cell))
    outputs = history.slice(0, 1, steps)
    return [
        _reversed(outputs) if is_reversed else outputs,
        *[history.slice(0, steps + n, 1) for n in range(len(state))],
    ]


def _stack(cell: str) -> None:
    @converts(f"{cell}.input")
    def convert(call: Call, x: Array, state: Any, parameters: Sequence[Array], *options: Any) -> Results:
        has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
        count, sides = 2 + 2 * has_biases, 1 + is_bidirectional
        require(len(parameters) == count * sides * layers, "it projects its hidden state")
        require(not (dropout and is_training and layers > 1), "it draws random numbers")
        x, lasts = x.swap(0, 1) if is_batch_first else x, []
        for layer in range(layers):
            outputs = []
            for side in range(sides):
                number = layer * sides + side
                own = [part.slice(0, number, 1) for part in (state if cell == "lstm" else [state])]
                output, *last = _layer(cell, x, parameters[count * number :][:count], own, bool(side))
                outputs.append(output)
                lasts.append(last)
            x = concatenate(outputs, 2)
        return x.swap(0, 1) if is_batch_first else x, *[concatenate(parts, 0) for parts in zip(*lasts, strict=True)]


for _cell in CELLS:
    _stack(_cell)


@converts("mkldnn_rnn_layer")
def lstm_under_autocast(call: Call, x: Array, *rest: Any) -> Results:
    *parameters, hidden, memory, is_reversed, batch_sizes, mode, _, _, has_biases, _, _, train = rest
    require(mode == _LSTM and not batch_sizes and not train, "it is not the inference of a plain LSTM")
    state = [part.reshape((1, *part.shape[-2:])) for part in (hidden, memory)]
    return _layer("lstm", x, parameters[: 2 + 2 * has_biases], state, is_reversed)
