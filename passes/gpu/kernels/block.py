"""What the threads of a kernel do together: its launch, shared memory, barriers and shuffles."""

from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from aicomp.dialects import elementwise
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import element_type
from aicomp.dtypes import DType
from aicomp.passes.gpu.kernel import Kernel
from aicomp.passes.gpu.kernels.thread import ACCESS_BYTES, SHARED, WARP, Thread, integer, is_zero, pointer_type
from aicomp.symbolic import ZERO, Expr, Size, expr

SHARED_SYMBOL = "shared"


class Block(Thread):
    """A thread that knows its place in the grid.

    With `starts_early`, the kernel may begin while the one before it still runs (programmatic dependent launch).
    Until `await_inputs`, it may then read only what no kernel of the program writes, and write nothing.
    """

    def __init__(self, entry: ir.Block, kernel: Kernel, is_wide: bool, starts_early: bool) -> None:
        super().__init__(entry, kernel.buffers, is_wide)
        self.starts_early, self.steady = starts_early, kernel.steady
        self.blocks, self.threads, self.cluster, self.shared_bytes = ZERO, 0, 1, 0
        self.residents = 0  # How many blocks must fit on a multiprocessor, if the generator cares.
        self.number = self.id = ZERO  # Of the block in the grid, and of the thread in the block.
        self._shared = llvm.mlir_addressof(pointer_type(SHARED), SHARED_SYMBOL)

    def start(self, blocks: Size, threads: int, cluster: int = 1) -> None:
        self.blocks, self.threads, self.cluster = expr(blocks), threads, cluster
        word = element_type(DType.int32)
        self.number = self.let(nvvm.read_ptx_sreg_ctaid_x(word), blocks)
        self.id = self.let(nvvm.read_ptx_sreg_tid_x(word), threads)

    @property
    def launch(self) -> dict[str, Any]:
        shape = {"blocks": self.blocks, "threads": self.threads, "shared_bytes": self.shared_bytes}
        return {**shape, "parameters": tuple(self.parameters)}

    def await_inputs(self, *needed: Scalar) -> None:
        """Wait for the kernels before this one, unless the launch says that it needs none, and let the next start.

        The steady tensors in what is `needed` next, such as weights, are loaded before the wait.
        """
        if self.starts_early:
            for node in needed:
                self.fetch(node, slots=self.steady)
            waits = self.hold(self.parameter(element_type(DType.int32), waits=True), DType.int32)
            with self.when(waits.differs(0)):
                nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
            nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)

    def finish(self) -> None:
        """The next kernel waits for this one alone, so this one must outlast those before it."""
        if self.starts_early:
            nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)

    def allocate(self, size: int, alignment: int = ACCESS_BYTES) -> int:
        """The offset of that many more bytes of shared memory."""
        start = self.shared_bytes + -self.shared_bytes % alignment
        self.shared_bytes = start + size
        return start

    def shared(self, offset: Size) -> ir.Value:
        return self.advance(self._shared, expr(offset), DType.int8)

    def barrier(self) -> None:
        nvvm.barrier0()

    def uniform(self, value: Expr, extent: Size) -> Expr:
        """A value that is the same in all of a warp. The broadcast tells ptxas so."""
        return self.let(_shuffle(self.word(value), 0, nvvm.ShflKind.idx), extent)

    def exchange(self, node: Scalar, distance: int) -> Scalar:
        """The scalar of the thread whose number in the warp is this one's xor `distance`."""
        if node.dtype.is_float:
            return self.exchange(node.bitcast(_WORDS[node.dtype.bits]), distance).bitcast(node.dtype)
        if node.dtype.bits == 64:
            low, high = (self.exchange(half.to(DType.int32), distance).to(node.dtype) for half in (node, node >> 32))
            return high << 32 | low & 0xFFFFFFFF
        value = _shuffle(self.value(node.to(DType.int32)), distance, nvvm.ShflKind.bfly)
        return self.hold(value, DType.int32).to(node.dtype)

    def combine(self, combiner: str, node: Scalar, threads: int) -> Scalar:
        """Reduce over each run of that many threads, a power of two. All of them get the same result."""
        for distance in [1 << bit for bit in range(min(threads, WARP).bit_length() - 1)]:
            node = elementwise.combine(combiner, node, self.exchange(node, distance))
        if threads <= WARP:
            return node
        warps, size = threads // WARP, node.dtype.bytes
        start = self.allocate(self.threads // WARP * size)
        self.value(node)
        with self.when(is_zero(self.id % WARP)):
            self.write(self.shared(start + self.id // WARP * size), node)
        self.barrier()
        other = self.id // threads * warps + self.id % warps
        return self.combine(combiner, self.read(self.shared(start + other * size), node.dtype), warps)


_WORDS = {16: DType.int16, 32: DType.int32, 64: DType.int64}


def _shuffle(value: ir.Value, offset: int, kind: nvvm.ShflKind) -> ir.Value:
    return nvvm.shfl_sync(value.type, integer(-1), value, integer(offset), integer(WARP - 1), kind)
