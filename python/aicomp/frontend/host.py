"""What a plan does on the host besides calling kernels and PyTorch's operators."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private

Branch = Callable[..., Sequence[Any]]


class OverlapError(Exception):
    """An input that the graph writes to shares memory with another, and the plan assumed not. Nothing has run."""


def cond(predicate: Any, if_true: Branch, if_false: Branch, operands: Sequence[Any], **_: Any) -> Sequence[Any]:
    return (if_true if predicate else if_false)(*operands)


def while_loop(test: Branch, body: Branch, carried: Sequence[Any], others: Sequence[Any], **_: Any) -> Sequence[Any]:
    values = carried
    while test(*values, *others)[0]:
        values = body(*values, *others)
    return [value.clone() for value in values] if values is carried else values


def scalar(number: float, dtype: torch.dtype) -> Tensor:
    """A float32 or float64 tensor of no dimensions."""
    tensor: Tensor = private.allocate_cpu((), (), dtype)
    (ctypes.c_float if dtype == torch.float32 else ctypes.c_double).from_address(tensor.data_ptr()).value = number
    return tensor


def layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors]


def conform(tensor: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """What PyTorch computed, laid out as the code that reads it was compiled to expect."""
    if tensor.shape != sizes or tensor.dtype != dtype:
        raise RuntimeError(
            f"an operator gave a {tensor.dtype} tensor of size {list(tensor.shape)}, but its fake implementation "
            f"promised {dtype} and {list(sizes)}"
        )
    if tensor.stride() == strides or all(
        size < 2 or actual == stride for size, actual, stride in zip(sizes, tensor.stride(), strides, strict=True)
    ):
        return tensor
    if any(stride == 0 and size > 1 for size, stride in zip(sizes, strides, strict=True)):
        distinct = tuple(size if stride else min(size, 1) for size, stride in zip(sizes, strides, strict=True))
        return conform(tensor[tuple(map(slice, distinct))], distinct, strides, dtype).expand(sizes)
    return tensor.new_empty_strided(sizes, strides).copy_(tensor)
