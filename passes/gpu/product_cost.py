"""Chooses the tiles of a contraction, by estimating the cycles of each candidate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from aicomp.dialects import scalar
from aicomp.dtypes import DType
from aicomp.passes.gpu.contraction import Contraction
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels.fragments import QUAD
from aicomp.passes.gpu.kernels.hopper import GROUP_ROWS, SWIZZLE_BYTES
from aicomp.passes.gpu.kernels.tile_walk import TileWalk
from aicomp.passes.gpu.kernels.warp_product import WarpSchedule
from aicomp.passes.gpu.kernels.warpgroup_product import WarpgroupSchedule
from aicomp.passes.gpu.tensor_maps import ROW_BYTES, Image, Matrix, as_operands
from aicomp.passes.lower.work import work
from aicomp.symbolic import ceil_divide
from aicomp.target import KIB, CudaTarget

FEW_CHANNELS = 4  # As in a picture. Eager may convolve those in full float32, even where TF32 is allowed.

# Rows, columns, warpgroups, and whether they alternate.
_WARPGROUP_TILES = (
    *[(64, columns, 1, False) for columns in (16, 32, 64, 96, 128)],
    *[(128, columns, 2, False) for columns in (32, 64, 96, 128, 192, 256)],
    (256, 64, 2, False),
    (256, 128, 2, False),
    *[(64, columns, 2, True) for columns in (64, 128, 256)],
    *[(128, columns, 2, True) for columns in (32, 64, 96, 128)],
)
# Rows and columns of a block and of a warp, largest first.
_WARP_TILES = (
    (128, 128, 64, 32),
    (128, 64, 32, 32),
    (64, 64, 32, 32),
    (128, 32, 32, 32),
    (32, 64, 16, 32),
    (32, 32, 16, 16),
    (16, 32, 16, 16),
)
MAX_STAGES = 16
LOAD_BYTES = 50  # From the L2 cache to a multiprocessor, in a cycle.


def choose_product(
    kernel: Kernel, parts: Sequence[Contraction], target: CudaTarget
) -> WarpgroupSchedule | WarpSchedule:
    candidates = warpgroup_candidates(kernel, parts, target)
    return min(candidates, key=lambda each: _cycles(kernel, parts, each, target), default=None) or _on_warps(
        kernel, parts, target
    )


def _uses_tensor_cores(part: Contraction, target: CudaTarget) -> bool:
    is_allowed = ("conv" if part.is_convolution else "matmul") in target.tf32
    if part.is_convolution and (FEW_CHANNELS - part.step.nest.extents[-1]).is_nonnegative():
        is_allowed = False
    return part.dtype.bits == 16 or (part.dtype == DType.float32 and is_allowed)


def warpgroup_candidates(
    kernel: Kernel, parts: Sequence[Contraction], target: CudaTarget
) -> Iterator[WarpgroupSchedule]:
    operands = [found for part in parts if (found := as_operands(kernel, part))]
    # A failed check calls a function, and ptxas does not overlap `wgmma` in a kernel that has calls.
    can_fail = any(node.op == "check" for part in parts for node in scalar.walk(part.step.nest.body))
    if target.chip != "sm_90a" or len(operands) < len(parts) or can_fail or not _uses_tensor_cores(parts[0], target):
        return
    left, rights = operands[0][0], [right for _, right in operands]
    steps = kernel.measure(left.steps)
    for rows, columns, groups, alternate in _WARPGROUP_TILES:
        if columns % left.row and any(right.is_transposed for right in rights):
            continue
        run = next(
            r for r in (8, 4, 2) if r == 2 or (columns % (QUAD * r) == 0 and all(m.can_shuffle(r) for m in rights))
        )
        base = WarpgroupSchedule(rows, columns, 0, groups, alternate, run=run)
        tiles = kernel.measure(TileWalk(kernel, parts, rows, columns).count)
        options = [replace(base, blocks=target.threads)] if tiles > target.threads else []
        if tiles > target.threads and base.fragments.count <= 32:
            options.append(replace(base, blocks=min(tiles, 2 * target.threads), residents=2))
        if not alternate and tiles <= target.threads:
            splits = [count for count in (2, 4, 8) if tiles * count <= target.threads and steps >= 2 * count]
            is_divisible = left.steps.is_constant and base.fragments.count in (16, 32, 64)
            options += [replace(base, splits=count) for count in (1, *(splits if is_divisible else ()))]
        for option in options:
            if (stages := _stages(option, parts[0], left, steps, target)) >= 2:
                yield replace(option, stages=stages)


def _stage_bytes(schedule: WarpgroupSchedule, part: Contraction, left: Matrix | Image) -> int:
    return (schedule.copied_rows(left, part.size(part.rows)) + schedule.columns) * ROW_BYTES


def _stages(
    schedule: WarpgroupSchedule, part: Contraction, left: Matrix | Image, steps: int, target: CudaTarget
) -> int:
    """A short kernel leaves half of the shared memory to the next, which can then start early."""
    stage = _stage_bytes(schedule, part, left)
    whole, half = (target.shared_bytes // share - 2 * SWIZZLE_BYTES - schedule.partial_bytes for share in (1, 2))
    if schedule.blocks:
        return min(MAX_STAGES, (half if schedule.residents > 1 else whole) // stage)
    wanted = max(ceil_divide(steps, schedule.splits), 2)
    return min(wanted, MAX_STAGES, (half if half // stage >= min(wanted, 5) else whole) // stage)


def _cycles(kernel: Kernel, parts: Sequence[Contraction], schedule: WarpgroupSchedule, target: CudaTarget) -> float:
    operands = as_operands(kernel, parts[0])
    assert operands
    left = operands[0]
    tiles = kernel.measure(TileWalk(kernel, parts, schedule.rows, schedule.columns).count)
    waves, steps = ceil_divide(tiles, target.threads), ceil_divide(kernel.measure(left.steps), schedule.splits)
    multiply = schedule.rows // GROUP_ROWS * max(2 * schedule.columns, 96)
    main = steps * max(multiply, _stage_bytes(schedule, parts[0], left) / LOAD_BYTES)
    epilogue = 300 + schedule.rows * schedule.columns * (3 + 2 * work(parts[0].step.nest.body)) / 128 / schedule.splits
    exchange = 900 + schedule.partial_bytes / 32 if schedule.splits > 1 else 0
    if schedule.alternate or schedule.residents > 1:
        return float(waves * max(main, epilogue, (main + 1.5 * epilogue) / 2) + 1.5 * epilogue)
    return float(waves * (main + epilogue) + exchange)


def _on_warps(kernel: Kernel, parts: Sequence[Contraction], target: CudaTarget) -> WarpSchedule:
    part = parts[0]
    tensor_cores, depth = _uses_tensor_cores(part, target), kernel.measure(part.size(part.depth))

    def cycles(tile: tuple[int, int, int, int]) -> float:
        rows, columns = tile[:2]
        tiles = kernel.measure(TileWalk(kernel, parts, rows, columns).count)
        arithmetic = rows * columns / (1024 if tensor_cores else 100)
        return float(ceil_divide(tiles, target.threads) * (arithmetic + (rows + columns) * part.dtype.bytes / 24) + 2)

    rows, columns, *warp = min(_WARP_TILES[part.dtype.bits == 64 :], key=cycles)
    step = (64 if rows + columns > 128 or depth * part.dtype.bytes <= 64 else 128) // part.dtype.bytes
    schedule = WarpSchedule(rows, columns, step, warp[0], warp[1], 0, tensor_cores)
    stage, steps = sum(tile.bytes for tile in schedule.tiles(part.dtype)), ceil_divide(depth, step)
    return replace(schedule, stages=max(steps, 2) if steps * stage <= 80 * KIB and steps <= 6 else 4)
