"""What it takes to run a graph a second time, for its gradients, as it ran the first."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from aicomp.frontend import devices


def current_casts() -> dict[str, torch.dtype]:
    """Autocast's type, for each kind of device on which it is on."""
    return {kind: torch.get_autocast_dtype(kind) for kind in devices.KINDS if torch.is_autocast_enabled(kind)}


@contextmanager
def casting(casts: Mapping[str, torch.dtype]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in devices.KINDS:
            if kind in casts or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, casts.get(kind), enabled=kind in casts))
        yield


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """They count the writes that autograd knows of."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
