"""Numbers the tiles of a kernel's results. Contractions that share their left factor stand side by side."""

from collections.abc import Callable, Sequence

from aicomp.dialects.scalar import holds
from aicomp.passes.gpu.contraction import Contraction
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels.block import Block
from aicomp.symbolic import ZERO, Expr, ceil_divide, unflatten

Corner = tuple[Expr, Expr, Expr]  # The batch, and the first row and column.


class TileWalk:
    def __init__(self, kernel: Kernel, parts: Sequence[Contraction], rows: int, columns: int) -> None:
        self.parts, self.rows, self.columns = parts, rows, columns
        first = parts[0]
        self.widths = [ceil_divide(part.size(part.columns), columns) for part in parts]
        self.shape = (first.size(first.batch), ceil_divide(first.size(first.rows), rows), sum(self.widths, start=ZERO))
        self.count = self.shape[0] * self.shape[1] * self.shape[2]
        # Tiles that run together cover the smaller factor, so the larger one is read from memory once.
        self.is_wide = kernel.measure(self.shape[2]) * columns > kernel.measure(self.shape[1]) * rows

    def visit(self, block: Block, tile: Expr, action: Callable[[Contraction, Corner], None]) -> None:
        """Write the action once for each contraction, to be run if the tile is one of its own."""
        batches, height, width = self.shape
        tile = block.name(tile, self.count)
        if self.is_wide:
            batch, across, down = unflatten(tile, (batches, width, height))
        else:
            batch, down, across = unflatten(tile, self.shape)
        batch, down, across = block.name(batch, batches), block.name(down, height), block.name(across, width)
        for part, count in zip(self.parts, self.widths, strict=True):
            with block.when(holds(across, count - 1 - across)):
                action(part, (batch, down * self.rows, block.name(across, count) * self.columns))
            across -= count
