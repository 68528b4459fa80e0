import pytest
import torch
from transformers import generation

from aicomp.generation import choosing

RULES = {
    "top-k": [generation.TopKLogitsWarper(5)],
    "more than there are": [generation.TopKLogitsWarper(900)],
    "all": [
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.TemperatureLogitsWarper(0.7),
        generation.TopKLogitsWarper(40),
        generation.TopPLogitsWarper(0.83),
        generation.MinPLogitsWarper(0.05),
    ],
    "soft filter": [generation.TopKLogitsWarper(3, filter_value=-1.0)],
}


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_a_shortlist_gives_the_same_tokens_and_leaves_the_same_generator(rules):
    processors, history = generation.LogitsProcessorList(rules), torch.randint(500, (3, 9))
    for seed in range(30):
        logits, outcomes = torch.randn(3, 500).bfloat16().float(), []  # With ties.
        for keeps_scores in (False, True):
            torch.manual_seed(seed)
            tokens, _ = choosing.Chooser(processors, True, keeps_scores).choose(lambda: history, logits, None)
            outcomes.append((tokens.tolist(), torch.rand(1).item()))
        assert outcomes[0] == outcomes[1]


def test_scores_that_are_not_numbers_are_an_error():
    logits, chooser = torch.randn(2, 50), choosing.Chooser(generation.LogitsProcessorList(RULES["top-k"]), True, False)
    logits[1, 7] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        chooser.choose(lambda: logits[:, :0].long(), logits, None)
