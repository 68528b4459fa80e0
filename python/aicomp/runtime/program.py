"""A compiled graph as plain data: what the compiler hands to the runtime, the disk cache and `explain`."""

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from aicomp import symbolic
from aicomp.symbolic import Expr


class Status(IntEnum):
    """What an entry point returns. In the IR, a `cf.assert` with the name as its message raises one."""

    OK = 0
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    NOT_FINITE = 3  # A fast algorithm met a NaN or too sharp a contrast: run code compiled without "winograd" instead.
    KERNEL_FAILED = 4  # A function from `aicomp.register_kernel` returned other than 0.


@dataclass(frozen=True)
class Kernel:
    """One fused launch."""

    name: str  # Equal kernels share a function, and so a name.
    operations: tuple[str, ...]  # The source operations in it.
    sources: tuple[str, ...]  # Their lines in the user's code, as "file:line".
    results: str  # The shape and layout of what it writes.
    schedule: str  # Its tiles.
    boundary: str  # Why it was not fused into what follows.
    flops: int  # At the sizes that it was compiled for.
    bytes: int


@dataclass(frozen=True)
class Program:
    """Code for one graph, which is called with the run-time sizes and the addresses of its inputs and outputs."""

    target: str
    code: bytes  # An object file, or PTX.
    size_count: int
    input_count: int
    output_count: int
    prepared_from: tuple[int, ...]  # The inputs that `prepare` reads: it must run again when one of them changes.
    read_by_main: tuple[int, ...]  # The inputs that each call reads.
    prepared_bytes: int  # The memory that `prepare` fills.
    shared_bytes: Expr  # A call's workspace is this, and `thread_bytes` for each thread.
    thread_bytes: Expr
    is_parallel: bool  # Whether a second thread would have anything to do.
    kernels: tuple[Kernel, ...]
    launch: Any = None  # Whatever else the target's runtime needs, as JSON data.
    in_place: tuple[int, ...] = ()  # The outputs that may have the address of the input which they update.
    more_code: tuple[bytes, ...] = ()  # Object files that `code` is linked with. A saved program has none.

    def workspace_bytes(self, sizes: tuple[int, ...], threads: int) -> int:
        return int(self.shared_bytes.evaluate(sizes) + threads * self.thread_bytes.evaluate(sizes))

    def to_json(self) -> dict[str, Any]:
        """Everything but the code."""
        fields = {name: value for name, value in vars(self).items() if name not in ("code", "more_code")}
        sizes = {name: value.to_json() for name, value in fields.items() if isinstance(value, Expr)}
        return {**fields, **sizes, "kernels": [dataclasses.asdict(kernel) for kernel in self.kernels]}

    @classmethod
    def from_json(cls, data: dict[str, Any], code: bytes) -> "Program":
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        restored = {
            "shared_bytes": symbolic.from_json(data["shared_bytes"]),
            "thread_bytes": symbolic.from_json(data["thread_bytes"]),
            "kernels": tuple(Kernel(**frozen(kernel)) for kernel in data["kernels"]),
            "launch": data["launch"],
        }
        return cls(**(frozen(data) | restored), code=code)
