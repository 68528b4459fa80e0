"""PyTorch's own definitions of the operators that have no converter, in terms of those that have."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from aicomp.importer import ops  # noqa: F401 (it fills the table)
from aicomp.importer.registry import CONVERTERS


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table to trace with. An entry gives `NotImplemented` for arguments that it cannot handle."""
    return {op: partial(_attempt, function) for op, function in decomposition_table.items() if _is_wanted(op)}


def _is_wanted(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.name() in CONVERTERS or op._schema.is_mutable:
        return False
    # Eager PyTorch itself defines a composite operator by others, and that definition is the one to follow.
    is_composite = torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()
    return not is_composite and torch.Tag.nondeterministic_seeded not in op.tags


def _attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception:  # PyTorch then runs the operator itself, and raises if the arguments are at fault.
        return NotImplemented
