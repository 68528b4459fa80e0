"""What is taken apart before the forward and the backward graph are, so that the cut can fall inside it."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
_MOST_WINDOWS = 9  # That an element may lie in. Past this, looking at each costs more than scattering does.
_draws = itertools.count()  # AOTAutograd would merge draws with equal arguments.

_library = torch.library.Library("aicomp", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "bernoulli(SymInt[] sizes, SymInt[] strides, float p, int number) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)  # type: ignore[no-untyped-call]


def _empty_mask(sizes: Sequence[int], strides: Sequence[int], *_: Any) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=torch.bool, device="cpu")


def _draw_mask(sizes: Sequence[int], strides: Sequence[int], probability: float, _: int) -> Tensor:
    return _empty_mask(sizes, strides).bernoulli_(probability)


torch.library.impl("aicomp::bernoulli", "default", _draw_mask, lib=_library)
torch.library.register_fake("aicomp::bernoulli", _empty_mask, lib=_library)


def _bernoulli(like: Tensor, probability: float, *, generator: Any = None) -> Any:
    """Dropout's numbers, as bytes. The draw reads no tensor, so it need not wait for the kernels before it."""
    if generator is not None or like.device.type != "cpu":
        return NotImplemented
    strides = torch.empty_like(like).stride()
    return torch.ops.aicomp.bernoulli(like.shape, strides, probability, next(_draws)).to(like.dtype)


def _max_pool_backward(gradient: Tensor, x: Tensor, *options: Any) -> Any:
    """Each input gathers from the windows that it lies in. They keep their maxima's offsets, in narrow integers."""
    window, strides, padding, dilations, _, indices = options
    window, strides, padding = ([*values] * (2 // len(values)) for values in (window, strides or window, padding))
    reach, width = [-(-size // stride) for size, stride in zip(window, strides, strict=True)], x.shape[-1]
    is_static = all(isinstance(size, int) for size in (*x.shape[-2:], *window, *strides, *padding))
    if not is_static or max(dilations) > 1 or math.prod(reach) > _MOST_WINDOWS:
        return NotImplemented

    def grid(sizes: Sequence[int], steps: Sequence[int], starts: Sequence[int]) -> Tensor:
        rows, columns = (
            torch.arange(a, a + n * s, s, device=x.device) for n, s, a in zip(sizes, steps, starts, strict=True)
        )
        return rows[:, None] * width + columns

    narrow = torch.int16 if (max(window) + max(strides)) * (width + 1) < 1 << 15 else torch.int64
    offsets = (indices - grid(indices.shape[-2:], strides, [-pad for pad in padding])).to(narrow)
    cells = [-(-(size + pad) // stride) for size, pad, stride in zip(x.shape[-2:], padding, strides, strict=True)]
    below, beside = (count - size for count, size in zip(cells, gradient.shape[-2:], strict=True))
    parts = []
    for down, across in itertools.product(*map(range, reach)):
        margins = [across, beside - across, down, below - down]
        chosen, shares = (aten.constant_pad_nd(item, margins)[..., None, :, None] for item in (offsets, gradient))
        own = grid(strides, (1, 1), (down * strides[0], across * strides[1])).to(narrow)
        parts.append(torch.where(chosen == own[:, None], shares, 0))
    whole = sum(parts[1:], parts[0]).flatten(-2).flatten(-3, -2)
    whole = whole.narrow(-2, padding[0], x.shape[-2]).narrow(-1, padding[1], width)
    return whole.clone(memory_format=suggest_memory_format(x))


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    norms = [aten._native_batch_norm_legit_functional, aten.native_batch_norm_backward]
    ours: dict[Any, Any] = {
        aten.bernoulli.p: _bernoulli,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    }
    return get_decompositions(norms) | ours
