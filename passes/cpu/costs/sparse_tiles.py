"""The register tiles of a product with pruned weights, and what each would cost."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.symbolic import Expr, expr
from aicomp.target import CpuTarget

# Cycles, as measured with benchmarks/pruning.py.
WEIGHT_RATE = 16.0  # Bytes in each that one core draws from the last cache.
LIST_END = 16.0  # A list's last step is mispredicted.
STARTING = 6000.0  # A kernel of its own, and one for what would have been its epilogue.
COPY, TRANSPOSE = 2.0, 5.0  # For each vector of the input and of the result.
SHARED_LINE = 30.0  # For each line of the result, if threads share its rows.
L1_BYTES = 36 << 10  # A tile's rows stay in the first cache up to this size.
L2_LINE, FAR_LINE = 1.25, 4.0  # For each line of larger ones: up to a third of the L2 cache, and beyond.
MOST_PRODUCTS = 128  # In one step of the loop, to keep the code small.
CHAINS = 8  # Independent sums that keep two multiply-add units busy.


class Tile(NamedTuple):
    """A block of weights by some rows of the input. Vectors of `width` lanes run `along` one of the three."""

    along: str
    width: int
    rows: int
    outputs: int
    inputs: int
    blocks: int = 1  # In each step, with sums of their own.

    def vectors(self, axis: str) -> int:
        return int(getattr(self, axis)) // (self.width if axis == self.along else 1)

    @property
    def band(self) -> int:
        """The outputs that are stored together."""
        return max(self.outputs, self.width) if self.along == "rows" else self.outputs

    @property
    def sums(self) -> int:
        return self.vectors("rows") * self.vectors("outputs")

    @property
    def products(self) -> int:
        return self.sums * self.vectors("inputs")


def part_count(tiles: Expr, threads: int) -> Expr:
    """Into how many tasks the outputs for each tile of rows are cut."""
    if not tiles.is_constant:
        return (threads - 1 + tiles) // tiles
    return expr(1 if tiles.constant >= 8 * threads else threads // math.gcd(tiles.constant, threads))


def _overlapped(*cycles: float) -> float:
    return max(cycles) + 0.2 * (sum(cycles) - max(cycles))


class Product(NamedTuple):
    rows: int
    outputs: int
    inputs: int

    def dense_cycles(self, target: CpuTarget, weight_bytes: int) -> float:
        arithmetic = self.rows * self.outputs * self.inputs / (2 * lane_count(target)) * weight_bytes / 4
        return _overlapped(arithmetic, self.outputs * self.inputs * weight_bytes / WEIGHT_RATE)

    def sparse_cycles(self, tile: Tile, density: float, target: CpuTarget) -> float:
        lists, tiles = math.ceil(self.outputs / tile.outputs), math.ceil(self.rows / tile.rows)
        blocks = density * self.inputs / tile.inputs + (tile.blocks - 1) / 2
        activations = tile.vectors("rows") * tile.vectors("inputs")
        loads = activations + tile.vectors("outputs") * tile.vectors("inputs")
        lines = (
            tile.rows * math.ceil(tile.inputs / 16) if tile.along != "rows" else tile.inputs * max(tile.rows / 16, 1)
        )
        held = tile.rows * self.inputs * 4
        waiting = lines * (0 if held <= L1_BYTES else L2_LINE if held <= target.l2_bytes // 3 else FAR_LINE)
        chain = 4 * tile.vectors("inputs") / tile.blocks
        step = _overlapped(max(tile.products / 2, (loads + 0.5) / 2, 0.7 * chain), waiting) + 0.03 * (loads + chain)
        ending = LIST_END + tile.sums * (tile.blocks + 2 * (tile.along == "inputs"))
        arithmetic = tiles * lists * (blocks * step + ending)
        stored = lists * blocks * (tile.outputs * tile.inputs * 4 + 2)
        streaming = stored / WEIGHT_RATE * (tiles if stored > target.l2_bytes // 2 else 1)
        parts = int(part_count(expr(tiles), target.threads))
        moved = tiles * tile.rows * (parts * self.inputs + self.outputs)
        moving = moved / tile.width * TRANSPOSE if tile.along == "rows" else moved / lane_count(target) * COPY
        moving += SHARED_LINE * (parts > 1) * self.rows * self.outputs / 16
        return _overlapped(arithmetic, streaming) + moving + STARTING


def _tiles(outputs: int, inputs: int, rows: int, target: CpuTarget) -> Iterator[Tile]:
    lanes, most = lane_count(target), target.registers * 3 // 4
    counts = {math.ceil(rows / math.ceil(rows / count)) for count in (1, 2, 4, 6, 8, 12)}
    tiles = [Tile("outputs", min(lanes, outputs), count, outputs, inputs) for count in sorted(counts)]
    tiles += [Tile("inputs", min(lanes, inputs), count, outputs, inputs) for count in sorted(counts) if inputs > 1]
    tiles += [Tile("rows", min(lanes, n), n, outputs, inputs) for n in (4, 8, 16, 32, 64, 128) if rows > 1]
    for tile, blocks in itertools.product(tiles, (1, 2, 4, 8)):
        held = min(tile.vectors("rows"), tile.vectors("outputs"))
        fits = tile.sums * blocks <= most and tile.sums * blocks + held < target.registers
        if fits and tile.products * blocks <= MOST_PRODUCTS and (blocks == 1 or tile.sums * blocks <= CHAINS):
            yield tile._replace(blocks=blocks)


def ranked_tiles(
    product: Product, densities: Mapping[tuple[int, int], float], target: CpuTarget
) -> list[tuple[float, Tile]]:
    """`densities` has the share of the blocks that are not zero, by their outputs and inputs. The best is first."""
    return sorted(
        (product.sparse_cycles(tile, density, target), tile)
        for (outputs, inputs), density in densities.items()
        for tile in _tiles(outputs, inputs, product.rows, target)
        if tile.along != "inputs" or product.outputs % outputs == 0  # Single numbers are stored with no mask.
    )
