"""Times llama.cpp on a Llama from transformers. The file serves for that alone: it has no tokenizer."""

import json
import subprocess

import torch

FORMATS = {32: "F32", 16: "BF16", 8: "Q8_0", 4: "Q4_0"}


def write(model, bits, path):
    """Every matrix has that width, the embedding too."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType[FORMATS[bits if weight.dim() > 1 else 32]]
        data = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(path, prompt, tokens):
    """Tokens a second for the prompt, and for those after it. Nothing is spent on choosing them."""

    def rate(*options):
        command = ["llama-bench", "-m", path, "-t", torch.get_num_threads(), "-r", 1, "-o", "json", *options]
        return json.loads(subprocess.run([*map(str, command)], capture_output=True, check=True).stdout)[0]["avg_ts"]

    return rate("-p", prompt, "-n", 0), rate("-p", 0, "-n", tokens, "-d", prompt)
