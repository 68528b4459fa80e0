"""Finds the arguments that eager PyTorch refuses, and that fake tensors let through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend.capture import fakes

aten = torch.ops.aten
# These take a number that must fit a tensor's type, or tensors whose types must agree. Sizes play no part in that.
_FILLING = {"fill", "full", "full_like", "new_full", "masked_fill", "index_fill", "scalar_tensor", "constant_pad_nd"}
_NORMALISING = {"native_layer_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"}
_CHOOSING = {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "mode", "kthvalue"}


def why_refused(operator: Any, args: Any, kwargs: Any) -> str | None:
    """Where the answer depends on symbolic numbers, this puts conditions on them."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in _CHOOSING and any(size == 0 for size in args[0].shape):
        return _error_of(operator, *fakes.tree_map_only((Tensor, torch.SymInt), _concrete, (args, kwargs)))
    if name == "index_add" and _other_sizes(args[0], args[1]) != _other_sizes(args[3], args[1]):
        return f"the source of {operator} does not fit its input"
    if name in _FILLING or name in _NORMALISING or torch.Tag.pointwise in operator.tags:
        return _why_types_clash(operator, args, kwargs, name)
    return None


def _other_sizes(tensor: Tensor, axis: int) -> list[Any]:
    return [size for other, size in enumerate(tensor.shape) if other != axis % tensor.dim()]


def _why_types_clash(operator: Any, args: Any, kwargs: Any, name: str) -> str | None:
    """Eager PyTorch is asked, with tiny tensors."""
    operands = [operand for operand in (*args, *kwargs.values()) if not isinstance(operand, list | tuple)]
    dtypes = {it.dtype if isinstance(it, Tensor) else it for it in operands if isinstance(it, Tensor | torch.dtype)}
    numbers = [operand for operand in operands if isinstance(operand, int | float | torch.SymInt)]
    is_wide = dtypes <= {torch.float32, torch.float64, torch.int64}
    is_usual = len(dtypes) == 1 and (dtypes != {torch.int64} or not operator._schema.is_mutable)
    if is_wide and is_usual and all(isinstance(it, torch.SymInt) or abs(it) < 1 << 62 for it in numbers):
        return None
    for dtype in dtypes if not is_wide and (name in _FILLING or name.startswith("clamp")) else ():
        for number in numbers if dtype != torch.bool and not dtype.is_complex else ():
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            bool(isinstance(number, torch.SymInt) and limits.min <= number <= limits.max)  # Asking makes it a guard.

    def miniature(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            is_position = name == "index_fill" and operand is args[2]
            return torch.full([2] * operand.dim(), not is_position, dtype=operand.dtype, device="cpu")
        if isinstance(operand, list | tuple):
            return [2] * len(operand)
        return torch.device("cpu") if isinstance(operand, torch.device) else _concrete(operand)

    with fakes.for_real():
        args, kwargs = [*map(miniature, args)], {key: miniature(operand) for key, operand in kwargs.items()}
    return _error_of(operator, args, kwargs)


def _concrete(value: Any) -> Any:
    if isinstance(value, Tensor):
        with fakes.for_real():
            return torch.empty([*map(fakes.example_number, value.shape)], dtype=value.dtype, device="cpu")
    return value.node.hint if isinstance(value, fakes.SYMBOLIC) else value


def _error_of(operator: Any, args: Any, kwargs: Any) -> str | None:
    try:
        with fakes.for_real():
            operator(*args, **kwargs)
    except NotImplementedError:  # Another device may have a kernel for these types.
        pass
    except Exception as error:
        return f"PyTorch refuses the arguments of {operator}: {error}"
    return None


def overlap_in_part(written: Tensor, others: Sequence[Tensor], may_coincide: bool) -> bool:
    """For views of one tensor: whether eager PyTorch would see that writing this one changes the others."""

    def span(tensor: Tensor) -> tuple[Any, Any]:
        return tensor.storage_offset(), tensor.storage_offset() + tensor.numel()

    start, end = span(written)
    for other in others:
        meets = fakes.is_dense(written) and fakes.is_dense(other) and start < span(other)[1] and span(other)[0] < end
        if meets and not (may_coincide and span(other) == (start, end) and other.stride() == written.stride()):
            return True
    return False
