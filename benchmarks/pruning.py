"""How much faster a linear layer is with most of its blocks zero than the dense one, as a Markdown table."""

import argparse

import torch
from measure import median_seconds
from torch import nn

import aicomp

BLOCKS = ((1, 1), (1, 4), (4, 1), (4, 4), (1, 16), (16, 1), (8, 8), (32, 32))  # Outputs by inputs.
ROUNDS = 3  # The best median of these counts.


def pruned(size, block, zeros):
    layer, grid = nn.Linear(size, size).eval(), [-(-size // side) for side in block]
    is_kept = torch.randperm(grid[0] * grid[1]).view(grid) >= zeros * grid[0] * grid[1]
    layer.weight *= is_kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:size, :size]
    return layer


def speedups(size, rows, zeros):
    x = torch.randn(rows, size)
    layers = [nn.Linear(size, size).eval(), *(pruned(size, block, zeros) for block in BLOCKS)]
    compiled = [aicomp.compile(layer, fallback=False) for layer in layers]
    for fast, layer in zip(compiled, layers, strict=True):
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
    rounds = [[median_seconds(lambda fast=fast: fast(x), 0.04) for fast in compiled] for _ in range(ROUNDS)]
    dense, *others = map(min, zip(*rounds, strict=True))
    return f"| {rows} | {dense * 1e6:.0f} µs | " + " | ".join(f"{dense / seconds:.1f}" for seconds in others) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="the layer's inputs, and its outputs")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--zeros", type=float, default=0.9)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print("| Rows | Dense | " + " | ".join(f"{down}x{across}" for down, across in BLOCKS) + " |")
    print("|---" * (len(BLOCKS) + 2) + "|")
    with torch.no_grad():
        for rows in arguments.rows:
            print(speedups(arguments.size, rows, arguments.zeros), flush=True)
