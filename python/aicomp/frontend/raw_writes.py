"""Finds writes to memory that went past PyTorch: by the system's record of written pages, or else by a copy."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cached_property

from aicomp.frontend import pages
from aicomp.frontend.snapshot import Snapshot
from aicomp.frontend.snapshot_code import WORD


class RawWrites:
    """The memory must still be there whenever it is asked."""

    def __init__(self) -> None:
        self.pages: list[pages.Pages] = []
        self.copies: list[tuple[int, ctypes.Array[ctypes.c_char]]] = []  # Each with its original's address.
        self._faults = -1

    def watch(self, address: int, size: int, protected: pages.Pages | None) -> None:
        """Of a large block whose pages are not protected, it takes only the two ends: the rest would slow each call."""
        end = address + size
        if protected:
            self.pages.append(protected)
            head, tail = min(protected.start, end), max(protected.end, address)
        elif size > (pages.LEAST_PAGES + 2) * mmap.PAGESIZE:
            head, tail = address + WORD, end - WORD
        else:
            head = tail = end
        self.copy(address, head - address)
        self.copy(tail, end - tail)

    def copy(self, address: int, size: int) -> None:
        if size > 0:
            ctypes.memmove(copy := (ctypes.c_char * size)(), address, size)
            self.copies.append((address, copy))

    def are_absent(self) -> bool:
        return self.spare_pages() and bool(self._match_copies())

    def spare_pages(self) -> bool:
        if self.pages and (faults := pages.fault_count()) != self._faults:
            if any(map(pages.Pages.are_written, self.pages)):
                return False
            self._faults = faults
        return True

    @cached_property
    def _match_copies(self) -> Callable[[], int]:
        snapshot = Snapshot(trust_layout=True)  # This memory is in no object.
        snapshot.add_copies(self.copies)
        return snapshot.checker()
