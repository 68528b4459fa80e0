"""Loads a CUDA program and calls it.

A call is one replay of a CUDA graph, which has its addresses built in. Allocators hand out the same few addresses
again and again, so a few graphs are kept; for new addresses, the oldest has the launches that use them rewritten.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aicomp.runtime import cuda_driver
from aicomp.runtime.cuda_launches import ALIGNMENT, Launch, bind, evaluate
from aicomp.runtime.program import Program, Status

GRAPHS_PER_SHAPE = 4  # A loop that keeps its last result alternates between two sets of addresses.
MAX_GRAPHS = 64


@dataclass(frozen=True)
class Memory:
    """Device memory, which belongs to the stream that was current when it was made, for as long as `owner` lives."""

    address: int
    size: int
    owner: Any = None


@dataclass
class _Replay:
    graph: cuda_driver.Graph
    shape: tuple[int, ...]  # The stream and the sizes.
    addresses: Sequence[int]
    records: list[dict[str, Any]]  # One for each node.


class Executable:
    """A loaded program and its prepared memory. Calls on one stream share a workspace, since they cannot overlap."""

    def __init__(self, program: Program, device: int, allocate: Callable[[int], Memory]) -> None:
        self._program, self._allocate, self._context = program, allocate, cuda_driver.context_of(device)
        self._functions = program.launch["functions"]
        shared_bytes = {name: function["shared_bytes"] for name, function in self._functions.items()}
        overlaps = any("waits" in each for function in self._functions.values() for each in function["parameters"])
        with self._context:
            self._module = cuda_driver.Module(self._context, program.code, shared_bytes, overlaps)
        self._prepared = allocate(program.prepared_bytes)
        self._workspaces: dict[int, Memory] = {}
        self._replays: dict[tuple[int, ...], _Replay] = {}
        self._lock = threading.RLock()

    def prepare(self, stream: int, *sizes_and_inputs: int) -> None:
        """Must come before the first run, and after any change to an input in `program.prepared_from`."""
        if entry := self._program.launch.get("prepare"):
            with self._context:
                self._launch_each(entry, stream, sizes_and_inputs)
                if not cuda_driver.is_capturing(stream):
                    cuda_driver.synchronize(stream)  # The calls that follow may be on other streams.

    def run(self, *call: int) -> int:
        """run(stream, *sizes, *input addresses, *output addresses). A bad index is an assertion on the device."""
        stream = call[0]
        with self._lock, self._context:
            if cuda_driver.is_capturing(stream):
                self._launch_each(self._program.launch["main"], stream, call[1:])
            elif replay := self._replays.get(call):
                replay.graph.replay(stream)
            else:
                sizes, addresses, _copies = self._aligned(self._program.launch["main"], stream, call[1:])
                key = (stream, *sizes, *addresses)
                (self._replays.get(key) or self._record(key, sizes, addresses)).graph.replay(stream)
        return Status.OK

    def _aligned(
        self, entry: dict[str, Any], stream: int, values: Sequence[int]
    ) -> tuple[Sequence[int], list[int], list[Memory]]:
        """The sizes and the addresses, with a copy in place of each input that is not aligned."""
        sizes, addresses, copies = values[: self._program.size_count], list(values[self._program.size_count :]), []
        for number, address in enumerate(addresses):
            if address % ALIGNMENT and (span := evaluate(entry["spans"][number], sizes)):
                copies.append(self._allocate(span))
                cuda_driver.copy(copies[-1].address, address, span, stream)
                addresses[number] = copies[-1].address
        return sizes, addresses, copies

    def _bind(
        self, entry: dict[str, Any], sizes: Sequence[int], addresses: Sequence[int]
    ) -> tuple[list[dict[str, Any]], list[Launch]]:
        """The launches that have something to do, and their records."""
        records, launches, waits = [], [], False
        for record in entry["launches"]:
            waits |= record["waits"]  # A launch that is left out hands its wait on to the next.
            if (launch := bind(self._functions, kept := record | {"waits": waits}, sizes, addresses)).blocks > 0:
                records.append(kept)
                launches.append(launch)
                waits = False
        return records, launches

    def _launch_each(self, entry: dict[str, Any], stream: int, values: Sequence[int]) -> None:
        sizes, addresses, _copies = self._aligned(entry, stream, values)
        workspace = self._allocate(evaluate(entry["workspace_bytes"], sizes))
        self._module.launch(
            self._bind(entry, sizes, [*addresses, workspace.address, self._prepared.address])[1], stream
        )

    def _record(self, key: tuple[int, ...], sizes: Sequence[int], given: Sequence[int]) -> _Replay:
        entry, stream, shape = self._program.launch["main"], key[0], key[: 1 + len(sizes)]
        needed = evaluate(entry["workspace_bytes"], sizes)
        if stream not in self._workspaces or self._workspaces[stream].size < needed:
            self._replays = {other: replay for other, replay in self._replays.items() if other[0] != stream}
            self._workspaces.pop(stream, None)
            self._workspaces[stream] = self._allocate(needed)
        addresses = [*given, self._workspaces[stream].address, self._prepared.address]
        alike = [other for other, replay in self._replays.items() if replay.shape == shape]
        if len(alike) >= GRAPHS_PER_SHAPE:
            replay = self._replays.pop(alike[0])
            moved = {base for base, address in enumerate(given) if address != replay.addresses[base]}
            for number, record in enumerate(replay.records):
                if any(base in moved for base, _ in record["buffers"]):
                    replay.graph.update(number, bind(self._functions, record, sizes, addresses))
            replay.addresses = addresses
        else:
            if len(self._replays) >= MAX_GRAPHS:
                del self._replays[next(iter(self._replays))]
            records, launches = self._bind(entry, sizes, addresses)
            replay = _Replay(cuda_driver.Graph(self._module, launches), shape, addresses, records)
        self._replays[key] = replay
        return replay
