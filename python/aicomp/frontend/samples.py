"""The inputs of one call of quantised code, kept for `aicomp.explain` to measure its error on."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from aicomp.frontend.weights import span_bytes

MOST_BYTES = 64 << 20


def _copy(tensor: Tensor) -> Callable[[], Tensor]:
    """The memory that its strides index, as they may overlap."""
    copy = tensor.detach().as_strided((span_bytes(tensor) // tensor.element_size(),), (1,)).clone()
    return lambda: copy


class Sample:
    """It does not keep the weights alive."""

    def __init__(self) -> None:
        self.is_wanted = True
        self._call: tuple[tuple[int, ...], list[Callable[[], Tensor | None]]] | None = None

    def take(self, sizes: tuple[int, ...], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self.is_wanted, self._call = False, None
        if sum(map(span_bytes, inputs)) <= MOST_BYTES:
            # `torch.utils.swap_tensors` refuses a tensor that has a weak reference, and a storage may have one.
            self._call = sizes, [*map(_copy, inputs), *map(self._refer_to, weights)]

    def _refer_to(self, weight: Tensor) -> Callable[[], Tensor | None]:
        """If the weight goes, the next call gives another sample."""
        drop, empty = weakref.WeakMethod(self.drop), weight.new_empty(0)
        layout = weight.storage_offset(), weight.shape, weight.stride()
        storage = weakref.ref(weight.untyped_storage(), lambda _: (method := drop()) and method())
        return lambda: None if (memory := storage()) is None else empty.clone().set_(memory, *layout)

    def drop(self) -> None:
        self.is_wanted, self._call = True, None

    def call(self) -> tuple[tuple[int, ...], list[Tensor]] | None:
        """The run-time sizes and the inputs, weights last."""
        sizes, references = self._call or ((), [])
        tensors = [tensor for reference in references if (tensor := reference()) is not None]
        return (sizes, tensors) if tensors and len(tensors) == len(references) else None

    def __reduce__(self) -> Any:
        return Sample, ()
