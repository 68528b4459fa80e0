"""Lets compiled code take a Python float that varies between calls, such as a temperature or a time step."""

from typing import Any

import torch
from torch import Tensor

from aicomp.frontend.capture import fakes

aten = torch.ops.aten

# For each operator: one that takes a tensor in place of the number, and gives the same result.
_WITH_TENSORS = {
    **{
        getattr(getattr(aten, name), overload): getattr(aten, name).Tensor
        for name in ("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne")
        for overload in ("Tensor", "Scalar")
    },
    aten.clamp.default: aten.clamp.Tensor,
    aten.clamp_min.default: aten.clamp_min.Tensor,
    aten.clamp_max.default: aten.clamp_max.Tensor,
}
_FILLS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1, aten.new_full.default: 2}
# A 16-bit operation takes its number in float32, which a 16-bit tensor cannot hold.
_EXACT_TYPES = (torch.float32, torch.float64)


def has_floats(args: Any, kwargs: Any) -> bool:
    """Floats that come from sizes do not count: kernels can compute those."""
    numbers = [leaf for leaf in fakes.tree_leaves((args, kwargs)) if isinstance(leaf, torch.SymFloat)]
    return any(not symbol.is_integer for number in numbers for symbol in number.node.expr.free_symbols)


def compile_in(tree: Any) -> Any:
    """The floats' present values, which become conditions for using the code."""
    return fakes.tree_map_only(torch.SymFloat, float, tree)


def with_tensors(operator: Any, args: Any, kwargs: Any, result: Any, as_tensor: Any) -> Tensor | None:
    """The operator's result with its floats read from tensors, which `as_tensor(number, dtype)` makes; or None."""
    if operator in _FILLS and result.dtype in _EXACT_TYPES:
        filled: Tensor = as_tensor(args[_FILLS[operator]], result.dtype).expand(result.shape)
        return filled
    if (
        operator not in _WITH_TENSORS
        or kwargs
        or not isinstance(args[0], Tensor)
        or len(args) > 2 + ("clamp" in str(operator))
    ):
        return None
    dtype = args[0].dtype if args[0].is_floating_point() else torch.get_default_dtype()
    if dtype not in _EXACT_TYPES or args[0].is_complex():
        return None
    numbers = [None if number is None else as_tensor(number, dtype) for number in args[1:]]
    computed: Tensor = _WITH_TENSORS[operator](args[0], *numbers)
    return computed
