"""Generates with small models of many architectures, in several ways, and compares the logits with eager's.

python test/generation/sweep.py [NAME ...]
"""

import sys
import warnings

import torch
import transformers

import aicomp

SMALL = {"vocab_size": 120, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SMALL | {"num_key_value_heads": 2}
MIXED = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
BART = {"vocab_size": 120, "d_model": 32, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
MODELS = {
    "llama": ("LlamaForCausalLM", GROUPED | {"attn_implementation": "eager"}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 120, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.4}),
    "qwen2": ("Qwen2ForCausalLM", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"head_dim": 16}),
    "gemma3": ("Gemma3ForCausalLM", GROUPED | MIXED),
    "phi3": ("Phi3ForCausalLM", GROUPED),
    "neox": ("GPTNeoXForCausalLM", SMALL),
    "opt": ("OPTForCausalLM", SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("BloomForCausalLM", SMALL),
    "mamba": ("MambaForCausalLM", SMALL),
    "bart": ("BartForConditionalGeneration", BART),
}


def calls(model):
    prompts = torch.randint(3, 120, (3, 6))
    yield "prompt", {"input_ids": prompts[:1]}
    yield "one token", {"input_ids": prompts[:1, :1]}
    yield "padded", {"input_ids": prompts, "attention_mask": (torch.arange(6) >= torch.arange(3)[:, None]).long()}
    yield "embeddings", {"inputs_embeds": model.get_input_embeddings()(prompts[:1])}


@torch.inference_mode()
def check(name):
    torch.manual_seed(0)
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    model = kind(kind.config_class(**settings)).eval()
    fast, is_right = aicomp.compile(model), True
    for call, inputs in calls(model):
        options = inputs | {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (torch.stack(each.generate(**options).logits) for each in (fast, model))
        agrees = ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
        report, is_right = aicomp.explain(fast), is_right and agrees
        counts = f"{report.compilations} compilations, {len(report.fallbacks)} fallbacks"
        print(f"{name:8} {call:11} {'agrees' if agrees else 'DIFFERS'}, {counts}", flush=True)
    return is_right


if __name__ == "__main__":
    warnings.simplefilter("error", aicomp.FallbackWarning)
    transformers.logging.set_verbosity_error()
    sys.exit(not all([check(name) for name in sys.argv[1:] or MODELS]))  # noqa: C419 (all of them run)
