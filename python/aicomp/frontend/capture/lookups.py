"""Functions that are traced as lookups, which their operators would no longer show them to be."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = inspect.signature(F.embedding_bag)


def embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    """A lookup and a sum, where the bags are the rows of a matrix."""
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    bags, table = given["input"], given["weight"]
    mode, scales = given.get("mode", "mean"), given.get("per_sample_weights")
    is_plain = all(given.get(name) is None for name in ("offsets", "max_norm", "padding_idx")) and mode != "max"
    if not (is_plain and bags.dim() == 2 and bags.numel() != 0 and table.dtype in (torch.float32, torch.float64)):
        return F.embedding_bag(*args, **kwargs)
    rows = F.embedding(bags, table)
    rows = rows if scales is None else rows * scales[..., None]
    return rows.sum(1) if mode == "sum" else rows.mean(1)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """The lookup checks the range of each class, where PyTorch's definition has assertions that no kernel can make."""
    if tensor.dtype != torch.int64:
        raise TypeError(f"one_hot takes int64, not {tensor.dtype}")
    classes = torch.arange(num_classes, device=tensor.device)
    return (F.embedding(tensor, classes[:, None]) == classes).long()


STAND_INS: dict[Any, Any] = {F.embedding_bag: embedding_bag, F.one_hot: one_hot}
