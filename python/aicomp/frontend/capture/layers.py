"""Layers of `torch.nn` that hand all their work to one fused operator, traced as the operators inside instead."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._decomp import decompositions

# A recurrent layer is unrolled, and compile time grows with it: 128 steps take about as long as BERT does.
LONGEST_UNROLLED = 128

_encode = nn.TransformerEncoder.forward
_mkldnn_lstm = decompositions.mkldnn_one_layer_lstm


def unrolled_lstm() -> AbstractContextManager[Any]:
    return mock.patch.object(decompositions, "mkldnn_one_layer_lstm", _lstm)


@contextmanager
def unfused_attention() -> Iterator[None]:
    with ExitStack() as stack:
        if torch.backends.mha.get_fastpath_enabled():
            stack.enter_context(mock.patch.object(torch.backends.mha, "get_fastpath_enabled", _is_running))
            if nn.TransformerEncoder.forward is _encode:
                stack.enter_context(mock.patch.object(nn.TransformerEncoder, "forward", _encode_as_nested))
        yield


def _is_running() -> bool:
    return not torch.compiler.is_dynamo_compiling()  # Other threads keep their fast path.


def _lstm(sequence: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_short = isinstance(sequence.shape[0], int) and sequence.shape[0] <= LONGEST_UNROLLED
    return (decompositions.one_layer_lstm if is_short else _mkldnn_lstm)(sequence, *args, **kwargs)


def _encode_as_nested(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    """For inference, eager PyTorch drops the padding at the ends of the sequences, and puts zeros in its place."""
    output: Tensor = _encode(self, src, mask, src_key_padding_mask, is_causal)
    if _is_running() or src_key_padding_mask is None or mask is not None or src.dim() != 3:
        return output
    if not getattr(self, "use_nested_tensor", False) or self.layers[0].training or torch.is_autocast_enabled():
        return output
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *self.layers[0].parameters())):
        return output
    padding, zeros = src_key_padding_mask.bool(), torch.zeros_like(output)
    is_dropped = padding & (padding[:, 1:] | ~padding[:, :-1]).all()
    return torch.where(is_dropped[..., None], zeros if self.norm is None else self.norm(zeros), output)
