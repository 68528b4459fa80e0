"""The worst rounding errors of convolutions, on inputs and filters that are made to slip past Winograd's test."""

import argparse
import random
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import aicomp

LAYERS = [(64, 3, (28, 28)), (256, 3, (20, 20)), (64, 5, (24, 24)), (64, 7, (400,)), (64, 11, (400,))]
NUMBERS = {"random": lambda x: x.normal_(), "nearly equal": lambda x: x.uniform_(1, 1.1), "equal": lambda x: x.fill_(1)}
SCALES = "its own terms", "the filter's largest terms within 3 pixels"
ENGINES = "eager", "default", "winograd"


def distort(layer: nn.Module, x: torch.Tensor, fill, chance: random.Random) -> None:
    """Makes some channels loud in part of the image, and some filters nearly deaf to them at some taps."""

    def part(sizes: torch.Size, step: int) -> list[slice]:
        if chance.random() < 0.5:  # A single tap, or one pixel of each window.
            return [slice(chance.randrange(step), None, step) for _ in sizes]
        cuts = [chance.randrange(1, size) for size in sizes]
        return [chance.choice([slice(None), slice(cut), slice(cut, None)]) for cut in cuts]

    weight, bias, window = fill(layer.weight), layer.bias.normal_(), layer.kernel_size[0]
    filters, channels = chance.choice([1, 1, 8, 64]), chance.choice([1, 1, 2, 8, 32, 64])
    weight[:filters, :channels, *part(weight.shape[2:], window)] *= chance.choice(
        [0, *[10 ** chance.uniform(-5, 0)] * 3]
    )
    fill(x).clamp_(min=chance.choice([0, -10]))
    x[:, :channels, *part(x.shape[2:], window)] *= 10 ** chance.uniform(1, 7)
    x /= x.abs().max()
    bias *= chance.choice([0, 10 ** chance.uniform(-6, 0)])


def worst_errors(layer: nn.Module, x: torch.Tensor, results: list[torch.Tensor]) -> list[list[float]]:
    """Of each result, over each of the SCALES."""
    rank, wide = x.dim() - 2, [tensor.double() for tensor in (x, layer.weight, layer.bias)]
    convolve = partial(getattr(F, f"conv{rank}d"), padding=layer.padding)
    terms = convolve(*map(torch.abs, wide))
    scales = torch.stack([terms, getattr(F, f"max_pool{rank}d")(terms, 7, 1, 3)])
    errors = (torch.stack(results) - convolve(*wide)).abs()
    return (errors[:, None] / scales).nan_to_num(0).flatten(2).amax(2).tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1200, help="for each layer and kind of numbers")
    cases, chance, found = parser.parse_args().cases, random.Random(0), defaultdict(list)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Each call then faces the test, however many have failed it.
    for channels, window, sizes in LAYERS:
        layer, x = (
            getattr(nn, f"Conv{len(sizes)}d")(channels, 64, window, padding=window // 2),
            torch.empty(1, channels, *sizes),
        )
        engines = layer, aicomp.compile(layer), aicomp.compile(layer, winograd=True)
        for kind in [*NUMBERS] * cases:
            distort(layer, x, NUMBERS[kind], chance)
            found[kind].append(worst_errors(layer, x, [engine(x) for engine in engines]))
    for kind, rows in found.items():
        print(f"The worst error of a result in {len(rows)} cases of {kind} numbers, over:")
        for name, errors in zip(SCALES, torch.tensor(rows).permute(2, 1, 0), strict=True):
            cells = [f"{engine} {own.max():.0e}" for engine, own in zip(ENGINES, errors, strict=True)]
            print(f"  {name}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
