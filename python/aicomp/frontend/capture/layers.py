"""Makes `nn.TransformerEncoder` and its layers trace to what they compute in eager PyTorch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from aicomp.frontend.capture import fakes

encode = nn.TransformerEncoder.forward


def traceable_layers() -> AbstractContextManager[Any]:
    """PyTorch 2.11 cannot trace the operator that does a whole layer's work."""
    if fakes.has_fake(torch.ops.aten._transformer_encoder_layer_fwd.default):
        return nullcontext()
    is_enabled = torch.backends.mha.get_fastpath_enabled
    return mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: _is_running() and is_enabled())


def _is_running() -> bool:
    return not torch.compiler.is_dynamo_compiling()  # Other threads keep their fast path.


def encode_as_nested(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    """For inference, eager PyTorch drops the padding at the ends of the sequences, and puts zeros in its place."""
    output: Tensor = encode(self, src, mask, src_key_padding_mask, is_causal)
    if src_key_padding_mask is None or mask is not None or src.dim() != 3:
        return output
    if not getattr(self, "use_nested_tensor", False) or self.layers[0].training or torch.is_autocast_enabled():
        return output
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *self.layers[0].parameters())):
        return output
    padding, zeros = src_key_padding_mask.bool(), torch.zeros_like(output)
    is_dropped = padding & (padding[:, 1:] | ~padding[:, :-1]).all()
    return torch.where(is_dropped[..., None], zeros if self.norm is None else self.norm(zeros), output)
