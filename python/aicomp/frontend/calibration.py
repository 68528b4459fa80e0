"""Runs a model in PyTorch on samples, and finds the range of the inputs that each of its weights multiplies.

A layer is known by its weight, so the ranges hold for any sizes, however the call is traced.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from aicomp.frontend.options import Options

BINS = 2048  # Eight for each step of a byte.
SHARES = torch.linspace(1, 0.1, 46, dtype=torch.float64)  # The parts of the whole range that are tried.
_aten = torch.ops.aten
# Where each operator has its two factors.
_PRODUCTS: dict[Any, int] = {
    _aten.mm: 0,
    _aten.bmm: 0,
    _aten.mv: 0,
    _aten.convolution: 0,
    _aten.addmm: 1,
    _aten.baddbmm: 1,
}

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Histogram:
    def __init__(self) -> None:
        self.centres: list[Tensor] = []
        self.counts: list[Tensor] = []
        self.low = self.high = 0.0

    def add(self, values: Tensor) -> None:
        values = values.float().nan_to_num(0, 0, 0)
        low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
        self.low, self.high = min(self.low, low), max(self.high, high)
        if low < high:
            counts = values.histc(BINS, low, high).cpu()
            if low <= 0 <= high:  # A zero is exact in any range.
                counts[min(int(-low / (high - low) * BINS), BINS - 1)] -= float((values == 0).sum())
            self.centres.append(low + (torch.arange(BINS, dtype=torch.float64) + 0.5) * (high - low) / BINS)
            self.counts.append(counts.double().clamp(min=0))

    def best_range(self) -> tuple[float, float]:
        """That with the least squared error. A narrower one has finer steps, and cuts off more."""
        if not self.counts:
            return self.low, self.high
        centres, counts = torch.cat(self.centres), torch.cat(self.counts)
        reach = SHARES * max(-self.low, self.high)
        lows, highs = (-reach).clamp(min=self.low), reach.clamp(max=self.high)
        errors = [
            counts @ (centres - centres.clamp(low, high)).square() + counts.sum() * ((high - low) / 255) ** 2 / 12
            for low, high in zip(lows, highs, strict=True)
        ]
        best = int(torch.stack(errors).argmin())
        return float(lows[best]), float(highs[best])


class _Observer(TorchDispatchMode):
    """Whatever is not computed from a sample is a weight, or is computed from weights."""

    supports_higher_order_operators = True  # It does not look inside them.

    def __init__(self) -> None:
        super().__init__()
        self.origins: Any = WeakTensorKeyDictionary()  # None for what comes from a sample.
        self.histograms: dict[Tensor, _Histogram] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches.

    def _origins_of(self, tensor: Tensor) -> tuple[Tensor, ...] | None:
        return self.origins.get(tensor, (tensor,))  # type: ignore[no-any-return]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            operator.namespace == "aten" and operator._can_decompose()
        ):  # In inference mode, such operators as `linear` arrive whole.
            with self:
                return operator.decompose(*args, **kwargs or {})
        if (first := _PRODUCTS.get(getattr(operator, "overloadpacket", None))) is not None and args[
            first
        ].is_floating_point():
            for input, weight in (args[first : first + 2], args[first : first + 2][::-1]):
                for origin in () if self._origins_of(input) else self._origins_of(weight) or ():
                    self.histograms.setdefault(origin, _Histogram()).add(input)
        result = operator(*args, **kwargs or {})
        sources = [self._origins_of(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_steady = all(found is not None for found in sources)
        origins = tuple({origin: None for found in sources for origin in found or ()}) if is_steady else None
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.origins[leaf] = origins
        return result


def _arguments(sample: Any) -> Call:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return tuple(sample) if isinstance(sample, tuple | list) else (sample,), {}


def calibrated(
    options: Options,
    model: Callable[..., Any],
    samples: Iterable[Any] | None,
    convert: Callable[..., Call] | None = None,
) -> Options:
    """The options with the ranges that the model meets on any samples. `convert` gives its arguments for each."""
    if samples is None:
        return options
    if not (options.quantisation and options.quantisation.activations):
        raise ValueError('calibration needs activations="int8"')
    if isinstance(samples, str | Mapping) or not isinstance(samples, Iterable):
        raise TypeError(f"calibration must be a list of sample inputs, not a {type(samples).__name__}")
    owner = getattr(model, "__self__", model)
    layers = [layer for layer in owner.modules() if layer.training] if isinstance(owner, nn.Module) else []
    observer, count = _Observer(), 0
    try:
        for layer in layers:  # Only inference is quantised, and running statistics must stay as they are.
            layer.training = False
        for sample in [samples] if isinstance(samples, Tensor | np.ndarray) else samples:
            args, kwargs = convert(*_arguments(sample)) if convert else _arguments(sample)
            count += 1
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor):
                    observer.origins[leaf] = None
            with torch.no_grad(), observer:
                model(*args, **kwargs)
    finally:
        for layer in layers:
            layer.training = True
    if not count:
        raise ValueError("calibration has no samples")
    ranges = tuple(histogram.best_range() for histogram in observer.histograms.values())
    found = replace(options.quantisation, ranges=ranges, calibrated=tuple(observer.histograms))
    return replace(options, quantisation=found)
