"""Runs one launch."""

import inspect
import re
from dataclasses import dataclass

import numpy as np
from mlir import ir

from gpu.emulator import tensor_cores
from gpu.emulator.arithmetic import PURE
from gpu.emulator.memory import (
    DTYPES,
    POISON,
    SHARED_SPAN,
    SharedMemory,
    convert,
    from_bytes,
    require,
    size_of,
    to_bytes,
)
from gpu.emulator.tensor_cores import WARP

GROUP = 128
BLOCKS_AT_ONCE = 64
# These order or hasten what the emulator does in order anyway.
IGNORED = ("nvvm.griddepcontrol", "nvvm.fence.", "nvvm.wgmma.", "nvvm.setmaxregister", "nvvm.prefetch", "llvm.return")


class DeviceAssertionError(RuntimeError):
    pass


def _element(type):
    return "i64" if (text := str(type)).startswith("!llvm.ptr") else re.findall(r"(?:bf|[if])\d+", text)[-1]


class Op:
    """An operation, read once."""

    def __init__(self, operation, numbers):
        def number(value):
            return numbers.setdefault(value, len(numbers))

        self.name, self.operands = operation.name, [*map(number, operation.operands)]
        self.results = [*map(number, operation.results)]
        self.operand_elements = [_element(value.type) for value in operation.operands]
        self.is_shared = any(str(value.type) in ("!llvm.ptr<3>", "!llvm.ptr<7>") for value in operation.operands)
        if self.results:
            type = operation.results[0].type
            self.element = _element(type)
            self.width = type.shape[0] if isinstance(type, ir.VectorType) else len(getattr(type, "body", [type]))
        self.attributes = {name: _plain(operation.attributes[name]) for name in operation.attributes}
        blocks = [block for region in operation.regions for block in region]
        self.arguments = [number(value) for block in blocks for value in block.arguments]
        self.blocks = [[Op(op.operation, numbers) for op in block] for block in blocks]

    def __getitem__(self, name):
        return self.attributes[name]


def _plain(attribute):
    if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return list(attribute)
    return (
        attribute.value
        if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr | ir.StringAttr)
        else str(attribute)
    )


@dataclass
class TransactionBarrier:
    arrivals: int
    pending: int
    bytes: int = 0
    phase: int = 0

    def advance(self, arrivals, bytes):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + bytes
        require(self.pending >= 0, "a barrier has too many arrivals")
        if not self.pending and not self.bytes:
            self.pending, self.phase = self.arrivals, self.phase + 1


class Grid:
    """What the warpgroups of some blocks share."""

    def __init__(self, function, launch, memory, blocks):
        self.function, self.launch, self.memory, self.blocks = function, launch, memory, blocks
        self.cluster = function.attributes.get("nvvm.cluster_dim", [1])[0]
        self.shared, self.barriers, self.progress = SharedMemory(len(blocks), launch.shared_bytes), {}, 0
        starts = range(0, launch.threads, GROUP)
        self.arrivals = {kind: np.zeros((len(starts), len(blocks)), int) for kind in ("block", "cluster")}
        self.groups = [Group(self, start) for start in starts]

    def run(self):
        running = [group.run(self.function.blocks[0], np.ones(len(group.thread), bool)) for group in self.groups]
        while running:
            before = self.progress
            running = [coroutine for coroutine in running if next(coroutine, None)]
            require(self.progress > before or not running, "the kernel waits for ever")


def run(function, launch, memory):
    with np.errstate(all="ignore"):
        for first in range(0, launch.blocks, BLOCKS_AT_ONCE):
            Grid(function, launch, memory, np.arange(first, min(first + BLOCKS_AT_ONCE, launch.blocks))).run()


class Group:
    """One warpgroup of each block. A method for an op takes the op, the threads that run it, and its operands."""

    def __init__(self, grid, start):
        threads = np.arange(start, min(start + GROUP, grid.launch.threads))
        self.grid, self.number, self.copies = grid, start // GROUP, [[]]
        self.block, self.thread = (
            np.repeat(np.arange(len(grid.blocks)), len(threads)),
            np.tile(threads, len(grid.blocks)),
        )
        self.values = {}
        for position, (number, argument) in enumerate(zip(grid.function.arguments, grid.launch.arguments, strict=True)):
            self.values[number] = np.full(len(self.thread), argument if isinstance(argument, int) else position)

    def run(self, ops, mask):
        for op in ops:
            operands = [self.values[number] for number in op.operands]
            self.grid.progress += 1
            if op.name == "scf.yield":
                return operands
            if op.name in PURE:
                result = PURE[op.name](op, *operands)
            elif method := getattr(self, op.name.partition(".")[2].replace(".", "_"), None) or self._control(op):
                if inspect.isgenerator(result := method(op, mask, *operands)):
                    result = yield from result
            else:
                require(op.name.startswith(IGNORED), f"the emulator does not know {op.name}")
                continue
            self.values.update(zip(op.results, result if isinstance(result, list) else [result], strict=False))
        return []

    def _control(self, op):
        return {"scf.if": self._if, "scf.for": self._for, "cf.assert": self._assert}.get(op.name)

    def _if(self, op, mask, condition):
        for ops, taken in zip(op.blocks, (mask & condition, mask & ~condition), strict=False):
            if taken.any():
                yield from self.run(ops, taken)

    def _for(self, op, mask, counter, end, step, *carried):
        while (active := mask & (counter < end)).any():
            self.values.update(zip(op.arguments, (counter, *carried), strict=True))
            results = yield from self.run(op.blocks[0], active)
            carried = [PURE["arith.select"](op, active, new, old) for new, old in zip(results, carried, strict=True)]
            counter = counter + step
        return list(carried)

    def _assert(self, op, mask, condition):
        if not condition[mask].all():
            raise DeviceAssertionError(op["msg"])

    def constant(self, op, mask):
        return convert(np.full(len(mask), op["value"]), op.element)

    def mlir_poison(self, op, mask):
        return np.zeros((len(mask), op.width), DTYPES[op.element])

    def mlir_addressof(self, op, mask):
        return self.block * SHARED_SPAN

    def read_ptx_sreg_tid_x(self, op, mask):
        return self.thread.astype(np.int32)

    def read_ptx_sreg_ctaid_x(self, op, mask):
        return self.grid.blocks[self.block].astype(np.int32)

    def elect_sync(self, op, mask):
        return self.thread % WARP == 0

    def shfl_sync(self, op, mask, members, value, offset, clamp):
        self._require_whole_warps(mask)
        own = np.arange(len(mask))
        return value[own ^ offset if "bfly" in op["kind"] else own - own % WARP + offset]

    def _require_whole_warps(self, mask):
        require(mask.reshape(-1, WARP) == mask[::WARP, None], "part of a warp runs what all of it must")

    # Memory

    def getelementptr(self, op, mask, base, index):
        return base + index.astype(np.int64) * size_of(op["elem_type"])

    def _read(self, op, mask, addresses, size, alignment):
        memory = self.grid.shared if op.is_shared else self.grid.memory
        data, places = np.zeros((len(mask), size), np.uint8), memory.places(addresses[mask], size, alignment)
        if op.is_shared:
            writers = memory.writer[places]
            require((writers == 0) | (writers == self.thread[mask, None] // WARP + 1), "a barrier is missing")
        data[mask] = memory.data[places]
        return data

    def _write(self, op, mask, addresses, data, alignment):
        memory = self.grid.shared if op.is_shared else self.grid.memory
        places = memory.places(addresses[mask], data.shape[1], alignment)
        memory.data[places] = data[mask]
        if op.is_shared:
            memory.writer[places] = self.thread[mask, None] // WARP + 1

    def load(self, op, mask, addresses):
        values = from_bytes(
            self._read(op, mask, addresses, op.width * size_of(op.element), op["alignment"]), op.element
        )
        return values if op.width > 1 else values[:, 0]

    def store(self, op, mask, values, addresses):
        self._write(
            op, mask, addresses, to_bytes(values.reshape(len(mask), -1), op.operand_elements[0]), op["alignment"]
        )

    def atomicrmw(self, op, mask, addresses, values):
        size, memory = values.itemsize, self.grid.memory
        np.add.at(
            memory.data.view(values.dtype), memory.places(addresses[mask], size, size)[:, 0] // size, values[mask]
        )

    def cp_async_shared_global(self, op, mask, destinations, sources, sizes):
        data, memory = np.zeros((len(mask), op["size"]), np.uint8), self.grid.memory
        require(sources[mask] % op["size"] == 0, "an asynchronous copy is unaligned")
        taken = mask[:, None] & (np.arange(op["size"]) < sizes[:, None])
        data[taken] = memory.data[memory.places((sources[:, None] + np.arange(op["size"]))[taken], 1, 1)[:, 0]]
        self._write(op, mask, destinations, np.full_like(data, POISON), op["size"])
        self.copies[-1].append((op, mask, destinations, data, op["size"]))

    def cp_async_commit_group(self, op, mask):
        self.copies.append([])

    def cp_async_wait_group(self, op, mask):
        while len(self.copies) > op["n"] + 1:
            for copy in self.copies.pop(0):
                self._write(*copy)

    # Barriers

    def _await(self, kind, mask, peers):
        arrivals, blocks = self.grid.arrivals[kind], np.unique(self.block[mask])
        others = (blocks // peers * peers)[:, None] + np.arange(peers)
        while (arrivals[:, others] < arrivals[self.number, blocks, None]).any():
            yield True
        if not (arrivals[:, others] > arrivals[self.number, blocks, None]).any():
            self.grid.shared.order(blocks)

    def barrier0(self, op, mask):
        self.grid.arrivals["block"][self.number, np.unique(self.block[mask])] += 1
        yield from self._await("block", mask, 1)

    def cluster_arrive(self, op, mask):
        self.grid.arrivals["cluster"][self.number, np.unique(self.block[mask])] += 1

    cluster_arrive_relaxed = cluster_arrive

    def cluster_wait(self, op, mask):
        yield from self._await("cluster", mask, self.grid.cluster)

    def mapa(self, op, mask, addresses, rank):
        return addresses + (rank - self.block % self.grid.cluster) * SHARED_SPAN

    def mbarrier_init(self, op, mask, addresses, counts):
        for address, count in zip(addresses[mask], counts[mask], strict=True):
            self.grid.barriers[address] = TransactionBarrier(count, count)

    def mbarrier_arrive(self, op, mask, addresses):
        for address in addresses[mask]:
            self.grid.barriers[address].advance(1, 0)

    def mbarrier_arrive_expect_tx(self, op, mask, addresses, counts):
        for address, count in zip(addresses[mask], counts[mask], strict=True):
            self.grid.barriers[address].advance(1, count)

    def mbarrier_try_wait_parity(self, op, mask, addresses, parities, ticks):
        waiting = set(zip(addresses[mask].tolist(), parities[mask].tolist(), strict=True))
        while waiting := {(at, parity) for at, parity in waiting if self.grid.barriers[at].phase % 2 == parity}:
            yield True

    # Tensor cores

    def ldmatrix(self, op, mask, addresses):
        self._require_whole_warps(mask)
        return tensor_cores.load_matrices(self._read(op, mask, addresses, 16, 16), "col" in op["layout"])

    def mma_sync(self, op, mask, *operands):
        return tensor_cores.mma(op, *operands)

    def wgmma_mma_async(self, op, mask, totals, left, right):
        leaders, results = mask & (self.thread % GROUP == 0), totals.copy()
        results[mask] += tensor_cores.wgmma(op, self.grid.shared, self.block[leaders], left[leaders], right[leaders])
        return results

    def cp_async_bulk_tensor_shared_cluster_global(self, op, mask, *operands):
        grid, rank = self.grid, op["operandSegmentSizes"][2]
        for destination, number, *rest in np.stack(operands, axis=1)[mask].tolist():
            tensor = grid.launch.arguments[number]
            size = tensor_cores.copy_box(grid.memory, grid.shared, tensor, destination, rest[:rank], rest[rank + 1 :])
            grid.barriers[rest[rank]].advance(0, -size)
