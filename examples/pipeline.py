"""Runs a model as a pipeline of two processes, neither of which ever holds the other's weights.

    torchrun --standalone --nproc-per-node 2 examples/pipeline.py CHECKPOINT

Without torchrun, it writes a checkpoint and then runs that command.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import aicomp


def build_model():
    blocks = [nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU()) for _ in range(6)]
    return nn.Sequential(*blocks, nn.Linear(256, 10)).eval()


def load_batches():
    generator = torch.Generator().manual_seed(0)
    for _ in range(20):
        yield torch.randn(64, 256, generator=generator)


def run_stage(checkpoint):
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = build_model()
    stage = aicomp.split(model, (torch.empty(64, 256),), checkpoint=checkpoint)
    size = sum(weight.nbytes for weight in stage.weights.values())
    print(f"stage {dist.get_rank()} holds {len(stage.weights)} weights, of {size:,} bytes")

    results = list(stage.stream(load_batches()))  # Only the first stage reads the batches.
    if stage.is_last:
        model.load_state_dict(load_file(checkpoint), assign=True)
        torch.testing.assert_close(results, [model(batch) for batch in load_batches()], rtol=1e-4, atol=1e-4)
        print(f"{len(results)} micro-batches match the whole model")
    dist.destroy_process_group()


def launch():
    with tempfile.TemporaryDirectory() as folder:
        save_file(build_model().state_dict(), checkpoint := Path(folder) / "model.safetensors")
        options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, checkpoint]
        subprocess.run(command, env=os.environ | loopback, check=True)


if __name__ == "__main__":
    run_stage(sys.argv[1]) if "RANK" in os.environ else launch()
