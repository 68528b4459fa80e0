"""Finds writes to memory that went past PyTorch.

Whole pages are watched by the system where it can, and else by checksums. The rest is compared with a copy.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from aicomp.frontend import checksums, pages
from aicomp.frontend.snapshot import Snapshot
from aicomp.frontend.snapshot_code import WORD

_SMALL_BYTES = 24 << 10


class Span(NamedTuple):
    address: int
    size: int
    protected: pages.Pages | None
    is_trusted: bool  # Unless it is small, only its first and last words are watched.


class RawWrites:
    """The memory must still be there whenever it is asked."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.copies: list[tuple[int, ctypes.Array[ctypes.c_char]]] = []  # Each with its original's address.
        self._protected: list[pages.Pages] = []
        self._faults, summed = -1, array("Q")
        for address, size, protected, is_trusted in spans:
            end = address + size
            if is_trusted:
                head, tail = (address + WORD, end - WORD) if size > _SMALL_BYTES else (end, end)
            elif protected:
                head, tail = min(protected.start, end), max(protected.end, address)
                self._protected.append(protected)
            else:
                head, tail = pages.within(address, size)
                summed.extend(range(head, tail, checksums.PAGE))
            self._copy(address, head)
            self._copy(tail, end)
        self._checksums = checksums.Checksums(summed) if summed else None

    def _copy(self, start: int, end: int) -> None:
        if end > start:
            ctypes.memmove(copy := (ctypes.c_char * (end - start))(), start, end - start)
            self.copies.append((start, copy))

    @property
    def has_pages(self) -> bool:
        return bool(self._protected or self._checksums)

    def are_absent(self) -> bool:
        return self.spare_pages() and bool(self._match_copies())

    def spare_pages(self) -> bool:
        if self._protected and (faults := pages.fault_count()) != self._faults:
            if any(map(pages.Pages.are_written, self._protected)):
                return False
            self._faults = faults
        return not (self._checksums and self._checksums.are_written())

    @cached_property
    def _match_copies(self) -> Callable[[], int]:
        snapshot = Snapshot(trust_layout=True)  # This memory is in no object.
        snapshot.add_copies(self.copies)
        return snapshot.checker()
