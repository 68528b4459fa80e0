"""Chooses the tokens that transformers would, without going through the whole vocabulary where that is needless."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.logits_process import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

_BANS = (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor)  # They only rule out the tokens that end a text.
_FILTERS = (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)  # They look at nothing but the scores.


def _draw(weights: Tensor, columns: Tensor, vocabulary: int, generator: torch.Generator | None = None) -> Tensor:
    """`torch.multinomial` of one sample, where only those columns have any weight. It uses up the same numbers."""
    uniform = weights.new_empty(len(weights), vocabulary, dtype=torch.float64).uniform_(generator=generator)
    waits = uniform[:, columns].neg().log1p().neg().float()
    return columns[(weights / waits).argmax(-1)]


@cache
def _draws_as_pytorch() -> bool:
    """How it draws is no part of PyTorch's interface, so this finds out."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.ones(64, 50, dtype=torch.float32, device="cpu")
    expected = torch.multinomial(weights, 1, generator=theirs)[:, 0]
    return _draw(weights, torch.arange(50, device="cpu"), 50, ours).equal(expected) and ours.get_state().equal(
        theirs.get_state()
    )


class Chooser:
    """Unless it `keeps_scores`, it may never compute the processed scores of most tokens."""

    def __init__(self, processors: Any, samples: bool, keeps_scores: bool) -> None:
        self._processors, self._samples = processors, samples
        self._banned: set[int] | None = None
        if not (samples or keeps_scores) and all(type(rule) in _BANS for rule in processors):
            self._banned = {token for rule in processors for token in rule.eos_token_id.flatten().tolist()}
        first = next((n for n, rule in enumerate(processors) if type(rule) is TopKLogitsWarper), len(processors))
        self._before, self._filters = type(processors)(processors[:first]), processors[first:]
        are_plain = all(type(rule) in _FILTERS and rule.filter_value == -math.inf for rule in self._filters)
        self._shortlists = samples and not keeps_scores and self._filters and are_plain and _draws_as_pytorch()

    def choose(self, sequences: Callable[[], Tensor], logits: Tensor, best: Tensor | None) -> tuple[Tensor, Any]:
        """The tokens, and the scores if they are kept. `best` may be the argmax of the logits."""
        if best is not None and self._banned is not None and self._banned.isdisjoint(best.tolist()):
            return best, None
        if self._shortlists:
            return self._sample_likeliest(self._before(sequences(), logits) if self._before else logits), None
        scores = self._processors(sequences(), logits)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1), scores

    def _sample_likeliest(self, scores: Tensor) -> Tensor:
        """Keeps the columns that top-k keeps for any sequence, and filters just those."""
        numbers, place = scores.float().numpy(), -min(self._filters[0].top_k, scores.shape[-1])
        is_out = numbers < np.partition(numbers, place)[:, place, None]
        columns = torch.from_numpy(np.flatnonzero(~is_out.all(0)))
        shortlist = scores[:, columns]
        for rule in self._filters:
            shortlist = rule(None, shortlist)
        weights = shortlist.softmax(-1)
        if math.isnan(weights.sum().item()):
            torch.multinomial(weights, 1)  # It raises PyTorch's own error.
        return _draw(weights, columns, scores.shape[-1])
