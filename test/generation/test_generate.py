"""`generate` on compiled transformers models gives what it gives on the models themselves."""

import copy
from functools import cache

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import aicomp
from aicomp.generation import room

SIZES = {"vocab_size": 120, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
           {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()}  # fmt: skip
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "sliding": ("MistralForCausalLM", DECODER | {"sliding_window": 9, "num_hidden_layers": 1}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 120, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0, "initializer_factor": 3.0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER
        | {"vocab_size": 120, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.4}
        | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}


@cache
def pair(name):
    """The compiled model, which the tests share, and the model."""
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings, **TOKENS)).eval()
    return aicomp.compile(model, fallback=False), model


def ids(batch, length):
    return torch.randint(3, 120, (batch, length))


def both(name, inputs, make_options=dict, **options):
    results = []
    for model in pair(name):
        torch.manual_seed(1)
        results.append(model.generate(inputs, **{"max_new_tokens": 10, **options, **make_options()}))
    return results


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def compilations(name="llama"):
    return aicomp.explain(pair(name)[0]).compilations


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_no_length_compiles_again(name):
    options = {"min_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    counts = []
    for length in (5, 3, 7):
        ours, theirs = both(name, torch.randn(1, 8, 40) if name == "whisper" else ids(1, length), **options)
        assert torch.equal(ours.sequences, theirs.sequences)
        close(ours.logits, theirs.logits)
        counts.append(compilations(name))
    assert len(set(counts)) == 1
    assert any("slice_scatter" in str(kernel.operations) for kernel in aicomp.explain(pair(name)[0]).kernels)


@pytest.mark.slow
def test_a_padded_batch_whose_sequences_end_apart():
    prompts = ids(3, 6)
    mask = (torch.arange(6) >= torch.tensor([[0], [2], [4]])).long()
    free = pair("llama")[1].generate(prompts, attention_mask=mask, max_new_tokens=10)
    ours, theirs = both("llama", prompts, attention_mask=mask, eos_token_id=[int(free[0, 8]), int(free[1, 11])])
    assert torch.equal(ours, theirs) and theirs[0, -1] == 0


class Streamer:
    def __init__(self, seen):
        self.put, self.end = lambda tokens: seen.append(tokens.tolist()), lambda: seen.append("end")


@pytest.mark.slow
def test_streamers_processors_and_criteria_see_the_same():
    logs = []

    def options():
        logs.append(seen := [])

        def process(tokens, scores):
            seen.append(tokens.tolist())
            return scores.roll(1, -1)

        def stop(tokens, scores, **_):
            return torch.tensor([tokens.shape[1] > 9])

        return {"streamer": Streamer(seen), "logits_processor": [process], "stopping_criteria": [stop]}

    ours, theirs = both("llama", ids(1, 4), options)
    assert torch.equal(ours, theirs) and logs[0] == logs[1] and ours.shape[1] == 10


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 2, "attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1]])},
    ],
    ids=["sampling", "penalties", "beams"],
)
@pytest.mark.sampled(4)
def test_ways_to_choose_tokens(options):
    ours, theirs = both("llama", ids(1, 3).repeat(1, 2), output_scores=True, return_dict_in_generate=True, **options)
    assert type(ours) is type(theirs) and torch.equal(ours.sequences, theirs.sequences)
    close(ours.scores, theirs.scores)
    close(contents(ours.past_key_values), contents(theirs.past_key_values))


def test_sampling_without_scores():
    assert torch.equal(*both("llama", ids(1, 4), do_sample=True, temperature=2.0, top_p=0.95))


def test_an_early_end_is_put_off():
    prompt = ids(1, 4)
    end = int(pair("llama")[1].generate(prompt, max_new_tokens=10)[0, 7])
    ours, theirs = both("llama", prompt, eos_token_id=end, min_new_tokens=6)
    assert torch.equal(ours, theirs) and ours[0, 7] != end


@pytest.mark.slow
def test_a_conversation_keeps_its_cache():
    turns, results = [ids(1, 4), ids(1, 5), ids(1, 2)], []
    for model in pair("llama"):
        past, tokens, earlier = DynamicCache(), turns[0][:, :0], []
        for turn in turns:
            tokens = model.generate(torch.cat([tokens, turn], 1), past_key_values=past, max_new_tokens=4)
            earlier.append(contents(past))
        results.append((tokens, earlier))
        assert model is pair("llama")[1] or len({turn[0][0].data_ptr() for turn in earlier}) == 1
    close(*results)


def test_the_cache_moves_when_it_is_full(monkeypatch):
    monkeypatch.setattr(room, "MOST_SPARE_BYTES", 0)
    monkeypatch.setattr(room, "LEAST_SPARE", 1)
    ours, theirs = both("llama", ids(1, 4), max_new_tokens=30, min_new_tokens=30)
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_a_loop_of_plain_calls_with_branches_and_rollbacks():
    tokens, results, counts = ids(1, 30), [], []
    for model in pair("llama"):
        past, seen = DynamicCache(), []

        def feed(past, position, model=model, seen=seen):
            output = model(tokens[:, position : position + 1].clone(), past_key_values=past, use_cache=True)
            assert output.past_key_values is past
            seen += [output.logits, contents(past)]
            counts.append(compilations())

        model(tokens[:, :4], past_key_values=past, use_cache=True)
        for position in range(4, 9):
            feed(past, position)
        twin = copy.deepcopy(past)
        past.crop(-3)
        for position in range(9, 13):
            feed(past, position)
            feed(twin, position + 10)
        results.append(seen)
    close(*results)
    assert len(set(counts)) == 1


@pytest.mark.slow
def test_a_static_cache_is_updated_in_place():
    fast, model = pair("llama")
    ours, theirs = both("llama", ids(1, 4), lambda: {"past_key_values": StaticCache(model.config, max_cache_len=20)})
    assert torch.equal(ours, theirs)
    assert len(fast._aicomp._variants[-1].recipe.plan.parts[0].program.in_place) >= 4


def test_a_bad_token_leaves_the_cache_as_it_was():
    fast, past = pair("llama")[0], DynamicCache()
    fast(ids(1, 4), past_key_values=past, use_cache=True)
    before = copy.deepcopy(contents(past))
    with pytest.raises(IndexError):
        fast(torch.tensor([[500]]), past_key_values=past, use_cache=True)
    close(contents(past), before)


def test_a_new_model_starts_from_the_disk_cache():
    prompt = ids(1, 5)
    expected, again = (
        pair("llama")[0].generate(prompt, max_new_tokens=4),
        aicomp.compile(copy.deepcopy(pair("llama")[1]), fallback=False),
    )
    assert torch.equal(again.generate(prompt, max_new_tokens=4), expected)
    assert [item.from_cache for item in aicomp.explain(again).history] == [True, True]
