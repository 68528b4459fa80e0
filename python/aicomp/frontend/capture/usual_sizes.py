"""Tunes symbolic code for the sizes that are expected, where the first call's are known to be untypical.

A real input may have the attribute `_aicomp_usual_sizes`, which gives a size for some of its axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from aicomp.dialects.types import set_attributes
from aicomp.frontend.capture import fakes


def hint_usual_sizes(module: Any, sizes: Sequence[Any], examples: Mapping[fx.Node, Any]) -> None:
    usual = {
        size.node.expr: sympy.Integer(number)
        for node, example in examples.items()
        for axis, number in getattr(example, "_aicomp_usual_sizes", {}).items()
        if isinstance(size := node.meta["val"].shape[axis], torch.SymInt) and size.node.expr.is_Symbol
    }
    if usual and sizes:
        values = [node.meta["val"] for node in examples]
        hints = [max(1, fakes.example_value(sympy.sympify(size).xreplace(usual), values)) for size in sizes]
        with module.context:
            set_attributes(module.operation, hints=hints)
