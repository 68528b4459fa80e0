"""The worst rounding errors of convolutions, on inputs and filters that are made to slip past the test of contrast."""

import argparse
import random

import torch
import torch.nn.functional as F
from torch import nn

import aicomp

LAYERS = [(3, (28, 28)), (5, (24, 24)), (7, (400,)), (11, (400,))]


def distort(layer: nn.Module, x: torch.Tensor, chance: random.Random) -> None:
    """Makes some channels loud in part of the image, and some filters nearly deaf to them at some taps."""

    def part(sizes: torch.Size) -> list[slice]:
        cuts = [chance.randrange(1, size) for size in sizes]
        return [chance.choice([slice(None), slice(cut), slice(cut, None)]) for cut in cuts]

    weight, bias = layer.weight.normal_(), layer.bias.normal_()
    filters, channels = chance.choice([1, 1, 8, 64]), chance.choice([1, 1, 2, 8, 32, 64])
    weight[:filters, :channels, *part(weight.shape[2:])] *= chance.choice([0, 1, 10 ** chance.uniform(-6, -1)])
    x.normal_().clamp_(min=chance.choice([0, -10]))
    x[:, :channels, *part(x.shape[2:])] *= 10 ** chance.uniform(1, 7)
    x /= x.abs().max()
    bias *= chance.choice([0, 10 ** chance.uniform(-6, 0)])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1500, help="for each layer")
    cases, chance, rows = parser.parse_args().cases, random.Random(0), []
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Each call then faces the test, however many have failed it.
    for window, sizes in LAYERS:
        rank, x = len(sizes), torch.empty(1, 64, *sizes)
        layer = getattr(nn, f"Conv{rank}d")(64, 64, window, padding=window // 2)
        convolve, pool, fast = getattr(F, f"conv{rank}d"), getattr(F, f"max_pool{rank}d"), aicomp.compile(layer)
        for _ in range(cases):
            distort(layer, x, chance)
            wide = [tensor.double() for tensor in (x, layer.weight, layer.bias)]
            error = (fast(x) - convolve(*wide, padding=window // 2)).abs()
            terms = convolve(*map(torch.square, wide), padding=window // 2).sqrt()
            scales = terms, pool(terms, 7, 1, 3), terms.square().mean(1, keepdim=True).sqrt()
            rows.append([float((error / scale).nan_to_num(0).max()) for scale in scales])
    print("The worst error in each case, over the root sum of squares of the terms of:")
    names = "the result itself", "the filter's largest result within 3 pixels", "the pixel's average result"
    for name, errors in zip(names, torch.tensor(rows).T, strict=True):
        print(f"  {name}: at most {errors.max():.0e}, and over 1e-3 in {int((errors > 1e-3).sum())} of {len(rows)}")


if __name__ == "__main__":
    main()
