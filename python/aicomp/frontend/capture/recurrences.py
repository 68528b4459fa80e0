"""Traces recurrent layers. One stays whole where it can, since PyTorch's definition fixes the length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.recorder import Recorder

_OPERATORS = [getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]


@contextmanager
def redefined() -> Iterator[None]:
    with fakes.redefining(_OPERATORS, lambda operator, usual: partial(_trace, operator, usual)):
        yield


def _is_plain(tensors: list[Tensor]) -> bool:
    """Whether they are traced for inference on a CPU, and not, say, to derive gradients."""
    if torch.is_autocast_enabled("cpu") or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return False
    is_alike = len({(type(t), t.device.type, t.dtype) for t in tensors}) == 1 and tensors[0].is_floating_point()
    return is_alike and type(tensors[0]) is fakes.FakeTensor and tensors[0].is_cpu and not fakes.is_making_graph()


def _with_dropout(operator: Any, x: Tensor, states: list[Tensor], parameters: Any, *options: Any) -> Any:
    """Layer by layer, since PyTorch's definition for tracing leaves out the dropout between them."""
    has_biases, layers, dropout, _, is_bidirectional, is_batch_first = options
    x, count, lasts = x.transpose(0, 1) if is_batch_first else x, len(parameters) // layers, []
    for layer, own in enumerate(zip(*[state.chunk(layers) for state in states], strict=True)):
        x = torch.dropout(x, dropout, True) if layer else x
        given = list(own) if own[1:] else own[0], parameters[layer * count :][:count]
        x, *last = operator(x, *given, has_biases, 1, 0.0, True, is_bidirectional, False)
        lasts.append(last)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


def _trace(operator: Any, usual: Callable[..., Any], x: Tensor, state: Any, parameters: Any, *options: Any) -> Any:
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    states, sides = fakes.tree_leaves(state), 1 + is_bidirectional
    if dropout and is_training and layers > 1:
        return _with_dropout(operator, x, states, parameters, *options)
    is_projected = len(parameters) != (2 + 2 * has_biases) * sides * layers
    if is_projected or not _is_plain([x, *states, *parameters]) or x.numel() == 0:
        output, *lasts = usual(x, state, parameters, *options)
        # PyTorch 2.11 traces an LSTM's last states with an axis too many.
        return output, *[last.reshape(first.shape) for last, first in zip(lasts, states, strict=True)]
    (steps, batch), width = x.shape[1::-1] if is_batch_first else x.shape[:2], sides * states[0].shape[2]
    with fakes.without(Recorder) as recorder:
        output = x.new_empty(steps, batch, width)
        results = output.transpose(0, 1) if is_batch_first else output, *[x.new_empty(part.shape) for part in states]
        if recorder:
            recorder.emit(operator, (x, state, parameters, *options), {}, results)
    return results
