"""What a plan needs at run time to write to its inputs."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from aicomp.frontend import private
from aicomp.frontend.host import OverlapError
from aicomp.frontend.weights import span_bytes


class ApartCheck:
    """Raises `OverlapError` if a tensor that will be written shares memory with another, or with one of the weights.

    A cache or an optimiser's state stays where it is from call to call, so those tensors are compared only once.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [(private.read_address(weight), span_bytes(weight)) for weight in weights]
        self._known: tuple[object, list[int]] = (None, [])

    def __call__(self, written: Sequence[Tensor], lengths: tuple[int, ...], others: Sequence[Tensor]) -> None:
        addresses = [*map(private.read_address, written)]
        key, bounds = self._known
        if key != (addresses, lengths):
            spans = sorted(zip(addresses, lengths, strict=True))
            bounds = [bound for start, length in spans if length for bound in (start, start + length)]
            if bounds != sorted(bounds) or any(_meets(bounds, *span) for span in self._weights):
                raise OverlapError
            self._known = (addresses, lengths), bounds
        for tensor in others:
            if _meets(bounds, private.read_address(tensor), span_bytes(tensor)):
                raise OverlapError


def _meets(bounds: list[int], start: int, length: int) -> bool:
    """`bounds` has the start and the end of each span in turn."""
    place = bisect_right(bounds, start)
    return length > 0 and (place % 2 == 1 or (place < len(bounds) and bounds[place] < start + length))


def recover_aside(recover: Callable[..., None], positions: Collection[int]) -> Callable[..., None]:
    """For a failed call whose outputs at these positions are its inputs: other code may be unable to share them."""

    def run(status: int, sizes: tuple[int, ...], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        spares = {n: outputs[n].new_empty_strided(outputs[n].shape, outputs[n].stride()) for n in positions}
        recover(status, sizes, inputs, [spares.get(n, output) for n, output in enumerate(outputs)])
        for n, spare in spares.items():
            outputs[n].detach().copy_(spare)

    return run
