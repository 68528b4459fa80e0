"""Measures how pruned a weight is, on a sample of it. That steers the choice of kernel, and never a result."""

import weakref
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private
from aicomp.frontend.weights import Watch

SIDES = (1, 2, 4, 8, 16)  # Of the blocks.
BANDS, WIDTH = 16, 2048  # The sample: at most that many bands of 16 rows, and that many columns.
LEAST_SIZE = 1 << 14  # A smaller weight takes less time than a sparse kernel needs to start.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8)  # The last two, as masks.

Densities = tuple[tuple[int, int, int], ...]


def densities(weight: Tensor) -> Densities:
    """Each block's height and width, and the percentage of such blocks that are not zero; nothing for a dense weight.

    A weight that is all zero is taken to be waiting for its values."""
    if not private.is_plain(weight) or not weight.is_cpu or weight.dim() < 2 or weight.numel() < LEAST_SIZE:
        return ()
    if (
        weight.dtype not in _DTYPES
        or weight.shape[0] * weight.shape[1] != weight.numel()
        or min(weight.shape[:2]) < SIDES[-1]
    ):
        return ()
    matrix, side = weight.detach().flatten(1), SIDES[-1]
    probes = matrix[:: -(-len(matrix) // side) | 1, :: -(-matrix.shape[1] // side) | 1]
    if probes.count_nonzero() > 0.75 * probes.numel():
        return ()
    bands = matrix[:, : min(WIDTH, matrix.shape[1] // side * side)].unfold(0, side, side).mT
    sample = bands[:: -(-len(bands) // BANDS)].flatten(0, 1).ne(0).to(torch.float32)[None]
    if not 0 < sample.mean() <= 0.6:
        return ()
    pool = torch.nn.functional.max_pool2d
    return tuple(
        (down, across, int((pool(sample, (down, across)).mean() * 100).ceil())) for down in SIDES for across in SIDES
    )


class Masking:
    """`weight * mask`, which `torch.nn.utils.prune` stores on its layer at each call, computed once for each change."""

    def __init__(self) -> None:
        self._products: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By the weight's storage.

    def __call__(self, weight: Tensor, mask: Tensor) -> Tensor:
        watch, product = self._products.get(weight.untyped_storage(), (None, None))
        if watch is None or not watch.holds((weight, mask)):
            with torch.inference_mode(False), torch.no_grad():
                watch, product = Watch((weight, mask)), weight * mask
            self._products[weight.untyped_storage()] = watch, product
        return torch._lazy_clone(product)

    def __reduce__(self) -> Any:
        return Masking, ()
