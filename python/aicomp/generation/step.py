"""What is compiled for each token: the model, on a cache whose layers write into a `Room`'s buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from aicomp.frontend import private
from aicomp.generation.room import TOKENS


class UnusualCacheError(Exception):
    """The model does more with its cache than add each token once to each layer."""


class _Layer(DynamicLayer):
    """It holds the tokens from `start` to `length`, and expects `count` more."""

    def __init__(self, buffers: Sequence[Tensor], start: int, length: int, count: int, window: int | None) -> None:
        self.buffers, self.start, self.length, self.count = buffers, start, length, count
        self.sliding_window, self.is_sliding = window, window is not None
        self.is_initialized, self.is_updated = True, False

    def _refuse(self, _: Any) -> None:
        raise UnusualCacheError

    keys = property(lambda self: self.buffers[0][:, :, self.start : self.length], _refuse)  # type: ignore[assignment]
    values = property(lambda self: self.buffers[1][:, :, self.start : self.length], _refuse)  # type: ignore[assignment]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            place = buffer.narrow(TOKENS, self.length, self.count)
            if self.is_updated or states.shape != place.shape or states.dtype != place.dtype:
                raise UnusualCacheError
            place.copy_(states)
        self.length, self.is_updated = self.length + self.count, True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self.length - self.start + self.count, self.start


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _finished_layer(keys: Tensor, values: Tensor) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer


def _share_sizes(tensors: Sequence[Tensor], batch_axis: int) -> None:
    """Sizes that have been found equal get one symbol, and so all the layers get the same kernels."""
    for tensor in tensors[1:]:
        if any(tensor.shape[axis] != tensors[0].shape[axis] for axis in (batch_axis, TOKENS)):
            raise UnusualCacheError


def _spans(windows: tuple[int | None, ...]) -> list[int | None]:
    return list(dict.fromkeys((None, *windows)))


def extent_of(length: int, windows: tuple[int | None, ...]) -> Tensor:
    """An empty tensor whose sizes say how many tokens the cache holds, and each of its sliding windows.

    Unlike an integer, a size can be symbolic from the start. Each is one too many, as 1 would get code of its own.
    """
    sizes = [min(length + 1, window or length + 1) for window in _spans(windows)]
    extent: Tensor = private.allocate_cpu((*sizes, 0), (1,) * (len(sizes) + 1), torch.bool)
    return extent


class Step(nn.Module):
    """Its arguments are the cache's keyword, its `Room`'s stacks and windows, and its `extent_of`; the keys and values
    for attending to an encoder, if there is one; and the model's other arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        name: str,
        stacks: tuple[Tensor, ...],
        windows: tuple[int | None, ...],
        extent: Tensor,
        encoded: tuple[Tensor, ...] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        _share_sizes(stacks, 1)
        buffers = [buffer for stack in stacks for buffer in stack.unbind()]
        length, count = extent.shape[0] - 1, new_tokens(args, kwargs).shape[1]
        starts = {window: length - (extent.shape[axis] - 1) for axis, window in enumerate(_spans(windows))}
        layers = [_Layer(buffers[2 * n : 2 * n + 2], starts[w], length, count, w) for n, w in enumerate(windows)]
        for layer in layers:  # This asks for a mask always, where transformers would wait until a window is full.
            layer.is_compileable = len(starts) > 1
        cache: Any = _cache_of(layers)
        if encoded is not None:
            _share_sizes(encoded, 0)
            others = [_finished_layer(encoded[n], encoded[n + 1]) for n in range(0, len(encoded), 2)]
            cache = EncoderDecoderCache(cache, _cache_of(others))
        result = self.model(*args, **kwargs, **{name: cache})
        if not all(layer.is_updated for layer in layers):
            raise UnusualCacheError
        return self.finish(result, cache, kwargs)

    def finish(self, result: Any, cache: Any, kwargs: dict[str, Any]) -> Any:
        """The model's result, with a gap where the cache belongs; and the key of that gap."""
        for key, value in result.items() if isinstance(result, dict) else enumerate(result):
            if value is cache:
                return with_item(result, key, False), key
        return result, None


class GreedyStep(Step):
    """A step of `generate`, which also does what transformers does between two calls."""

    def finish(self, result: Any, cache: Any, kwargs: dict[str, Any]) -> Any:
        """The last token's logits, the likeliest next token, and the arguments that would add it."""
        logits = result.logits[:, -1].float()
        best, prefix = logits.argmax(-1), "decoder_" if "decoder_input_ids" in kwargs else ""
        changes = {f"{prefix}input_ids": best[:, None].clone()}
        if (positions := kwargs.get(f"{prefix}position_ids")) is not None:
            changes[f"{prefix}position_ids"] = positions + 1
        if (mask := kwargs.get(f"{prefix}attention_mask")) is not None:
            changes[f"{prefix}attention_mask"] = nn.functional.pad(mask, (0, 1), value=1)
        return logits, best, changes


def with_item(result: Any, key: Any, value: Any) -> Any:
    """Changes one item of a tuple or a `ModelOutput`."""
    if isinstance(result, tuple):
        return (*result[:key], value, *result[key + 1 :])
    result[key] = value
    return result


def new_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The argument that is [batch, tokens, ...] of the tokens which the call adds to the cache, if there is one."""
    for name in ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"):
        if kwargs.get(name) is not None:
            return kwargs[name]
    return args[0] if args else None
