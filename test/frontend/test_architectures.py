"""Small versions of models from `transformers`, called as users call them."""

import copy

import pytest
import torch

import aicomp

transformers = pytest.importorskip("transformers")

LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {**LAYER, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
PATCHES = {**LAYER, "image_size": 32, "patch_size": 8}
WAVES = {**LAYER, "conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
TRANSLATOR = {
    **{"d_model": 32, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 64)]},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1},
}


def text(batch=2, length=9):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def answer():
    return {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def sound():
    return {"input_values": torch.randn(2, 360)}


ARCHITECTURES = {
    "Bert": (TEXT, text),
    "Roberta": (TEXT, text),
    "DebertaV2": ({**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, text),
    "ModernBert": (TEXT, text),
    "GPT2": (TEXT, text),
    "GPTNeoX": (TEXT, text),
    "Llama": (GROUPED, text),
    "Qwen3": (GROUPED, text),
    "Gemma2": (GROUPED, text),
    "T5": ({"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1}, lambda: text() | answer()),
    "Bart": (TRANSLATOR, lambda: text() | answer()),
    "ViT": (PATCHES, image),
    "CLIPVision": (PATCHES, image),
    "Dinov2": ({**PATCHES, "image_size": 64}, image),
    "Swin": ({"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}, image),
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}, image),
    "ResNet": ({"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}, image),
    "Whisper": (
        {**TRANSLATOR, "num_mel_bins": 8, "max_source_positions": 16},
        lambda: {"input_features": torch.randn(2, 8, 32)} | answer(),
    ),
    "Wav2Vec2": (WAVES, sound),
    "Hubert": (WAVES, sound),
}


def build(name, head="Model"):
    config = getattr(transformers, f"{name}Config")(**ARCHITECTURES[name][0])
    return getattr(transformers, name + head)(config).eval()


def tensors(output):
    return {key: value for key, value in output.items() if isinstance(value, torch.Tensor)}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(12)
def test_architecture(same, cold_calls, name):
    """It is all compiled, its second call is warm, and the disk cache has it."""
    model, make_inputs = build(name), ARCHITECTURES[name][1]
    fast, twin = (aicomp.compile(copy.deepcopy(model), fallback=False) for _ in range(2))
    for candidate in (fast, fast, twin):
        inputs = make_inputs()
        actual, expected = candidate(**inputs), model(**inputs)
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        same(tensors(actual), tensors(expected))
    assert len(cold_calls) == 2
    assert aicomp.explain(twin).history[0].from_cache


@pytest.mark.slow
def test_many_shapes_take_three_compilations(same):
    model = build("Bert")
    fast = aicomp.compile(model, fallback=False)
    for shape in [(2, 9), (3, 9), (3, 3), (5, 17), (2, 40), (7, 7)]:
        inputs = text(*shape)
        same(tensors(fast(**inputs)), tensors(model(**inputs)))
    assert aicomp.explain(fast).compilations == 3


@pytest.mark.slow
def test_generate():
    model, prompt = build("Llama", "ForCausalLM"), text(1, 5)["input_ids"]
    fast, options = aicomp.compile(model, fallback=False), {"min_new_tokens": 6, "max_new_tokens": 6}
    assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
    assert aicomp.explain(fast).compilations <= 3
