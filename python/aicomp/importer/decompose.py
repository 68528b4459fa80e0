"""PyTorch's own definitions of the operators that have no converter, in terms of those that have."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from aicomp.importer import losses, ops  # noqa: F401 (`ops` fills the table)
from aicomp.importer.registry import CONVERTERS


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table to trace with. An entry gives `NotImplemented` for arguments that it cannot handle."""
    table: dict[Any, Callable[..., Any]]
    table = {op: partial(_attempt, function) for op, function in decomposition_table.items() if _is_wanted(op)}
    table[torch.ops.aten.binary_cross_entropy.default] = partial(_attempt, losses.binary_cross_entropy)
    spaced = (torch.ops.aten.linspace, torch.ops.aten.logspace)
    return {op: partial(_for_floats, rule) if op.overloadpacket in spaced else rule for op, rule in table.items()}


def _for_floats(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Eager PyTorch rounds evenly spaced numbers in another way, and truncating them makes a whole 1 of that."""
    dtype = kwargs.get("dtype")
    return rule(*args, **kwargs) if dtype is None or dtype.is_floating_point or dtype.is_complex else NotImplemented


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
