"""What each process of a test does."""

import contextlib
import copy
import gc
import itertools
import os
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import aicomp
from aicomp.runtime.cpu import record_kernels

DIED = 7


def run(scenario, rank, count, folder):
    os.environ["AICOMP_CACHE_DIR"] = str(folder / "cache")
    warnings.simplefilter("error", aicomp.FallbackWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=count)
    torch.manual_seed(0)
    scenario(rank, folder)
    os._exit(0)  # Taking the groups down in order would wait for a process that has died.


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def blocks(width):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True)) for _ in range(3)])


def train_beside(shard, whole, rank, width):
    optimisers = [torch.optim.SGD(model.parameters(), 1) for model in (shard, whole)]
    for _ in range(3):
        x = torch.randn(6, width)
        for optimiser, loss in zip(optimisers, (shard(x.chunk(2)[rank]), whole(x)), strict=True):
            optimiser.zero_grad()
            loss.square().mean().backward()
            optimiser.step()


def data_parallel_overlaps_backward(rank, _):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    fast, whole, kernels, started = aicomp.compile(blocks(600), fallback=False), blocks(600), [], []
    shard = nn.parallel.DistributedDataParallel(fast, bucket_cap_mb=1)

    def note(state, bucket):
        started.append(len(kernels))
        return allreduce_hook(state, bucket)

    shard.register_comm_hook(None, note)
    train_beside(shard, whole, rank, 600)
    same(fast.state_dict(), whole.state_dict())
    loss = shard(torch.randn(3, 600)).sum()
    started.clear()
    with record_kernels() as kernels:  # noqa: F811 (the hook reads it)
        loss.backward()
    assert 0 < started[0] < started[1] < len(kernels)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(nn.Linear(600, 600), nn.Dropout(), *blocks(600)), []

    def forward(self, x, labels):
        self.calls.append("start")
        loss = nn.functional.cross_entropy(self.layers(x), labels)
        self.calls.append("end")
        return loss


def data_parallel_fails_as_in_eager(*_):
    """The last of several graphs fails, after the first has drawn random numbers."""
    model, x, outcomes = Counting(), torch.randn(2, 600), []
    for module in (aicomp.compile(copy.deepcopy(model)), model):
        torch.manual_seed(0)
        shard = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1)
        shard(x, torch.tensor([1, 2])).backward()
        assert module is model or aicomp.explain(module).compilations > 1
        with pytest.raises(IndexError):
            shard(x, torch.tensor([1, 999]))
        outcomes.append((module.calls, torch.rand(1).item()))
    assert outcomes[0] == outcomes[1]


def fully_sharded(rank, _):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, whole, kernels, started = init_device_mesh("cpu", (2,)), blocks(16), [], []
    shard = nn.Sequential(*[fully_shard(aicomp.compile(block), mesh=mesh) for block in blocks(16)])
    train_beside(fully_shard(shard, mesh=mesh), whole, rank, 16)
    same([weight.full_tensor() for weight in shard.parameters()], list(whole.parameters()))
    for block in shard:
        block.set_all_reduce_hook(lambda _: started.append(len(kernels)))
    loss = shard(torch.randn(3, 16)).sum()
    with record_kernels() as kernels:  # noqa: F811 (the hook reads it)
        loss.backward()
    assert 0 < started[0] < started[1] < len(kernels)


def llama_in_two_stages(rank, _):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(use_cache=False, tie_word_embeddings=True, **sizes, **heads)).eval()
    tokens = torch.randint(50, (5, 6))
    with torch.no_grad():
        expected = model(tokens).logits
    stage = aicomp.split(model, (tokens[:2],))
    other = f"model.layers.{1 - rank}.mlp.up_proj.weight"
    assert other not in stage.weights
    assert {"model.embed_tokens.weight", f"model.layers.{rank}.mlp.up_proj.weight"} <= stage.weights.keys()
    memory = weakref.ref(model.get_parameter(other).untyped_storage())
    del model
    gc.collect()
    assert memory() is None
    result = stage(tokens) if stage.is_first else stage().logits
    same(result, expected if stage.is_last else None)


def stages_of_different_kinds(rank, folder):
    """The second runs CUDA code, in the emulator."""
    from aicomp.target import CudaTarget
    from gpu.emulator.device import emulated

    whole, x, path = blocks(16), torch.randn(4, 16), folder / f"weights {rank}.safetensors"
    save_file(whole.state_dict(), path)
    with torch.device("meta"):
        model = blocks(16)
    with pytest.raises(ValueError, match="has no value: it is on the meta device"):
        aicomp.split(model, (x,))
    with pytest.raises(aicomp.CompileError, match="3,264 bytes of weights cannot be cut"):
        aicomp.split(model, (x,), memory=1100)
    with emulated(CudaTarget("sm_80")) if rank else contextlib.nullcontext():
        stage = aicomp.split(model, (x,), checkpoint=path, memory=None if rank else 1100)
        same(stage(x), whole(x) if rank else None)
    assert sorted(stage.weights)[-1] == f"{2 * rank}.0.weight"


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(9, 256), blocks(256)

    def forward(self, ids, scale):
        return {"y": (self.blocks(x := self.table(ids)) + x).gather(1, (scale * 30).long()), "count": 2}


def errors_and_a_death(rank, _):
    model, ids, scale = Skipping(), torch.randint(9, (4,)), torch.rand(4, 1)
    with pytest.raises(ValueError, match="different models"):
        aicomp.split(model, (ids[: rank + 1], scale[: rank + 1]))
    stage = aicomp.split(model, (ids, scale), memory=300_000)
    expected = model(ids, scale) if stage.is_last else None

    with pytest.raises(aicomp.StageError if rank else IndexError, match="index out of range"):
        list(stage.stream([(ids, scale), (ids + 9, scale)]))
    with pytest.raises(aicomp.StageError if rank else ValueError, match="takes samples of"):
        stage(ids, scale.double())
    with pytest.raises(aicomp.StageError if rank < 2 else IndexError, match="index out of range"):
        list(stage.stream(itertools.repeat((ids, scale * 0 + 9))))  # The last stage fails, and the stream is endless.
    for number, result in enumerate(stage.stream(itertools.repeat((ids, scale)))):
        same(result, expected)
        if stage.is_last and number == 5:
            break

    with pytest.raises(aicomp.StageError, match="stage 2 has stopped answering"):
        for _ in stage.stream(itertools.repeat((ids, scale))):
            if stage.is_last:
                os._exit(DIED)
