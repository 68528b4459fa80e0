"""What `aicomp.compile` adds to a model that can generate."""

import inspect
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from aicomp.frontend.module import CompiledModule
from aicomp.generation.decoder import NOT_COVERED, Decoder, cache_keyword, growing_part
from aicomp.generation.feeding import feeds_as_usual
from aicomp.generation.room import room_of
from aicomp.generation.sampling import sample


def _parameters(name: str) -> set[str]:
    return set(inspect.signature(getattr(GenerationMixin, name, lambda: None)).parameters)


# Our loop calls these private methods. With a transformers that has changed them, its own loop runs.
_KNOWS_LOOP = (
    _parameters("_prefill") == {"self", "input_ids", "generation_config", "model_kwargs", "is_first_iteration"}
    and "next_sequence_length" in _parameters("prepare_inputs_for_generation")
    and "num_new_tokens" in _parameters("_update_model_kwargs_for_generation")
    and "_is_user_defined" in GenerationMixin._prepare_cache_for_generation.__code__.co_names
)


class GeneratingModule(CompiledModule):
    """transformers' own `generate` runs, and finds these methods in place of the model's."""

    __slots__ = ()
    _aicomp_decoder: Decoder | None

    @property
    def _decoder(self) -> Decoder:
        if (decoder := self._aicomp_decoder) is None:
            object.__setattr__(self, "_aicomp_decoder", decoder := Decoder(self._aicomp))
        return decoder

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (result := self._decoder.call(args, kwargs)) is not NOT_COVERED:
            return result
        return super().__call__(*args, **kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._aicomp.model
        encoder = model.get_encoder(*args, **kwargs)
        is_part = model.config.is_encoder_decoder and not is_dynamo_compiling()
        return self._decoder.encoder(encoder) if is_part else encoder

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        config, usual = generation_config, self.__class__._sample  # type: ignore[attr-defined]
        if (
            _KNOWS_LOOP
            and usual is GenerationMixin._sample
            and type(growing_part(kwargs.get(cache_keyword(kwargs)))) is DynamicCache
            and kwargs.get("use_cache")
            and input_ids.is_cpu
            and not (synced_gpus or config.output_attentions or config.output_hidden_states)
            and feeds_as_usual(self, kwargs)
        ):
            return sample(self, self._decoder, input_ids, logits_processor, stopping_criteria, config, streamer, kwargs)
        return usual(self, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **kwargs)

    @property
    def _reorder_cache(self) -> Any:
        return getattr(self._aicomp.model, "_reorder_cache", _reorder_beams)


def _reorder_beams(cache: Any, sources: Any) -> Any:
    """In place, if the cache is `generate`'s own, so that nobody else can have views of it."""
    room = room_of(growing_part(cache))
    if room is None or getattr(cache, "_is_user_defined", False) or not _KNOWS_LOOP:
        cache.reorder_cache(sources)
        return cache
    room.reorder(sources)
    if type(cache) is EncoderDecoderCache:
        cache.cross_attention_cache.reorder_cache(sources)
    return cache
