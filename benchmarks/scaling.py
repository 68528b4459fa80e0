"""How the passes' time grows with the graph, and attention's workspace with the sequence."""

import random
import time

import torch
import torch.nn.functional as F
from mlir import ir

import aicomp
from aicomp import pipeline
from aicomp.dialects import graph
from aicomp.dialects.context import new_context
from aicomp.dialects.function import Port, build_module
from aicomp.dialects.types import tensor
from aicomp.dtypes import DType
from aicomp.target import parse_target


def random_chain(count, inputs):
    """No two stretches of it are alike, so little is gained from equal kernels."""
    rng, (x, weight) = random.Random(count), inputs
    values = [x]
    steps = [
        lambda: graph.matmul(values[-1], weight),
        lambda: graph.softmax(values[-1], 1),
        *[lambda: graph.unary(values[-1], rng.choice(("tanh", "relu", "sigmoid", "neg")))] * 4,
        *[lambda: graph.binary(values[-1], rng.choice(values[-6:]), rng.choice(("add", "mul", "max")))] * 4,
    ]
    while len(values) <= count:
        values.append(rng.choice(steps)())
    return [(values[-1], None)]


def pass_seconds(count):
    square = tensor((64, 64), DType.float32)
    with new_context(), ir.Location.unknown():
        module = build_module([Port(square), Port(square, is_weight=True)], lambda inputs: random_chain(count, inputs))
    start = time.process_time()
    pipeline.lower_module(module, parse_target("cpu"), "linalg")
    return time.process_time() - start


@torch.no_grad()
def attention_workspace(attention, tokens):
    fast = aicomp.compile(attention, fallback=False)
    fast(*torch.randn(3, 1, 8, tokens, 64))
    return aicomp.explain(fast).workspace_bytes


def main():
    for count in (1_000, 10_000):
        print(f"{count:,} ops to the linalg stage: {pass_seconds(count):.1f} s", flush=True)
    forms = {
        "scaled_dot_product_attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        "matmul, softmax, matmul": lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
    }
    for name, attention in forms.items():
        sizes = [f"{attention_workspace(attention, tokens) / 2**20:.2f} MiB at {tokens:,}" for tokens in (512, 5_120)]
        print(f"{name}, 8 heads of 64: {', '.join(sizes)} tokens")


if __name__ == "__main__":
    main()
