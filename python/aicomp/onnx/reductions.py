"""Reductions, running reductions and top-k."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aicomp.onnx.registry import Known, defines, lone, widened


def _extreme(x: Tensor, axes: list[int], sign: int) -> Tensor:
    if x.numel():
        return x.amax(axes, True) if sign > 0 else x.amin(axes, True)
    if x.is_floating_point() or x.dtype == torch.bool:
        neutral: Any = sign < 0 if x.dtype == torch.bool else -sign * math.inf
    else:
        neutral = torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max
    return x.new_full(x.sum(axes, True).shape, neutral)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "Sum": lambda x, axes: x.sum(axes, True),
    "Mean": lambda x, axes: widened(x).mean(axes, True),
    "Max": lambda x, axes: _extreme(x, axes, 1),
    "Min": lambda x, axes: _extreme(x, axes, -1),
    "Prod": _product,
    "L1": lambda x, axes: x.abs().sum(axes, True),
    "L2": lambda x, axes: torch.linalg.vector_norm(widened(x), 2, axes, True),
    "SumSquare": lambda x, axes: (x * x).sum(axes, True),
    "LogSum": lambda x, axes: widened(x).sum(axes, True).log(),
    "LogSumExp": lambda x, axes: widened(x).logsumexp(axes, True),
}


def _reduction(name: str) -> None:
    @defines(f"Reduce{name}")
    def reduce(x: Tensor, axes: Known = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [axis % max(x.dim(), 1) for axis in axes or ([] if noop_with_empty_axes else range(x.dim()))]
        # With one more axis there is always one to reduce, and PyTorch would take no axes to mean all of them.
        result = _REDUCTIONS[name](x[..., None], [*listed, x.dim()]).squeeze(-1).to(x.dtype)
        return result if keepdims or not listed else result.squeeze(listed)


def _position(name: str, find: Callable[..., Tensor]) -> None:
    @defines(name)
    def position(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


def _running(name: str, scan: Callable[..., Tensor], neutral: int) -> None:
    @defines(name)
    def running(x: Tensor, axis: Known, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = lone(axis)
        x = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), neutral), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        result = scan(x, axis, dtype=x.dtype)
        return result.flip(axis) if reverse else result


for _name in _REDUCTIONS:
    _reduction(_name)
_position("ArgMax", torch.argmax)
_position("ArgMin", torch.argmin)
_running("CumSum", torch.cumsum, 0)
_running("CumProd", torch.cumprod, 1)


@defines("TopK")
def top(x: Tensor, k: Known, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    """ONNX settles ties by position, which `torch.topk` does not promise."""
    return tuple(part.narrow(axis, 0, lone(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


def _over_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @defines(name)
    def apply(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The greatest term is kept out of the sum, so that a result near 0 keeps its precision."""
    if not x.numel():
        return x
    shifted = widened(x) - x.amax(axis, True)
    ties = (shifted == 0).sum(axis, True) - 1
    return (shifted - (torch.where(shifted == 0, 0, shifted.exp()).sum(axis, True) + ties).log1p()).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    return (x.argmax(axis, True) == places).to(x.dtype)


_over_axis("Softmax", torch.softmax)
_over_axis("LogSoftmax", _log_softmax)
_over_axis("Hardmax", _hardmax)
