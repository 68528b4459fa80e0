"""Graphs that run as inference although their gradients may be asked for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from aicomp.frontend import devices
from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.retrace import fake_value
from aicomp.frontend.deferred import Deferred


def defer(module: fx.GraphModule, weights: Sequence[int]) -> Deferred:
    """What is needed to find the graph's gradients later."""
    outputs: Any = module.graph.output_node().args[0]
    is_differentiable = tuple(isinstance(node, fx.Node) and fakes.is_recorded(fake_value(node)) for node in outputs)
    casts = {kind: torch.get_autocast_dtype(kind) for kind in devices.KINDS if torch.is_autocast_enabled(kind)}
    code = module.graph.python_code("self")
    has_parts = any(node.op in ("get_attr", "call_module") for node in module.graph.nodes)
    return Deferred(code.src, code.globals, module if has_parts else None, tuple(weights), is_differentiable, casts)
