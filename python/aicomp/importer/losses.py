"""The losses whose definitions in PyTorch's table of decompositions differ from its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The kernel fails if either is outside [0, 1]. So does this lookup, which stays though it is unused."""
    is_outside = (~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))).any().long().reshape(1)
    is_outside.gather(0, is_outside)
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *args, **kwargs)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _multi_margin(
    x: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """Only margins above zero count, so a NaN does not."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    margins, classes = margin - rows.gather(1, labels) + rows, torch.arange(rows.shape[1], device=x.device)
    terms = margins**p if weight is None else margins**p * weight[labels]
    return _reduced(torch.where((margins > 0) & (classes != labels), terms, 0).mean(1), reduction)


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1."""
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = torch.arange(rows.shape[1], device=x.device)
    rows.gather(1, torch.where(labels == -1, 0, labels))  # The kernel checks even those after the end.
    is_listed = classes < torch.where(labels == -1, classes, rows.shape[1]).amin(1, keepdim=True)
    is_target = ((labels[:, :, None] == classes) & is_listed[:, :, None]).any(1)
    margins = 1 - rows.gather(1, torch.where(is_listed, labels, 0))[:, :, None] + rows[:, None]
    counts = (margins > 0) & is_listed[:, :, None] & ~is_target[:, None]
    losses = torch.where(counts, margins, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses.reshape(x.shape[:-1]), reduction), is_target.to(x.dtype).reshape(target.shape)


# PyTorch takes these apart before autograd sees them, so they are redefined there.
MARGINS: dict[Any, Callable[..., Any]] = {
    aten.multi_margin_loss.default: _multi_margin,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin,
}
