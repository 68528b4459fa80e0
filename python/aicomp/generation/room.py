"""Lets one of transformers' `DynamicCache`s grow in place.

Its layers hold views of the filled part of larger buffers. Only the empty part is ever written, and only while the
layers still hold the latest views, so whoever keeps an earlier one sees no change, just as with `torch.cat`.
"""

import itertools
import math
import mmap
import operator
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from aicomp.runtime.cpu import HUGE_PAGE, ask_for_huge_pages
from aicomp.symbolic import round_up

TOKENS = -2  # The axis, in [batch, heads, tokens, features].
LEAST_SPARE = 64  # Tokens. With half its length to spare besides, a cache moves so seldom that it costs nothing.
MOST_SPARE_BYTES = 256 << 20  # For tokens that are merely expected, and may never come.
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_USUAL_ATTRIBUTES = {*vars(DynamicCache()), "_is_user_defined"}


def tensors_of(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def is_plain(cache: Any) -> bool:
    """Whether it holds keys and values and nothing else, for the same tokens in each layer."""
    if type(cache) is not DynamicCache or not _USUAL_ATTRIBUTES.issuperset(vars(cache)) or cache.offloading:
        return False
    layers: list[Any] = cache.layers
    if any(type(layer) not in _PLAIN_LAYERS or getattr(layer, "record_past", False) for layer in layers):
        return False
    tensors = tensors_of(cache)
    if not all(type(tensor) is Tensor and tensor.dim() == 4 and tensor.numel() and tensor.is_cpu for tensor in tensors):
        return False
    return len({layer.get_seq_length() for layer in layers}) == 1 == len({len(tensor) for tensor in tensors})


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, *tensor.shape[:TOKENS], tensor.shape[-1]


def _reserve(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros, on huge pages: the faults of small ones would take longer than the copy that fills them."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(
        -1, round_up(size, HUGE_PAGE if size > HUGE_PAGE // 8 else 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    )
    stack = torch.frombuffer(pages, dtype=dtype, count=math.prod(shape)).view(shape)
    ask_for_huge_pages(stack.data_ptr(), len(pages))
    return stack


class Room:
    """The buffers behind one cache: each layer's keys and values in turn, with those of one shape stacked.

    A token's place in them is its position, even where a sliding window has moved on.
    """

    def __init__(self, cache: Any, capacity: int) -> None:
        self.length: int = cache.get_seq_length()
        self.capacity, self.is_inference = capacity, torch.is_inference_mode_enabled()
        self.windows = tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)
        stacks = []
        for (dtype, *outer, features), group in itertools.groupby(tensors_of(cache), _kind_of):
            tensors = list(group)
            stacks.append(_reserve((len(tensors), *outer, capacity, features), dtype))
            for buffer, held in zip(stacks[-1].narrow(TOKENS, 0, self.length), tensors, strict=True):
                buffer.narrow(TOKENS, -held.shape[TOKENS], held.shape[TOKENS]).copy_(held)
        self.stacks = tuple(stacks)
        self.show(cache)

    def is_behind(self, cache: Any) -> bool:
        tensors = tensors_of(cache)
        is_current = len(tensors) == len(self._views) and all(map(operator.is_, tensors, self._views))
        return is_current and self.is_inference == torch.is_inference_mode_enabled()

    def has_space(self, count: int) -> bool:
        """One place always stays empty: a view of the whole would be contiguous, and so need code of its own."""
        return self.length + count < self.capacity

    def show(self, cache: Any) -> None:
        """Gives the cache's layers the tokens that have been added."""
        views = iter([view for stack in self.stacks for view in stack.narrow(TOKENS, 0, self.length).unbind()])
        for layer, window in zip(cache.layers, self.windows, strict=True):
            layer.keys, layer.values = next(views), next(views)
            if window is not None:
                layer.cumulative_length = self.length
                layer.keys, layer.values = layer.keys[:, :, 1 - window :], layer.values[:, :, 1 - window :]
        self._views = tensors_of(cache)

    def reorder(self, sources: Tensor) -> None:
        """Gives each sequence the tokens of another, where beams have parted. It changes the earlier views too."""
        moved = (sources != torch.arange(len(sources), device=sources.device)).nonzero()[:, 0]
        for stack in self.stacks if len(moved) else ():
            filled = stack.narrow(TOKENS, 0, self.length)
            filled.index_copy_(1, moved, filled.index_select(1, sources[moved]))


_rooms: weakref.WeakKeyDictionary[DynamicCache, Room] = weakref.WeakKeyDictionary()


def room_of(cache: Any) -> Room | None:
    room = _rooms.get(cache) if type(cache) is DynamicCache else None
    return room if room and room.is_behind(cache) else None


def make_room(cache: Any, count: int, expected: int = 0) -> Room | None:
    """Room for `count` more tokens, or for `expected` more if the cache has to move; None if it is not plain."""
    if (room := room_of(cache)) and room.has_space(count):
        return room
    if not is_plain(cache):
        return None
    length, token_bytes = cache.get_seq_length(), sum(t.nbytes // t.shape[TOKENS] for t in tensors_of(cache))
    spare = max(min(expected, MOST_SPARE_BYTES // token_bytes), count + length // 2) + LEAST_SPARE
    room = _rooms[cache] = Room(cache, length + spare)
    return room
