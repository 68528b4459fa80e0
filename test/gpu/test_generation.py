"""The graph that decodes a token lowers to kernels that ptxas accepts, and that give eager's logits."""

import torch
import transformers

import aicomp
from aicomp.target import CudaTarget
from gpu.emulator.device import assemble, emulated


def test_decoding():
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    model, tokens = transformers.LlamaForCausalLM(config).eval().bfloat16(), torch.randint(96, (1, 8))

    def decode(runner):
        past = model(tokens[:, :5], use_cache=True).past_key_values
        return [runner(tokens[:, n : n + 1].clone(), past_key_values=past).logits for n in range(5, 8)]

    with emulated(CudaTarget("sm_90a", 4, ())) as programs:
        logits = decode(aicomp.compile(model, fallback=False))
    torch.testing.assert_close(logits, decode(model), rtol=0.05, atol=0.05)
    assert len(programs) == 1
    assemble(programs[0].code, "sm_90a")
