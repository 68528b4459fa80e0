"""Contractions on Hopper: one thread streams tiles into a ring with TMA, and warpgroups multiply them with `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import nvvm, scf

from aicomp.dialects import elementwise
from aicomp.dialects.scalar import Scalar, holds
from aicomp.dtypes import DType
from aicomp.passes.gpu.contraction import Contraction, as_contractions
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels import hopper
from aicomp.passes.gpu.kernels.block import Block
from aicomp.passes.gpu.kernels.fragments import PIECE_ROWS, Epilogue, Fragments, joined
from aicomp.passes.gpu.kernels.hopper import BARRIER_BYTES, GROUP_ROWS, GROUP_THREADS, GROUP_WARPS, SWIZZLE_BYTES
from aicomp.passes.gpu.kernels.thread import WARP, inside, is_zero
from aicomp.passes.gpu.kernels.tile_walk import Corner, TileWalk
from aicomp.passes.gpu.tensor_maps import ROW_BYTES, Image, Matrix, as_operands
from aicomp.symbolic import ZERO, Expr, ceil_divide, expr, round_up

# Three warpgroups start with 168 registers a thread. The one that only copies gives most of its own to the others.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
SCHEDULERS, SCHEDULER_REGISTERS = 4, 512  # The warps of each quarter of a multiprocessor share that many for a lane.
WORKING_REGISTERS = 56  # For addresses, and the arithmetic on one run.


@dataclass(frozen=True)
class WarpgroupSchedule:
    rows: int
    columns: int
    stages: int
    groups: int = 1  # Warpgroups that multiply. They share a tile's rows, unless they alternate.
    alternate: bool = False  # Each has tiles of its own, so that one's epilogue runs while the other multiplies.
    blocks: int = 0  # That many blocks loop over the tiles. With 0, each tile has its own.
    splits: int = 1  # The blocks of a cluster, which share the depth of one tile.
    residents: int = 1  # Blocks that must fit on a multiprocessor.
    run: int = 2

    @property
    def fragments(self) -> Fragments:
        return Fragments(self.rows // GROUP_ROWS // self.sharers, GROUP_ROWS, self.columns, self.run)

    @property
    def sharers(self) -> int:
        return 1 if self.alternate else self.groups

    def copied_rows(self, left: Matrix | Image, height: Expr) -> int:
        """Rows past the result's last need no copy: what the instruction makes of them is never stored."""
        is_short = height.is_constant and not left.is_transposed
        return min(self.rows, round_up(height.constant, 8)) if is_short else self.rows

    @property
    def partial_bytes(self) -> int:
        return self.rows * self.columns * DType.float32.bytes if self.splits > 1 else 0

    def emit(self, block: Block, kernel: Kernel) -> None:
        _ProductWriter(block, kernel, self).write()


class _ProductWriter:
    def __init__(self, block: Block, kernel: Kernel, schedule: WarpgroupSchedule) -> None:
        self.block, self.schedule = block, schedule
        self.walk = TileWalk(kernel, parts := as_contractions(kernel), schedule.rows, schedule.columns)
        self.operands = {part: found for part in parts if (found := as_operands(kernel, part))}
        self.left = self.operands[parts[0]][0]
        self.copied_rows = schedule.copied_rows(self.left, parts[0].size(parts[0].rows))
        self.trades_registers = schedule.groups > 1 and schedule.fragments.count > 96
        threads = schedule.groups * GROUP_THREADS + (GROUP_THREADS if self.trades_registers else WARP)
        block.start(schedule.blocks or self.walk.count * schedule.splits, threads, schedule.splits)
        block.residents = schedule.residents

        self.left_bytes, self.right_bytes = self.copied_rows * ROW_BYTES, schedule.columns * ROW_BYTES
        overrun = (schedule.rows - self.copied_rows) * ROW_BYTES
        self.lefts = block.allocate(schedule.stages * self.left_bytes, SWIZZLE_BYTES)
        self.rights = block.allocate(max(schedule.stages * self.right_bytes, overrun), SWIZZLE_BYTES)
        self.partials = block.allocate(schedule.partial_bytes)
        self.barriers = block.allocate((schedule.stages + 1) * 2 * BARRIER_BYTES)

        self.rank, steps = block.name(block.number % schedule.splits, schedule.splits), self.left.steps
        self.first_tile = block.number // schedule.splits
        self.first_step = self.rank * steps // schedule.splits
        self.steps = (self.rank + 1) * steps // schedule.splits - self.first_step
        self.most_steps = ceil_divide(steps, schedule.splits)
        self.most_tiles = ceil_divide(self.walk.count, schedule.blocks) if schedule.blocks else expr(1)
        self.tiles = ceil_divide(self.walk.count - block.number, schedule.blocks) if schedule.blocks else expr(1)

    # A block numbers the steps of all its tiles in a row. That count gives a step's stage, and its barriers' phase.

    def _full(self, count: Expr) -> ir.Value:
        return self.block.shared(self.barriers + count % self.schedule.stages * 2 * BARRIER_BYTES)

    def _empty(self, count: Expr) -> ir.Value:
        return self.block.shared(self.barriers + (count % self.schedule.stages * 2 + 1) * BARRIER_BYTES)

    def _turn(self, group: Expr) -> ir.Value:
        return self.block.shared(self.barriers + (self.schedule.stages * 2 + group) * BARRIER_BYTES)

    def _left(self, count: Expr) -> Expr:
        return self.lefts + count % self.schedule.stages * self.left_bytes

    def _right(self, count: Expr) -> Expr:
        return self.rights + count % self.schedule.stages * self.right_bytes

    def _visit(self, turn: Expr, action: Callable[[Contraction, Corner], None]) -> None:
        self.walk.visit(self.block, self.first_tile + turn * self.schedule.blocks, action)

    def write(self) -> None:
        block, schedule = self.block, self.schedule
        with block.when(inside((block.id, schedule.stages))):
            hopper.init_barrier(self._full(block.id), 1)
            hopper.init_barrier(self._empty(block.id), schedule.sharers * GROUP_WARPS)
            if schedule.alternate:
                with block.when(inside((block.id, 2))):
                    hopper.init_barrier(self._turn(block.id), GROUP_WARPS)
            nvvm.fence_mbarrier_init()
        block.barrier()
        if schedule.splits > 1:
            nvvm.cluster_arrive_relaxed()  # A block must have started before another writes to its memory.
        warps = schedule.groups * GROUP_WARPS
        warp = block.uniform(block.id // WARP, block.threads // WARP)
        roles = scf.IfOp(block.value(inside((warp, warps))), has_else=True)
        with block.branch(roles.then_block):
            if self.trades_registers:
                nvvm.setmaxregister(CONSUMER_REGISTERS, nvvm.SetMaxRegisterAction.increase)
            self._consume(block.name(warp, warps))
        with block.branch(roles.else_block):
            if self.trades_registers:
                nvvm.setmaxregister(PRODUCER_REGISTERS, nvvm.SetMaxRegisterAction.decrease)
            with block.when(inside((warp, warps + 1))), block.when(hopper.elect(block)):
                self._produce()
            if schedule.splits > 1:
                nvvm.cluster_wait()
                hopper.cluster_barrier()

    def _produce(self) -> None:
        block, schedule, left = self.block, self.schedule, self.left
        left_map = hopper.tensor_map(block, left.tensor_map(self.copied_rows))
        maps = {
            part: hopper.tensor_map(block, right.tensor_map(schedule.columns, schedule.run))
            for part, (_, right) in self.operands.items()
        }
        hopper.prefetch(left_map)
        least_steps = left.steps.constant // schedule.splits if left.steps.is_constant else 1
        is_steady = all(right.slot in block.steady for _, right in self.operands.values())
        early = min(schedule.stages, least_steps) if is_steady else 0  # Steps whose weights come before the wait.

        def copy_right(part: Contraction, corner: Corner, step: Expr, count: Expr) -> None:
            hopper.expect_bytes(self._full(count), self.left_bytes + self.right_bytes)
            right, depth = self.operands[part][1], left.depth_at(block.name(self.first_step + step, left.steps))
            for copy in right.copies(part.index(corner[0]), corner[2], schedule.columns, depth, schedule.run):
                hopper.copy(block, maps[part], copy, self._right(count), self._full(count))

        def copy_left(part: Contraction, corner: Corner, step: Expr, count: Expr) -> None:
            index, step = part.index(corner[0], corner[1]), block.name(self.first_step + step, left.steps)
            if isinstance(left, Image):
                copies = left.copies(index, step)
            else:
                copies = left.copies(index, corner[1], schedule.rows, left.depth_at(step))
            for copy in copies:
                hopper.copy(block, left_map, copy, self._left(count), self._full(count))

        def begin(part: Contraction, corner: Corner) -> None:
            if early:
                block.repeat(early, lambda step: copy_right(part, corner, step, step))
            else:
                hopper.prefetch(maps[part])

        def stream(turn: Expr, part: Contraction, corner: Corner) -> None:
            def copy_both(step: Expr) -> None:
                count = block.name(turn * self.most_steps + step, self.most_tiles * self.most_steps)
                with block.when(holds(count - early)):
                    hopper.wait(block, self._empty(count), count // schedule.stages + 1)  # The first lap passes.
                    copy_right(part, corner, step, count)
                copy_left(part, corner, step, count)

            block.repeat(self.steps, copy_both, self.most_steps)

        with block.when(inside((self.first_tile, self.walk.count))):
            self._visit(ZERO, begin)
        block.await_inputs()
        block.repeat(self.tiles, lambda turn: self._visit(turn, lambda *tile: stream(turn, *tile)), self.most_tiles)

    def _consume(self, warp: Expr) -> None:
        block, schedule, fragments = self.block, self.schedule, self.schedule.fragments
        group = warp // GROUP_WARPS
        top = ZERO if schedule.alternate else group * fragments.bands * GROUP_ROWS
        share = fragments.count // schedule.splits
        width = min(schedule.run, share)
        numbers = [self.rank * share + start for start in range(0, share, width)]
        warps = ceil_divide(block.threads // WARP * schedule.residents, SCHEDULERS)
        registers = CONSUMER_REGISTERS if self.trades_registers else SCHEDULER_REGISTERS // warps // 8 * 8
        spare = min(registers - fragments.count - WORKING_REGISTERS, 64)
        block.await_inputs()

        def finish(lap: Expr, turn: Expr, part: Contraction, corner: Corner) -> None:
            own = (corner[0], corner[1] + top + warp % GROUP_WARPS * PIECE_ROWS, corner[2])
            epilogue = Epilogue(block, part, own, fragments, numbers, width, spare)
            if schedule.alternate:
                hopper.wait(block, self._turn(group), lap + 1 - group)
            totals = joined(block, fragments.in_runs(self._multiply(part, turn, top, group)), width)
            epilogue.store(self._share(totals, width) if schedule.splits > 1 else totals)

        def take_tile(lap: Expr) -> None:
            turn = block.name(lap * 2 + group, self.most_tiles) if schedule.alternate else lap
            self._visit(turn, lambda *tile: finish(lap, turn, *tile))

        block.repeat((self.tiles + 1 - group) // 2 if schedule.alternate else self.tiles, take_tile, self.most_tiles)

    def _release(self, barrier: ir.Value) -> None:
        with self.block.when(is_zero(self.block.id % WARP)):
            hopper.arrive(barrier)

    def _multiply(self, part: Contraction, turn: Expr, top: Expr, group: Expr) -> list[Scalar]:
        block, schedule, right = self.block, self.schedule, self.operands[part][1]
        first = turn * self.most_steps

        def trip(step: Expr, *bands: ir.Value) -> list[ir.Value]:
            count = block.name(first + step, self.most_tiles * self.most_steps)
            lefts = [self._left(count) + (top + band * GROUP_ROWS) * ROW_BYTES for band in range(len(bands))]
            hopper.wait(block, self._full(count), count // schedule.stages)
            results = hopper.multiply_add(block, bands, self.left, lefts, right, self._right(count))
            if schedule.alternate:
                with block.when(holds(step + 1 - self.steps)):
                    self._release(self._turn(1 - group))
            nvvm.wgmma_wait_group_sync_aligned(1)  # The step before is done, and this one runs on.
            with block.when(holds(step - 1)):
                self._release(self._empty(count + schedule.stages - 1))
            return results

        zeros = [hopper.zeros(schedule.columns) for _ in range(schedule.fragments.bands)]
        bands = block.carry(self.steps, trip, zeros, self.most_steps)
        nvvm.wgmma_wait_group_sync_aligned(0)
        if schedule.blocks:
            self._release(self._empty(first + self.steps - 1))
        return [register for band in bands for register in hopper.registers(block, band)]

    def _share(self, totals: Sequence[Scalar], width: int) -> list[Scalar]:
        """Send each block of the cluster its share of the partial sums, and add up those of this one."""
        block, splits = self.block, self.schedule.splits
        share, threads = len(totals) // splits, self.schedule.groups * GROUP_THREADS

        def place(sender: Expr, number: int) -> ir.Value:
            vector = (sender * share + number) * threads + block.id
            return block.shared(self.partials + vector * width * DType.float32.bytes)

        nvvm.cluster_wait()
        for number, total in enumerate(totals):
            block.write(hopper.in_block(place(self.rank, number % share), number // share), total, width)
        hopper.cluster_barrier()
        return [
            elementwise.combine(
                "add", *[block.read(place(expr(s), number), DType.float32, width) for s in range(splits)]
            )
            for number in range(share)
        ]
