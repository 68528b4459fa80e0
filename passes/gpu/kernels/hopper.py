"""Hopper's own instructions: transaction barriers, the copy engine, `wgmma` and clusters."""

from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, nvvm

from aicomp.dialects.body import constant_value
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import element_type
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.thread import CLUSTER, WARP, integer, pin, pointer_type
from aicomp.passes.gpu.kernels.tiles import INSTRUCTION_BYTES
from aicomp.passes.gpu.tensor_maps import ROW_BYTES, Copy, Image, Matrix
from aicomp.symbolic import Expr

GROUP_WARPS, GROUP_ROWS = 4, 64
GROUP_THREADS = GROUP_WARPS * WARP
BARRIER_BYTES = 8
SWIZZLE_BYTES = 8 * ROW_BYTES  # The swizzle repeats every eight rows, and a tile must begin where it does.
_PATIENCE = 10_000_000  # Nanoseconds that a wait may sleep before it tries again.
_TYPES = {DType.bfloat16: nvvm.WGMMATypes.bf16, DType.float16: nvvm.WGMMATypes.f16, DType.float32: nvvm.WGMMATypes.tf32}


def elect(block: Block) -> Scalar:
    """True in one thread of the warp."""
    return block.hold(nvvm.elect_sync(element_type(DType.bool)), DType.bool)


def init_barrier(barrier: ir.Value, arrivals: int) -> None:
    nvvm.mbarrier_init(barrier, integer(arrivals))


def arrive(barrier: ir.Value) -> None:
    nvvm.MBarrierArriveOp(None, barrier)


def expect_bytes(barrier: ir.Value, count: int) -> None:
    """Arrive, but keep the phase open until copies have brought that many bytes."""
    nvvm.MBarrierArriveExpectTxOp(None, barrier, integer(count))


def wait(block: Block, barrier: ir.Value, phase: Expr) -> None:
    nvvm.mbarrier_try_wait_parity(barrier, block.word(phase % 2), integer(_PATIENCE))


def cluster_barrier() -> None:
    nvvm.cluster_arrive()
    nvvm.cluster_wait()


def in_block(pointer: ir.Value, rank: int) -> ir.Value:
    """The same place in the shared memory of another block of the cluster."""
    return nvvm.mapa(pointer_type(CLUSTER), pointer, integer(rank))


def tensor_map(block: Block, description: dict[str, Any]) -> ir.Value:
    return block.parameter(pointer_type(0), tensor_map=description)


def prefetch(tensor_map: ir.Value) -> None:
    nvvm.prefetch(tensor_map, tensormap=True)


def copy(block: Block, tensor_map: ir.Value, box: Copy, tile: Expr, barrier: ir.Value) -> None:
    nvvm.cp_async_bulk_tensor_shared_cluster_global(
        llvm.addrspacecast(pointer_type(CLUSTER), block.shared(tile + box.start)),
        tensor_map,
        [block.word(coordinate) for coordinate in box.coordinates],
        barrier,
        [arith.trunci(element_type(DType.int16), block.word(position)) for position in box.window],
        mode=nvvm.TMALoadMode.IM2COL if box.window else nvvm.TMALoadMode.TILE,
    )


def zeros(columns: int) -> ir.Value:
    """The accumulators of one instruction.

    They are pinned here and in `registers`. LLVM does not know that `wgmma` is asynchronous, and would move copies of
    them across its fence and wait; ptxas then runs every `wgmma` to its end before the next.
    """
    single = element_type(DType.float32)
    band, zero = llvm.mlir_poison(llvm.StructType.get_literal([single] * (columns // 2))), constant_value(0.0, single)
    for number in range(columns // 2):
        band = llvm.insertvalue(band, pin(zero), [number])
    return band


def registers(block: Block, band: ir.Value) -> list[Scalar]:
    values = [llvm.extractvalue(type, band, [number]) for number, type in enumerate(band.type.body)]
    return [block.hold(pin(value), DType.float32) for value in values]


def _descriptors(block: Block, tile: Expr, operand: Matrix | Image) -> list[ir.Value]:
    """One for each instruction of a step: an address, the two strides, and the swizzle, in units of 16 bytes."""
    address = arith.andi(llvm.ptrtoint(element_type(DType.int32), block.shared(tile)), integer((1 << 18) - 1))
    start = arith.extui(element_type(DType.int64), arith.shrui(address, integer(4)))
    fields = 1 << 62 | SWIZZLE_BYTES // 16 << 32 | operand.row * ROW_BYTES // 16 << 16
    advance = INSTRUCTION_BYTES // operand.dtype.bytes * ROW_BYTES if operand.is_transposed else INSTRUCTION_BYTES
    return [
        arith.addi(start, integer(fields + part * advance // 16, 64)) for part in range(ROW_BYTES // INSTRUCTION_BYTES)
    ]


def multiply_add(
    block: Block,
    bands: Sequence[ir.Value],
    left: Matrix | Image,
    left_tiles: Sequence[Expr],
    right: Matrix,
    right_tile: Expr,
) -> list[ir.Value]:
    """Start to add the product of a step's tiles to each band of 64 rows."""
    lefts, rights = [_descriptors(block, tile, left) for tile in left_tiles], _descriptors(block, right_tile, right)
    results, kind = list(bands), _TYPES[left.dtype]
    shape = (
        f"#nvvm.shape<m = {GROUP_ROWS}, n = {2 * len(bands[0].type.body)}, k = {INSTRUCTION_BYTES // left.dtype.bytes}>"
    )
    nvvm.wgmma_fence_aligned()
    for part, second in enumerate(rights):
        for number, band in enumerate(results):
            results[number] = nvvm.wgmma_mma_async(
                band.type,
                band,
                lefts[number][part],
                second,
                ir.Attribute.parse(shape),
                kind,
                kind,
                nvvm.WGMMATypes.f32,
                nvvm.WGMMAScaleOut.one,
                nvvm.WGMMAScaleIn.one,
                nvvm.WGMMAScaleIn.one,
                nvvm.MMALayout.col if left.is_transposed else nvvm.MMALayout.row,
                nvvm.MMALayout.row if right.is_transposed else nvvm.MMALayout.col,
            )
    nvvm.wgmma_commit_group_sync_aligned()
    return results
