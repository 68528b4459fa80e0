"""Gives `generate` the logits that follow each token."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from aicomp.generation.decoder import NOT_COVERED, Decoder, Steps, cache_keyword

_BETWEEN_CALLS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def feeds_as_usual(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether transformers would change no more from call to call than a `GreedyStep` does."""
    methods = [(getattr(model, name), getattr(GenerationMixin, name)) for name in _BETWEEN_CALLS]
    are_own = all(getattr(method, "__func__", None) is usual for method, usual in methods)
    has_others = any("token_type" in name or name == "cache_position" for name in kwargs)
    return are_own and not has_others and not model.is_remote_code()


class Feeder:
    """`kwargs` are what transformers keeps from call to call. They are left alone while `GreedyStep`s are taken."""

    def __init__(self, model: Any, decoder: Decoder, kwargs: dict[str, Any], expected: int, is_watched: bool) -> None:
        """`expected` more tokens may come. If the cache `is_watched`, it is kept up to date after each."""
        self._model, self._decoder, self._kwargs = model, decoder, kwargs
        self._expected, self._is_watched = expected, is_watched
        self._steps: Steps | None = None
        self._inputs: dict[str, Any] = {}  # For the next step.
        self._best: Tensor | None = None
        self._taken = 0
        self._may_step = True
        self._ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"

    def absorb(self, outputs: Any) -> tuple[Tensor, None]:
        """The logits in the result of an ordinary call."""
        self._advance(outputs)
        return outputs.logits[:, -1].to(copy=True, dtype=torch.float32), None

    def feed(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits after one more token of each sequence, and perhaps their argmax."""
        steps = self._steps
        is_ready = steps and steps.room.has_space(1) and (not self._is_watched or steps.room.is_behind(steps.cache))
        if self._may_step and not is_ready:
            self._start(tokens)
        if self._steps:
            if tokens is not self._best:
                self._inputs[self._ids] = tokens[:, None]
            if (outcome := self._steps.take(self._decoder.greedy_step, 1, (), self._inputs)) is not NOT_COVERED:
                logits, self._best, changes = outcome
                self._inputs.update(changes)
                self._taken += 1
                if self._is_watched:
                    self._steps.show()
                return logits, self._best
            self._stop()
        return self.absorb(self._model(**self._prepare(tokens)))

    def finish(self) -> None:
        if self._steps and not self._is_watched:
            self._steps.show()

    def _prepare(self, tokens: Tensor) -> dict[str, Any]:
        inputs = self._model.prepare_inputs_for_generation(tokens[:, None], next_sequence_length=1, **self._kwargs)
        return {**inputs, "return_dict": True}

    def _advance(self, outputs: Any, count: int = 1) -> None:
        is_pair = self._model.config.is_encoder_decoder
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, self._kwargs, is_pair, count)

    def _start(self, tokens: Tensor) -> None:
        self._stop()
        self._inputs, self._best = self._prepare(tokens), None
        name = cache_keyword(self._inputs)
        self._steps = self._decoder.steps(name, self._inputs.pop(name, None), 1, self._expected)
        self._may_step = self._steps is not None

    def _stop(self) -> None:
        self.finish()
        if self._taken:
            self._advance({}, self._taken)
        self._steps, self._taken = None, 0
