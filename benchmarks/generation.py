"""Tokens a second of `generate`, beside eager PyTorch, torch.compile and llama.cpp, at each width of the weights.

llama.cpp needs `llama-bench` on the path and the gguf package; PyTorch's 8 bits need torchao. With `--large`, it
measures the compilation and the peak memory of a model of Llama 3.2 3B's shape instead.
"""

import argparse
import importlib.util
import resource
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_cpp_peer
import torch
import transformers

import aicomp
from aicomp.explaining.ceilings import memory_bandwidth

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = ("aicomp", "eager", "torch.compile", "llama.cpp")
ROUNDS = 3  # The engines take turns, so that a busy moment does not fall on one of them.
BANDWIDTH_ROUNDS = 21
LLAMA_3B = {"vocab_size": 128256, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
LLAMA_3B |= {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}


class Clock(list):
    """A streamer. It hears of the prompt, and then of each token."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def generate(model, prompt, count, **options):
    """The tokens a second of prefill and of decode, and the tokens."""
    options |= {"max_new_tokens": count + 1, "min_new_tokens": count + 1, "do_sample": False, "pad_token_id": 0}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=(clock := Clock()), **options)
    return prompt.numel() / (clock[1] - clock[0]), len(prompt) * count / (clock[-1] - clock[1]), tokens


def load(name, bits):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if bits == 16 else torch.float32
    ).eval()


def make_run(engine, bits, options, folder):
    """A function that gives the two rates, or None if the engine lacks that width."""
    model = load(options.model, bits)
    prompt = torch.randint(100, 20000, (options.batch, options.prompt), generator=torch.Generator().manual_seed(0))
    if engine == "llama.cpp":
        if not (shutil.which("llama-bench") and model.config.model_type == "llama" and options.batch == 1):
            return None
        llama_cpp_peer.write(model, bits, path := Path(folder, f"{bits}.gguf"))
        return partial(llama_cpp_peer.rates, path, options.prompt, options.tokens)
    if engine == "aicomp":
        model = aicomp.compile(model, fallback=False, weights=f"int{bits}" if bits < 16 else None)
    elif bits == 8 and importlib.util.find_spec("torchao"):
        from torchao import quantization

        quantization.quantize_(model.bfloat16(), quantization.Int8WeightOnlyConfig())
    elif bits < 16:
        return None
    run = partial(generate, model, prompt, options.tokens)
    if engine == "torch.compile":  # As transformers recommends.
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, dynamic=False)
        run = partial(run, cache_implementation="static")
    run()
    return run


def report(bits, runs, options):
    rounds = [{engine: run() for engine, run in runs.items()} for _ in range(ROUNDS)]
    rates = {engine: [statistics.median(r[engine][part] for r in rounds) for part in (0, 1)] for engine in runs}
    for engine, (prefill, decode) in rates.items():
        print(f"{bits:2} bits  {engine:14} prefill {prefill:7.0f}  decode {decode:6.1f} tokens/s", flush=True)
    if bits == 32 and {"aicomp", "eager"} <= runs.keys():
        print(f"         aicomp gives eager's tokens: {torch.equal(rounds[0]['aicomp'][2], rounds[0]['eager'][2])}")
    if bits == 32 and "aicomp" in runs:
        size = sum(weight.nbytes for weight in load(options.model, bits).parameters())
        measure = memory_bandwidth.__wrapped__  # It drifts on a shared machine, so it is measured beside each run.
        shares = [size * runs["aicomp"]()[1] / options.batch / measure() for _ in range(BANDWIDTH_ROUNDS)]
        print(f"         aicomp reads the weights at {statistics.median(shares):.0%} of the memory's bandwidth")


def build_large():
    """Drawing three billion numbers would take longer than all the rest, so the weights repeat."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_3B)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    numbers = torch.randn(1_000_003).mul(0.02).bfloat16()
    for weight in model.requires_grad_(False).parameters():
        for piece in weight.view(-1).split(len(numbers)):
            piece.copy_(numbers[: len(piece)] if weight.dim() > 1 else 1)
    return model.eval()


def report_large(options):
    """Eager goes first, since a process's peak only grows."""
    model, prompt = build_large(), torch.randint(100, 20000, (options.batch, options.prompt))
    for engine, runner in (("eager", model), ("aicomp", aicomp.compile(model, fallback=False))):
        generate(runner, prompt, 1)
        prefill, decode, _ = generate(runner, prompt, options.tokens)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{engine:7} prefill {prefill:6.1f}  decode {decode:5.1f} tokens/s, peak {peak:.2f} GB", flush=True)
    print(f"compiled in {sum(item.seconds for item in aicomp.explain(runner).history):.1f} s")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bits", type=int, nargs="+", choices=(32, 16, 8, 4), default=(32, 16, 8, 4))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128, help="its number of tokens")
    parser.add_argument("--tokens", type=int, default=64, help="how many to decode")
    parser.add_argument("--large", action="store_true")
    return parser.parse_args(arguments)


def main():
    options = parse()
    if options.large:
        return report_large(options)
    for bits in options.bits:
        with tempfile.TemporaryDirectory() as folder:
            runs = {engine: make_run(engine, bits, options, folder) for engine in options.engines}
            report(bits, {engine: run for engine, run in runs.items() if run}, options)


if __name__ == "__main__":
    main()
