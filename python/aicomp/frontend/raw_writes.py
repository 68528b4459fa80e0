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


class Span(NamedTuple):
    address: int
    size: int
    protected: pages.Pages | None = None
    is_trusted: bool = False  # Its whole pages need no watching.


class RawWrites:
    """The memory must still be there whenever it is asked."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.copies: list[tuple[int, ctypes.Array[ctypes.c_char]]] = []  # Each with its original's address.
        self._protected: list[pages.Pages] = []
        self._faults, summed = -1, array("Q")
        for address, size, protected, is_trusted in spans:
            head, tail = (protected.start, protected.end) if protected else pages.within(address, size)
            if protected and not is_trusted:
                self._protected.append(protected)
            elif not is_trusted:
                summed.extend(range(head, tail, checksums.PAGE))
            self._copy(address, min(head, address + size))
            self._copy(max(tail, address), address + size)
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
