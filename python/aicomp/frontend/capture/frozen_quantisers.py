"""Traces a fake-quantise module whose observer is off as the one operator that it then is, with no graph break."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._dynamo.variables import UserFunctionVariable

from aicomp.frontend.fake_quantisers import FUSED, PLAIN, classes


# The translator adds a guard on `switches`.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_on(switch: Tensor) -> bool:
    return bool(switch[0] == 1)


def _when_frozen(original: Any) -> Any:
    def forward(self: Any, X: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling() or _is_on(self.observer_enabled):
            return original(self, X)
        if not _is_on(self.fake_quant_enabled):
            return X.clone() if hasattr(self, "is_symmetric_quant") else X
        limits = self.activation_post_process.quant_min, self.activation_post_process.quant_max
        if self.is_per_channel:
            return torch.fake_quantize_per_channel_affine(X, self.scale, self.zero_point, self.ch_axis, *limits)
        return torch.fake_quantize_per_tensor_affine(X, self.scale, self.zero_point, *limits)

    return forward


@contextmanager
def traced_as_operators() -> Iterator[None]:
    """Only for a call that is traced whole: Dynamo's own guards cannot see the switches."""
    with ExitStack() as stack:
        for kind in classes(PLAIN, FUSED):
            stack.enter_context(mock.patch.object(kind, "forward", _when_frozen(kind.forward)))  # type: ignore[attr-defined]
        home = sys.modules.get("torch.ao.quantization.quantize")
        hooks = [getattr(home, f"_observer_forward_{name}", None) for name in ("hook", "pre_hook")]
        rules = dict.fromkeys(filter(None, hooks), UserFunctionVariable)
        stack.enter_context(mock.patch.dict(trace_rules.get_torch_obj_rule_map(), rules))
        yield
