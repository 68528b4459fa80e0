"""Compiles a small transformer block, checks it against eager PyTorch and prints the speed-up."""

import statistics
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn

import aicomp


class Block(nn.Module):
    def __init__(self, width: int = 384, heads: int = 6) -> None:
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(self.first_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


def milliseconds(model: nn.Module, x: torch.Tensor) -> float:
    return 1e3 * statistics.median(timeit.repeat(lambda: model(x), number=1, repeat=200))


@torch.no_grad()
def main() -> None:
    model, x = Block().eval(), torch.randn(1, 64, 384)
    fast = aicomp.compile(model, fallback=False)

    start = time.perf_counter()
    result = fast(x)  # The first call compiles.
    print(f"Compiled to {len(aicomp.explain(fast).kernels)} kernels in {time.perf_counter() - start:.1f} s")

    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    print(f"Matches eager PyTorch: the largest difference is {(result - model(x)).abs().max():.1e}")

    before, after = milliseconds(model, x), milliseconds(fast, x)
    print(f"Eager {before:.2f} ms, aicomp {after:.2f} ms: a speed-up of {before / after:.1f}x")


if __name__ == "__main__":
    main()
