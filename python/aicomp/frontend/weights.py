"""Tells when weights have changed, so that what was prepared from them is made again.

A weight is marked copy-on-write, which costs nothing and lasts until PyTorch next writes to it, whether by an
operator, through `.data` or by handing out its address. Memory that something else can write to, such as a NumPy
array's, cannot be marked, and an address that was handed out before the marking leaves no trace. Writes by
those ways are left to `raw_writes`.
"""

import ctypes
import gc
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from aicomp.frontend import pages, private
from aicomp.frontend.raw_writes import RawWrites, Span

_advise = ctypes.CDLL(None).madvise
_advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_PAGE_OUT = 21  # MADV_PAGEOUT, which the mmap module lacks.


class _Marks:
    """A second watcher marks a changed weight again, so each marking gets a number, which is kept on the storage."""

    lock = threading.Lock()
    count = 0


def _mark_of(tensor: Tensor) -> int | None:
    cell = getattr(tensor.untyped_storage(), "_aicomp_mark", None)
    return cell.value if cell is not None and private.is_copy_on_write(tensor) else None


def _is_shared(tensor: Tensor) -> bool:
    references = getattr(tensor.untyped_storage(), "_aicomp_aliases", ())
    aliases = [alias for reference in references if (alias := reference()) is not None]
    return private.has_other_owners(tensor, [alias for alias in aliases if _storage_id(alias) == _storage_id(tensor)])


def _storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _find_aliases(tensors: Sequence[Tensor]) -> None:
    """A `state_dict` that is kept shares the weights' memory, but it writes through PyTorch, which is safe.
    The search takes a tenth of a second, so each storage gets one."""
    storages = [tensor.untyped_storage() for tensor in tensors if _mark_of(tensor) is None and _is_shared(tensor)]
    fresh = [storage for storage in storages if storage.resizable() and not hasattr(storage, "_aicomp_aliases")]
    found = {id(storage): vars(storage).setdefault("_aicomp_aliases", []) for storage in fresh}
    known = set(map(id, tensors))
    for item in gc.get_objects() if found else ():
        if type(item) is Tensor and id(item) not in known and private.is_plain(item) and _storage_id(item) in found:
            found[_storage_id(item)].append(weakref.ref(item))


def _mark(tensor: Tensor) -> int | None:
    """The number of the tensor's mark, or None if a write could go unseen."""
    with _Marks.lock:
        protected = _pages_of(tensor)
        if (mark := _mark_of(tensor)) is not None and not (protected and protected.are_written()):
            return mark
        if _is_shared(tensor):
            return None
        storage = tensor.untyped_storage()
        if not storage.resizable():  # NumPy has seen it, or PyTorch did not allocate it.
            if not (tensor.is_cpu and _is_in_checkpoint(private.read_address(tensor))):
                return None
            storage = _move_to_own_memory(tensor)
        _Marks.count += 1
        vars(storage).setdefault("_aicomp_mark", ctypes.c_int64()).value = _Marks.count
        if not private.mark_copy_on_write(tensor):
            return None
        if tensor.is_cpu:
            if protected:
                protected.release()
            start = private.read_address(tensor) - int(tensor.storage_offset()) * tensor.element_size()
            vars(storage)["_aicomp_pages"] = pages.protect(start, storage.nbytes())
        return _Marks.count


def _pages_of(tensor: Tensor) -> pages.Pages | None:
    return getattr(tensor.untyped_storage(), "_aicomp_pages", None)


def _move_to_own_memory(tensor: Tensor) -> torch.UntypedStorage:
    """Only memory that PyTorch allocated can be marked. No other tensor shares this, so nobody can tell."""
    mapped, start = tensor.untyped_storage(), private.read_address(tensor)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    storage = tensor.untyped_storage()
    vars(storage)["_aicomp_mapped"] = mapped  # Another thread may be reading it still.
    _page_out(start, span_bytes(tensor))
    return storage


def _page_out(address: int, size: int) -> None:
    """Lets the system take back the memory of a file's pages. It reads them again if they are ever wanted."""
    before = address % mmap.PAGESIZE
    if sys.platform == "linux":
        _advise(address - before, size + before, _PAGE_OUT)


def _is_in_checkpoint(address: int) -> bool:
    """Whether the address is in a private mapping of a safetensors or `torch.save` file, which nothing else writes."""
    try:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _, _, _, *name = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end and permissions.endswith(b"p") and name:
                with open(name[0], "rb") as file:
                    header = file.read(9)
                return header.startswith(b"PK") or header.endswith(b"{")
    except OSError:
        pass
    return False


def span_bytes(tensor: Tensor) -> int:
    """From the tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class Watch:
    """The state of some weights at one moment. It does not keep them alive.

    With `trust_addresses`, it sees a write through an old address only near the ends of a large weight.
    """

    def __init__(self, tensors: Sequence[Tensor], trust_addresses: bool = False) -> None:
        _find_aliases(tensors)
        self._marks = [_mark(tensor) for tensor in tensors]
        self._count = -1
        # Words that change with the weights, and their values.
        self.marks = [
            (vars(tensor.untyped_storage())["_aicomp_mark"], mark)
            for tensor, mark in zip(tensors, self._marks, strict=True)
            if mark
        ]
        self.addresses = [*map(private.read_address, tensors)]
        self._unmarked = [position for position, mark in enumerate(self._marks) if mark is None]
        self._shared = [position for position in self._unmarked if _is_shared(tensors[position])]
        #: Whether `holds` can ever be true.
        self.is_comparable = all(tensors[position].is_cpu for position in self._unmarked)
        self.raw_writes = RawWrites(
            Span(address, span_bytes(tensor), _pages_of(tensor) if mark else None, bool(mark and trust_addresses))
            for tensor, address, mark in zip(tensors, self.addresses, self._marks, strict=True)
            if tensor.is_cpu
        )

    @property
    def is_complete(self) -> bool:
        """Whether every weight is marked."""
        return not self._unmarked

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors, of the same sizes and strides as before, hold the same values."""
        if [*map(private.read_address, tensors)] != self.addresses or not self.raw_writes.are_absent():
            return False
        if self._count == _Marks.count and all(map(private.is_copy_on_write, tensors)):
            return True
        count = _Marks.count
        if any(mark and mark != _mark_of(tensor) for mark, tensor in zip(self._marks, tensors, strict=True)):
            return False
        if not self._unmarked:
            self._count = count
            return True
        if self._shared and not _is_shared(tensors[self._shared[0]]):
            return False  # It may be possible to mark it now.
        return self.is_comparable
