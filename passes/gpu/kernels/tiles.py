"""Tiles in shared memory: how a block fills them, and how a warp multiplies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, llvm, nvvm

from aicomp.dialects import scalar
from aicomp.dialects.nest import loads_in
from aicomp.dialects.scalar import TRUE, Scalar
from aicomp.dialects.types import element_type
from aicomp.dtypes import DType
from aicomp.passes.gpu.contraction import as_load
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.fragments import shuffled
from aicomp.passes.gpu.kernels.thread import (
    ACCESS_BYTES,
    WARP,
    at_lane,
    inside,
    integer,
    is_run,
    lane,
    lane_of,
    value_type,
    without_lane,
)
from aicomp.symbolic import ZERO, Expr, Size, Variable, ceil_divide, expr

INSTRUCTION_BYTES = 32  # A matrix instruction sums over this much of each row.
Source = Callable[[Expr, Expr], Scalar]


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    dtype: DType
    start: Expr = ZERO

    @property
    def width(self) -> int:
        return ACCESS_BYTES // self.dtype.bytes

    @property
    def pitch(self) -> int:
        """An odd number of 16-byte chunks, so that eight rows meet no bank twice."""
        return (self.columns // self.width | 1) * ACCESS_BYTES

    @property
    def bytes(self) -> int:
        return self.rows * self.pitch

    def placed(self, start: Size) -> Tile:
        return Tile(self.rows, self.columns, self.dtype, expr(start))

    def at(self, row: Size, column: Size) -> Expr:
        return self.start + row * self.pitch + column * self.dtype.bytes


def _probe(source: Source, limits: tuple[Expr, Expr], width: int) -> Scalar:
    """Any vector of the source."""
    row, chunk = Variable("p", 0, limits[0]), Variable("p", 1, ceil_divide(limits[1], width))
    return source(row.expr, chunk.expr * width + lane(width))


def is_copyable(buffers: Callable[[Scalar], Expr], source: Source, limits: tuple[Expr, Expr], width: int) -> bool:
    """Whether each vector of the source is 16 aligned bytes of memory, or zeros. `buffers` gives a load's offset."""
    if not (found := as_load(_probe(source, limits, width))) or found[0].args:
        return False
    margins = [node.data for node in scalar.walk(found[1]) if node.op == "holds"]
    is_uniform = not any(map(lane_of, map(without_lane, margins))) and not any(map(lane_of, loads_in(found[1])))
    return is_uniform and is_run(buffers(found[0]), width)


def fill(
    block: Block, tile: Tile, source: Source, corner: tuple[Expr, Expr], limits: tuple[Expr, Expr], run: int = 2
) -> Callable[[], None]:
    """Start to bring in the part of `source(row, column)` from the corner on, with zeros past the limits.

    Plain memory is copied asynchronously. Anything else is computed, and stored by the function that this returns.
    """

    def offset(load: Scalar) -> Expr:
        return block.buffers[load.data.operand].at(load.data.index)

    width, chunks = tile.width, tile.columns // tile.width
    is_direct = is_copyable(offset, source, limits, width)
    offsets = map(offset, loads_in(_probe(source, limits, width)))
    along_rows = not any(lane_of(each) and not lane_of(each - lane(width)) for each in offsets)
    pending = []
    for first in range(0, tile.rows * chunks, block.threads):
        item = block.id + first
        down, chunk = (item % tile.rows, item // tile.rows) if along_rows else (item // chunks, item % chunks)
        exists = inside((item, tile.rows * chunks))
        row, column = corner[0] + down, corner[1] + chunk * width + lane(width)
        place = block.shared(tile.at(shuffled(down, run), chunk * width))
        if is_direct and (found := as_load(source(row, column))):
            mask = found[1] & inside((row, limits[0]), (at_lane(column, 0), limits[1]))
            with block.when(exists):
                _copy(block, place, found[0], mask, (limits[1] - at_lane(column, 0)) * tile.dtype.bytes)
        else:
            element = scalar.guard(inside((row, limits[0]), (column, limits[1])), source(row, column), 0)
            block.value(element)
            pending.append((exists, place, element))

    def finish() -> None:
        for exists, place, element in pending:
            with block.when(exists):
                block.write(place, element, width)

    return finish


def _copy(block: Block, place: ir.Value, load: Scalar, mask: Scalar, remaining: Expr) -> None:
    slot, size = load.data.operand, integer(ACCESS_BYTES)
    address = block.address(slot, at_lane(block.buffers[slot].at(load.data.index), 0))
    if remaining % ACCESS_BYTES:
        size = arith.minui(size, block.word(remaining))
    if mask is not TRUE:
        address = arith.select(block.value(mask), address, block.address(slot, ZERO))
        size = arith.select(block.value(mask), size, integer(0))
    nvvm.cp_async_shared_global(place, address, ACCESS_BYTES, nvvm.LoadCacheModifierKind.CG, cp_size=size)


def commit_copies() -> None:
    nvvm.cp_async_commit_group()


def await_copies(block: Block, unfinished: int) -> None:
    """Until all but that many of the latest commits are there for the whole block to read."""
    nvvm.cp_async_wait_group(unfinished)
    block.barrier()


def _load_matrices(block: Block, offset: Expr, dtype: DType, is_transposed: bool = False) -> list[ir.Value]:
    """Four matrices of eight 16-byte rows. Each thread gives the address of one row."""
    word = element_type(DType.int32)
    layout = nvvm.MMALayout.col if is_transposed else nvvm.MMALayout.row
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    type = llvm.StructType.get_literal([word] * 4)
    loaded = nvvm.ldmatrix(type, block.shared(offset), 4, layout, shape, nvvm.LdStMatrixEltType.B16)
    words = [llvm.extractvalue(word, loaded, [number]) for number in range(4)]
    if dtype == DType.float32:
        floats = [arith.bitcast(element_type(dtype), value) for value in words]
        return [nvvm.convert_float_to_tf32(word, value, rnd=nvvm.FPRoundingMode.RNA) for value in floats]
    return words


def left_fragment(block: Block, tile: Tile, row: Size, column: Size) -> list[ir.Value]:
    """Sixteen rows, as deep as one instruction."""
    return _load_matrices(block, tile.at(row + block.id % 16, column + block.id % WARP // 16 * tile.width), tile.dtype)


def right_fragments(block: Block, tile: Tile, row: Size, column: Size) -> list[list[ir.Value]]:
    """Two times eight rows, as deep as one instruction."""
    down, right = block.id % WARP // 16 * 8 + block.id % 8, block.id // 8 % 2 * tile.width
    words = _load_matrices(block, tile.at(row + down, column + right), tile.dtype)
    return [words[:2], words[2:]]


def transposed_fragments(block: Block, tile: Tile, row: Size, column: Size) -> list[list[ir.Value]]:
    """`right_fragments` of a tile of 16-bit floats whose rows are what is summed over."""
    words = _load_matrices(block, tile.at(row + block.id % 16, column + block.id % WARP // 16 * 8), tile.dtype, True)
    return [words[:2], words[2:]]


_MATRIX_TYPES = {
    DType.bfloat16: nvvm.MMATypes.bf16,
    DType.float16: nvvm.MMATypes.f16,
    DType.float32: nvvm.MMATypes.tf32,
}


def multiply_add(
    block: Block, dtype: DType, left: Sequence[ir.Value], right: Sequence[ir.Value], totals: Sequence[Scalar]
) -> list[Scalar]:
    """One `mma.sync`: the four accumulators of a 16 x 8 piece."""
    if dtype == DType.float16:
        left, right = ([llvm.bitcast(value_type(dtype, 2), word) for word in words] for words in (left, right))
    single, kind = element_type(DType.float32), _MATRIX_TYPES[dtype]
    result = nvvm.mma_sync(
        llvm.StructType.get_literal([single] * 4),
        ir.Attribute.parse(f"#nvvm.shape<m = 16, n = 8, k = {INSTRUCTION_BYTES // dtype.bytes}>"),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        left,
        right,
        [block.value(total) for total in totals],
        multiplicand_a_ptx_type=kind,
        multiplicand_b_ptx_type=kind,
    )
    return [block.hold(llvm.extractvalue(single, result, [number]), DType.float32) for number in range(4)]
