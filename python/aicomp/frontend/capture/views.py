"""Operators whose result shares memory with their first argument, and how to write through them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def is_view(operator: Any) -> bool:
    return getattr(operator, "is_view", False) or operator is aten._unsafe_view.default


@dataclass(frozen=True)
class View:
    """`operator(parent, *args, **kwargs)`"""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def of(self, parent: Tensor) -> Tensor:
        result: Tensor = self.operator(parent, *self.args, **self.kwargs)
        return result

    @property
    def is_invertible(self) -> bool:
        return self.operator in _INVERSES

    def written(self, parent: Tensor, value: Tensor) -> Tensor:
        """What the parent holds once the value has been written to the view."""
        return _INVERSES[self.operator](parent, value, *self.args, **self.kwargs)


def _reshape_back(parent: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.reshape(parent.shape)


def _permute_back(parent: Tensor, value: Tensor, axes: list[int]) -> Tensor:
    return value.permute(sorted(range(len(axes)), key=lambda position: axes[position] % len(axes)))


_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.alias.default),
    *(aten.detach.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_INVERSES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(_RESHAPES, _reshape_back),
    aten.permute.default: _permute_back,
    aten.t.default: lambda parent, value: value.t(),
    aten.transpose.int: lambda parent, value, first, second: value.transpose(first, second),
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


def _split_with_sizes(tensor: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(aten.slice.Tensor(tensor, dim, start, start + size))
        start += size
    return pieces


def _split(tensor: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    count = max(1, (tensor.shape[dim] + size - 1) // size) if size else 1
    return _split_with_sizes(tensor, [size] * (count - 1) + [tensor.shape[dim] - size * (count - 1)], dim)


# Operators that give several views, as one operator for each.
SPLITS: dict[Any, Callable[..., list[Tensor]]] = {
    aten.split.Tensor: _split,
    aten.unsafe_split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unsafe_split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda tensor, dim=0: [tensor.select(dim, index) for index in range(tensor.shape[dim])],
}
