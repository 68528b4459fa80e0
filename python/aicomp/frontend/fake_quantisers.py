"""The modules of quantisation-aware training keep their switches in tensors, so guards have to read those."""

import ctypes
import sys
import weakref
from typing import Any

import torch

from aicomp.frontend import private

_HOMES = ("torch.ao.quantization.fake_quantize", "torchao.quantization.pt2e.fake_quantize")
PLAIN, FUSED = "FakeQuantize", "FusedMovingAvgObsFakeQuantize"
_settled: weakref.WeakKeyDictionary[Any, list[bytes]] = weakref.WeakKeyDictionary()


def classes(*names: str) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[home], name) for home in _HOMES if home in sys.modules for name in names)


def _state(module: Any) -> list[bytes]:
    observer = module.activation_post_process
    tensors = [tensor.cpu() for tensor in (observer.min_val, observer.max_val, module.scale, module.zero_point)]
    return [ctypes.string_at(private.read_address(tensor), tensor.nbytes) for tensor in tensors]


def switches(module: Any) -> int:
    """Its two switches as bits, or -1 if this changed the module.

    The fused kind derives its scale from its observer's range at each call. Here that is done when either has changed.
    """
    found: int = (module.observer_enabled.item() == 1) * 2 + (module.fake_quant_enabled.item() == 1)
    if found != 1 or not hasattr(module, "is_symmetric_quant") or _settled.get(module) == _state(module):
        return found
    if not (channels := module.activation_post_process.min_val.numel()):
        return found
    with torch.no_grad():
        module.forward(module.scale.new_zeros([*[1] * max(module.ch_axis, 0), channels, 1]))
    _settled[module] = _state(module)
    return -1
