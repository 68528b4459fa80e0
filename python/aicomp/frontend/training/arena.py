"""Memory for what a training step saves, works in and gives as gradients.

All of that is freed at each step. The C library then returns it to the system, and the next step takes a fault on
every page: a third of a small transformer's time. The arena keeps its pages, for as long as some trained model lives.
"""

import bisect
import ctypes
import dataclasses
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from aicomp.frontend.devices import Device, device_for
from aicomp.runtime.cpu import Block

CAPACITY = 512 << 20  # Bytes. Nothing else can use the arena's idle pages, so there is a limit to them.
LEAST = 64 << 10  # The C library keeps smaller blocks itself.
_UNIT = 4096 + 128  # Tensors of equal sizes would otherwise start in the same sets of the caches.
_CPU = device_for(torch.device("cpu"))


class Lease(NamedTuple):
    address: int
    size: int
    owner: Any


class Arena:
    """Hands out the lowest range that fits. A range is free again once nothing refers to its view."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._block = Block(capacity)
        pages: Any = (ctypes.c_char * capacity).from_address(self._block.address)
        pages.block = self._block
        self._pages, self._lock = memoryview(pages), threading.Lock()
        self._free = [(0, capacity)]  # The starts and ends, in order.
        self._lent: dict[int, tuple[Any, int, int]] = {}
        self._returned: deque[Any] = deque()  # A tensor may die in any thread, and in the middle of `lend`.

    def allocate(self, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if count * dtype.itemsize < LEAST or 0 in sizes:
            return _CPU.allocate(sizes, strides, dtype)
        if (lease := self.lend(count * dtype.itemsize)) is None:
            return _CPU.large_allocator()(sizes, strides, dtype)
        tensor = torch.frombuffer(lease.owner, dtype=dtype)
        return tensor.as_strided_(sizes, strides)

    def workspace(self, size: int) -> Lease | Block:
        return self.lend(size) or Block(size)

    def lend(self, size: int) -> Lease | None:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            while self._returned:
                self._release(*self._lent.pop(id(self._returned.popleft()))[1:])
            wanted = -(-size // _UNIT) * _UNIT
            for number, (start, end) in enumerate(self._free):
                if end - start >= wanted:
                    self._free[number : number + 1] = [(start + wanted, end)] * (end - start > wanted)
                    view = self._pages[start : start + size]
                    reference = weakref.ref(view, self._returned.append)
                    self._lent[id(reference)] = reference, start, start + wanted
                    return Lease(self._block.address + start, size, view)
            return None
        finally:
            self._lock.release()

    def _release(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]


_shared: weakref.WeakValueDictionary[None, Arena] = weakref.WeakValueDictionary()


def shared_arena() -> Arena:
    return _shared.get(None) or _shared.setdefault(None, Arena())


def training_device(device: torch.device) -> Device:
    """PyTorch's allocator for a GPU keeps its memory already."""
    if device.type != "cpu":
        return device_for(device)
    try:
        arena = shared_arena()
    except MemoryError:  # The process has a limit on its address space.
        return _CPU
    cpu = device_for(device)
    load = partial(cast(Any, cpu.load), borrow=arena.workspace)
    return dataclasses.replace(cpu, load=load, allocate=arena.allocate, large_allocator=lambda: arena.allocate)
