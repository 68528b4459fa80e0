"""Memory for large results on a CPU.

The C library maps such a block afresh each time, and then each page of it is a fault, which can take longer than the
model. So a result that the caller has dropped lends its storage to the next of the same size.
"""

import threading

import torch

from aicomp.frontend import private
from aicomp.runtime.cpu import ask_for_huge_pages

KEPT, KEPT_BYTES = 4, 1 << 30  # In `y = fast(x)`, the last result is alive during the call: two sets take turns.


class LargeResults:
    """Allocates for one compiled graph, and keeps the storages of its latest results until the graph goes."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self._storages: list[torch.UntypedStorage] = []
        self._lock = threading.Lock()

    def __call__(self, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = private.allocate_cpu(sizes, strides, dtype)  # Its pages cost nothing until touched.
        if tensor.nbytes < self._least_bytes:
            return tensor
        size = tensor.untyped_storage().nbytes()
        with self._lock:
            storages = self._storages
            free = [n for n in range(len(storages)) if private.is_only_owner(storages, n)]
            # Memory that NumPy or another process has seen is no longer ours alone.
            fitting = [n for n in free if storages[n].nbytes() == size and _is_private(storages[n])]
            if fitting:
                tensor.set_(storages.pop(fitting[-1]), 0, sizes, strides)
            else:
                storages[:] = [storage for n, storage in enumerate(storages) if n not in free]
                ask_for_huge_pages(tensor.data_ptr(), size)
            storages.append(tensor.untyped_storage())
            while len(storages) > KEPT or sum(storage.nbytes() for storage in storages) > KEPT_BYTES:
                del storages[0]
        return tensor


def _is_private(storage: torch.UntypedStorage) -> bool:
    return storage.resizable() and not storage.is_shared()
