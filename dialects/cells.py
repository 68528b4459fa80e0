"""One step of each kind of recurrent layer, on `Scalar`s or on `Array`s alike. The gates are in PyTorch's order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Apply = Callable[[Any, str], Any]  # Gives the unary function of that name.


class Cell(NamedTuple):
    gates: int
    states: int  # The hidden state, and for an LSTM its memory.
    step: Callable[[Apply, Sequence[Any], Sequence[Any], Sequence[Any]], tuple[Any, ...]]


def _lstm(apply: Apply, given: Sequence[Any], recalled: Sequence[Any], state: Sequence[Any]) -> tuple[Any, ...]:
    enter, keep, candidate, show = (first + second for first, second in zip(given, recalled, strict=True))
    memory = apply(keep, "sigmoid") * state[1] + apply(enter, "sigmoid") * apply(candidate, "tanh")
    return apply(show, "sigmoid") * apply(memory, "tanh"), memory


def _gru(apply: Apply, given: Sequence[Any], recalled: Sequence[Any], state: Sequence[Any]) -> tuple[Any, ...]:
    reset, keep = (apply(given[gate] + recalled[gate], "sigmoid") for gate in (0, 1))
    candidate = apply(given[2] + reset * recalled[2], "tanh")
    return ((state[0] - candidate) * keep + candidate,)


def _plain(function: str) -> Cell:
    return Cell(1, 1, lambda apply, given, recalled, _: (apply(given[0] + recalled[0], function),))


CELLS = {"lstm": Cell(4, 2, _lstm), "gru": Cell(3, 1, _gru), "rnn_tanh": _plain("tanh"), "rnn_relu": _plain("relu")}
