"""transformers' loop for greedy search and sampling, with as little as possible between two tokens.

A token's weights flush the caches, so each operator that Python calls costs tens of microseconds. Here the usual
rules are applied to Python integers, and processors and criteria are called only where they could make a difference.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from aicomp.generation.choosing import Chooser
from aicomp.generation.decoder import Decoder, cache_keyword
from aicomp.generation.feeding import Feeder


class _Sequences:
    """The tokens so far, which become a tensor only when something asks for one."""

    def __init__(self, prompt: Tensor) -> None:
        self._tensor, self.length = prompt, prompt.shape[1]
        self._pending: list[list[int]] = []

    def append(self, tokens: list[int]) -> None:
        self._pending.append(tokens)
        self.length += 1

    def tensor(self) -> Tensor:
        if self._pending:
            added = torch.tensor(self._pending, device=self._tensor.device)
            self._tensor, self._pending = torch.cat([self._tensor, added.t()], -1), []
        return self._tensor


class _Stopping:
    def __init__(self, criteria: Any, batch: int) -> None:
        self.is_done, self.pads = [False] * batch, any(hasattr(rule, "eos_token_id") for rule in criteria)
        self._ends: set[int] = set()
        self._others, self._limits = type(criteria)(), type(criteria)()
        for rule in criteria:
            if type(rule) is EosTokenCriteria:
                self._ends.update(rule.eos_token_id.flatten().tolist())
            else:
                (self._limits if type(rule) is MaxLengthCriteria else self._others).append(rule)
        # Until then, the limits neither stop nor warn.
        lengths = [size for rule in self._limits for size in (rule.max_length, rule.max_position_embeddings)]
        self._least = min((size for size in lengths if size is not None), default=0)

    def update(self, sequences: _Sequences, tokens: list[int], scores: Any) -> None:
        self.is_done = [is_done or token in self._ends for is_done, token in zip(self.is_done, tokens, strict=True)]
        for rules in (self._limits if sequences.length >= self._least else (), self._others):
            if rules:
                verdicts = rules(sequences.tensor(), scores).tolist()
                self.is_done = [old or bool(new) for old, new in zip(self.is_done, verdicts, strict=True)]


def sample(
    model: Any,
    decoder: Decoder,
    prompt: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    kwargs: dict[str, Any],
) -> Any:
    """What `GenerationMixin._sample` gives, in one process and without attentions or hidden states."""
    sequences, stopping = _Sequences(prompt), _Stopping(criteria, len(prompt))
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    chooser = Chooser(processors, config.do_sample, scores is not None)

    outputs = model._prefill(prompt, config, kwargs, is_first_iteration=not config.is_assistant)
    name, expected = cache_keyword(kwargs), (criteria.max_length or 0) - sequences.length
    feeder = Feeder(model, decoder, kwargs, expected, getattr(kwargs[name], "_is_user_defined", False))
    logits, tokens = feeder.absorb(outputs)
    del outputs
    try:
        while True:
            tokens, processed = chooser.choose(sequences.tensor, logits, tokens)
            scores = scores if scores is None else (*scores, processed)
            raw_logits = raw_logits if raw_logits is None else (*raw_logits, logits)
            if stopping.pads and any(stopping.is_done):
                tokens = torch.where(tokens.new_tensor(stopping.is_done).bool(), config._pad_token_tensor, tokens)
            sequences.append(numbers := tokens.tolist())
            stopping.update(sequences, numbers, scores)
            if streamer is not None:
                streamer.put(tokens)
            if all(stopping.is_done):
                break
            logits, tokens = feeder.feed(tokens)
    finally:
        feeder.finish()
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences.tensor()
    output: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(sequences=sequences.tensor(), scores=scores, logits=raw_logits, **{name: kwargs[name]})
