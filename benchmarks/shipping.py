"""ONNX files and saved models, beside ONNX Runtime.

onnx      each workload as `torch.onnx.export` writes it, and the ONNX file of Xenova/all-MiniLM-L6-v2 (a download)
large     a Llama of over 2 GB, with external weights
startup   a saved model in a new process: the time to its first result, and of a call beside the JIT's
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import workloads
from measure import build

import aicomp
from aicomp.differences import relative_error, tensors_in
from aicomp.tools import engines, racing

SENTENCES = "Xenova/all-MiniLM-L6-v2"
# What a new process runs. Its clock starts before the imports, since a user waits for those too.
STARTUP = """
import sys, time
start = time.perf_counter()
import numpy
{load}
x = numpy.load(sys.argv[2])
run(x)
first = time.perf_counter() - start
from aicomp.timing import median_seconds
print([first, median_seconds(lambda: run(x))])
"""
LOADERS = {
    "saved": "import aicomp; run = aicomp.load(sys.argv[1], threads={threads})",
    "onnxruntime": """import onnxruntime as ort; ort.disable_telemetry_events()
options = ort.SessionOptions(); options.intra_op_num_threads = {threads}
session = ort.InferenceSession(sys.argv[1], options); name = session.get_inputs()[0].name
run = lambda x: session.run(None, {{name: x}})""",
}


def large_llama():
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 10, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    model = workloads.FirstOutput("LlamaForCausalLM", "LlamaConfig", use_cache=False, **shape, **heads)
    return model.eval(), workloads.tokens(1, 16)


def exported(name, folder):
    """The file and its inputs. They are kept in the folder, since exporting takes longer than all the rest."""
    path, inputs_path = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not inputs_path.exists():
        model, inputs = large_llama() if name == "large_llama" else build(name)
        torch.onnx.export(model, inputs, path, verbose=False, external_data=name == "large_llama")
        np.savez(inputs_path, *inputs)
    return path, tuple(map(torch.from_numpy, np.load(inputs_path).values()))


def sentence_model(file, batch, length):
    from huggingface_hub import hf_hub_download

    (ids,), mask = workloads.tokens(batch, length), torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return hf_hub_download(SENTENCES, f"onnx/{file}.onnx"), (ids, mask.long(), torch.zeros_like(ids))


def compare(name, path, inputs):
    """Both are given NumPy arrays."""
    ours = engines.compiled(path, [x.numpy() for x in inputs], fallback=False)
    runs = [ours, engines.onnxruntime(path, inputs)]
    error = max(map(relative_error, *(tensors_in(run()) for run in runs)))
    rounds = [[racing.block_median_ms(run, bool) for run in runs] for _ in range(3)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {own:.3g} | {peer:.3g} | {peer / own:.2f} | {error:.0e} |", flush=True)


def in_new_process(engine, path, inputs_path):
    script = STARTUP.format(load=LOADERS[engine].format(threads=torch.get_num_threads()))
    return json.loads(subprocess.check_output([sys.executable, "-c", script, path, inputs_path]))


def startup(name, folder):
    (model, _), (path, (x,)) = build(name), exported(name, folder)
    fast = aicomp.compile(model, fallback=False)
    fast(x)
    aicomp.save(fast, saved := folder / f"{name}.aicomp")
    np.save(inputs_path := folder / "input.npy", x)
    rounds = [
        [
            *in_new_process("saved", saved, inputs_path),
            *in_new_process("onnxruntime", path, inputs_path),
            racing.block_median_ms(lambda: fast(x), bool) / 1e3,
        ]
        for _ in range(9)
    ]
    first, call, peer_first, peer_call, jit = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{name}, to the first result: saved {first:.0f} ms, ONNX Runtime {peer_first:.0f} ms")
    print(f"{name}, a call: saved {call:.3g} ms, JIT {jit:.3g} ms, ONNX Runtime {peer_call:.3g} ms")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["onnx", "large", "startup"])
    parser.add_argument("names", nargs="*", help="workloads, or 'sentences' for the download")
    parser.add_argument("--folder", type=Path, help="where to keep the exported files between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if options.measure == "startup":
            for name in options.names or ["resnet18"]:
                startup(name, folder)
            return
        print("| Model | aicomp, ms | ONNX Runtime, ms | Speed-up | Relative difference |\n|---|---:|---:|---:|---:|")
        for name in (
            ["large_llama"] if options.measure == "large" else options.names or [*workloads.WORKLOADS, "sentences"]
        ):
            if name == "sentences":
                for file, batch, length in (("model", 1, 32), ("model", 8, 128), ("model_quantized", 1, 32)):
                    compare(f"{SENTENCES}, {file}, {batch} x {length}", *sentence_model(file, batch, length))
            else:
                compare(name, *exported(name, folder))


if __name__ == "__main__":
    main()
