"""Asks Linux, from 6.7 on, which pages have been written to.

In its asynchronous mode, `userfaultfd` lifts the protection of a page by itself at the first write, so the writer
notices nothing but a minor fault. `PAGEMAP_SCAN` then finds such pages.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import resource
import struct
import sys
import weakref
from contextlib import suppress
from functools import cache

_LEAST_PAGES = 4  # Fewer are quicker to compare with a copy.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}  # The system call.
# From linux/userfaultfd.h and linux/fs.h.
_API, _REGISTER, _UNREGISTER, _PROTECT, _SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06, 0xC0606610
_VERSION, _USER_MODE_ONLY, _ASYNCHRONOUS, _MODE_WRITES, _MODE_PROTECT = 0xAA, 1, 1 << 15, 2, 1
_MUST_BE_PROTECTED, _IS_WRITTEN = 2, 2
_found = (ctypes.c_uint64 * 3)()  # Where a scan puts the run of pages that it found. Only their count is read.


def fault_count() -> int:
    """While this stays the same, no protected page has been written to."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


@cache
def _descriptors() -> tuple[int, int] | None:
    """None on other systems, and in a sandbox that forbids it."""
    if sys.platform != "linux" or (number := _USERFAULTFD.get(platform.machine())) is None:
        return None
    if (faults := ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        return None
    try:
        fcntl.ioctl(faults, _API, struct.pack("3Q", _VERSION, _ASYNCHRONOUS, 0))
        return faults, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(faults)
        return None


def _ask(request: int, *words: int) -> int:
    if (descriptors := _descriptors()) is None:
        raise OSError("this system does not track writes")
    return fcntl.ioctl(descriptors[request == _SCAN], request, bytearray(struct.pack(f"{len(words)}Q", *words)))


class Pages:
    """The whole pages within some memory, which are protected from now on. `protect` makes one."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self._was_written = start, end, False
        self.renew()
        self.release = weakref.finalize(self, _release, start, end - start)
        self.release.atexit = False
        _protected.add(self)

    def renew(self) -> None:
        _ask(_REGISTER, self.start, self.end - self.start, _MODE_WRITES, 0)
        _ask(_PROTECT, self.start, self.end - self.start, _MODE_PROTECT)

    def are_written(self) -> bool:
        """Also true if their protection has been lost."""
        where, result = (_MUST_BE_PROTECTED, self.start, self.end, 0), (ctypes.addressof(_found), 1, 1)
        try:
            self._was_written |= _ask(_SCAN, 96, *where, *result, 0, _IS_WRITTEN, 0, _IS_WRITTEN) > 0
        except OSError:
            self._was_written = True
        return self._was_written


_protected: weakref.WeakSet[Pages] = weakref.WeakSet()


def within(address: int, size: int) -> tuple[int, int]:
    """The start and the end of the whole pages in some memory. If they are too few, both are its end."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    return (start, end) if end - start >= _LEAST_PAGES * mmap.PAGESIZE else (address + size, address + size)


def protect(address: int, size: int) -> Pages | None:
    """None if the memory is small, or the system cannot."""
    start, end = within(address, size)
    with suppress(OSError):
        return Pages(start, end) if end > start else None
    return None


def _release(start: int, size: int) -> None:
    with suppress(OSError):
        _ask(_UNREGISTER, start, size)


def _before_fork() -> None:
    for pages in list(_protected):
        pages.are_written()


def _after_fork() -> None:
    """A child inherits no protection, and its descriptors still lead to its parent's memory."""
    if _descriptors.cache_info().currsize:
        for descriptor in _descriptors() or ():
            os.close(descriptor)
        _descriptors.cache_clear()
    for pages in [pages for pages in _protected if pages.release.alive]:
        with suppress(OSError):
            pages.renew()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
