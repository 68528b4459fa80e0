"""Chooses the code for a call of a model that is given a cache."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from aicomp.frontend import private
from aicomp.frontend.dispatch import Dispatcher
from aicomp.frontend.module import wrap_module
from aicomp.generation.lengths import PromptDispatcher, StepDispatcher
from aicomp.generation.room import Room, is_plain, make_room, tensors_of
from aicomp.generation.step import GreedyStep, Step, UnusualCacheError, extent_of, new_tokens, with_item

NOT_COVERED: Any = object()


def cache_keyword(kwargs: dict[str, Any]) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in kwargs else "past_key_values"


def growing_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


class Decoder:
    """A prompt, on an empty cache, is the model's own call. Later tokens are a `Step`."""

    def __init__(self, general: Dispatcher) -> None:
        self._general = general
        self.model = cast(nn.Module, general.model)
        self._prompt = self._compile(self.model, PromptDispatcher)
        self._step = self._compile(Step(self.model), StepDispatcher)
        self.greedy_step = self._compile(GreedyStep(self.model), StepDispatcher)
        self._encoder: Any = None
        self.is_usual = True  # Until the model is seen to do more with its cache than a `Step` allows.

    def _compile(self, model: Any, kind: type[Dispatcher]) -> Any:
        dispatcher = kind(model, self._general.options)
        dispatcher.journal = self._general.journal
        return wrap_module(model, dispatcher)

    def encoder(self, model: nn.Module) -> Any:
        if self._encoder is None or self._encoder._aicomp.model is not model:
            self._encoder = self._compile(model, PromptDispatcher)
        return self._encoder

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's result, or `NOT_COVERED` if it has yet to run."""
        others, name = dict(kwargs), cache_keyword(kwargs)
        cache, tokens = others.pop(name, None), new_tokens(args, kwargs)
        if type(growing := growing_part(cache)) is not DynamicCache or torch.is_grad_enabled():
            return NOT_COVERED
        if not any(getattr(layer, "is_initialized", True) for layer in growing.layers):
            return self._prompt(*args, **kwargs)
        if (
            not isinstance(tokens, Tensor)
            or tokens.dim() < 2
            or not (steps := self.steps(name, cache, tokens.shape[1]))
        ):
            return NOT_COVERED
        if (outcome := steps.take(self._step, tokens.shape[1], args, others)) is NOT_COVERED:
            return NOT_COVERED
        steps.show()
        result, key = outcome
        return result if key is None else with_item(result, key, cache)

    def steps(self, name: str, cache: Any, count: int, expected: int = 0) -> "Steps | None":
        """Makes room in the cache, as `make_room` does, if it can take steps."""
        # The model's own hooks would see a stand-in for the cache.
        if not self.is_usual or any(getattr(self.model, table) for table in private.HOOK_TABLES):
            return None
        encoded = None
        if type(cache) is EncoderDecoderCache:
            others = cache.cross_attention_cache
            if not is_plain(others) or any(others.is_sliding) or not all(cache.is_updated.values()):
                return None
            encoded = tuple(tensors_of(others))
        room = make_room(growing_part(cache), count, expected)
        return Steps(self, name, growing_part(cache), room, encoded) if room else None


class Steps:
    """Calls that add tokens to one cache's room."""

    def __init__(self, decoder: Decoder, name: str, cache: Any, room: Room, encoded: Any) -> None:
        self._decoder, self._name, self.cache, self.room, self._encoded = decoder, name, cache, room, encoded

    def take(self, step: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The step's result, or `NOT_COVERED`."""
        room, extent = self.room, extent_of(self.room.length, self.room.windows)
        try:
            result = step(self._name, room.stacks, room.windows, extent, self._encoded, args, kwargs)
        except UnusualCacheError:
            self._decoder.is_usual = False
            return NOT_COVERED
        room.length += count
        return result

    def show(self) -> None:
        """Until then, the cache itself is as it was."""
        self.room.show(self.cache)
