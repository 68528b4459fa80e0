"""Convolution, pooling and resizing."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aicomp.onnx.elementwise import along, centered, quantize
from aicomp.onnx.registry import Known, defines, require


class _Windows(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    low: list[Any]
    high: list[Any]
    counts: list[Any]  # Of windows along each axis.

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def unfold(self, padded: Tensor) -> Tensor:
        """With one more axis, last, over each window. The tensor has its low padding, and enough of the high."""
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True), 2):
            padded = padded.unfold(axis, span, stride).narrow(axis, 0, self.counts[axis - 2])[..., ::dilation]
        return padded.flatten(-len(self.kernel))


def _pad(x: Tensor, low: list[Any], high: list[Any], value: Any = 0) -> Tensor:
    return F.pad(x, [margin for pair in zip(low[::-1], high[::-1], strict=True) for margin in pair], value=value)


def _halves(totals: list[Any], auto_pad: str) -> tuple[list[Any], list[Any]]:
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _windows(x: Tensor, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str, ceil: int = 0) -> _Windows:
    rank, sizes = len(kernel), x.shape[2:]
    require(rank <= 3, "it has more than three spatial axes")
    found = _Windows(list(kernel), strides or [1] * rank, dilations or [1] * rank, [], [], [])
    low, high = (pads[:rank], pads[rank:]) if pads and auto_pad == "NOTSET" else ([0] * rank, [0] * rank)
    axes = list(zip(sizes, found.spans, found.strides, strict=True))
    if auto_pad.startswith("SAME"):
        low, high = _halves([max((size - 1) // step * step + span - size, 0) for size, span, step in axes], auto_pad)
    counts = [(size + a + b - span) // step + 1 for (size, span, step), a, b in zip(axes, low, high, strict=True)]
    if ceil and auto_pad == "NOTSET":  # One more window, if something is left for it and it starts before the padding.
        for axis, ((size, span, step), a, b) in enumerate(zip(axes, low, high, strict=True)):
            counts[axis] += bool((size + a + b - span) % step != 0 and counts[axis] * step < size + a)
    return found._replace(low=low, high=high, counts=counts)


@defines("Conv")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Tensor:  # fmt: skip
    found = _windows(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    none = [0] * len(found.low)
    x, padding = (x, found.low) if found.low == found.high else (_pad(x, found.low, found.high), none)
    return torch.convolution(x, weight, bias, found.strides, padding, found.dilations, False, none, group)


@defines("ConvInteger")
def convolve_integers(x: Tensor, weight: Tensor, x_zero: Any = None, weight_zero: Any = None, **options: Any) -> Tensor:
    return convolve(centered(x, x_zero, 1).double(), centered(weight, weight_zero, 0).double(), **options).int()


@defines("QLinearConv")
def convolve_quantized(x: Tensor, x_scale: Tensor, x_zero: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    weight, weight_scale, weight_zero, scale, zero, *bias = rest
    total = convolve_integers(x, weight, x_zero, weight_zero, **options)
    total = total + along(total, bias[0], 1) if bias and bias[0] is not None else total
    return quantize(total * (x_scale * along(total, weight_scale, 1)), scale, zero)


@defines("ConvTranspose")
def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None, output_padding: Any = None,
    output_shape: Any = None,
) -> Tensor:  # fmt: skip
    found = _windows(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    none, low, high = [0] * len(found.low), found.low, found.high
    whole = torch.convolution(x, weight, None, found.strides, none, found.dilations, True, none, group)
    extra = output_padding or none
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [size * stride for size, stride in zip(x.shape[2:], found.strides, strict=True)]
        totals = [
            size + more - goal for size, more, goal in zip(whole.shape[2:], extra, wanted[-len(none) :], strict=True)
        ]
        low = [max(margin, 0) for margin in _halves(totals, auto_pad)[0]]
        high = [total - margin for total, margin in zip(totals, low, strict=True)]
    result = _pad(whole, [-margin for margin in low], [more - margin for more, margin in zip(extra, high, strict=True)])
    return result if bias is None else result + bias.reshape(-1, *[1] * len(none))


def _overhang(found: _Windows) -> list[Any]:
    return [margin + stride for margin, stride in zip(found.high, found.strides, strict=True)]


def _is_like_pytorch(found: _Windows, ceil_mode: int) -> bool:
    """Whether PyTorch's own pooling, which has a kernel of its own, can express it."""
    fits = all(margin <= size // 2 for margin, size in zip(found.low, found.kernel, strict=True))
    return fits and found.low == found.high and not ceil_mode


@defines("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None,
    pads: Any = None, storage_order: int = 0, strides: Any = None, outputs: int,
) -> Any:  # fmt: skip
    found = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if outputs == 1 and x.is_floating_point() and _is_like_pytorch(found, ceil_mode):
        return getattr(F, f"max_pool{x.dim() - 2}d")(x, kernel_shape, found.strides, found.low, found.dilations)
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    values = found.unfold(_pad(x, found.low, _overhang(found), least))
    order = [0, 1, *range(2, x.dim())[:: -1 if storage_order else 1]]
    places = torch.arange(x.numel()).reshape([x.shape[axis] for axis in order]).permute(order)
    places, peak = found.unfold(_pad(places, found.low, _overhang(found), -1)), values.amax(-1, True)
    first = (((values == peak) | values.isnan()) & (places >= 0)).byte().argmax(-1, True)
    return peak.squeeze(-1), places.gather(-1, first).squeeze(-1)


@defines("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None,
) -> Tensor:  # fmt: skip
    found = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if x.dim() == 4 and max(found.dilations) == 1 and _is_like_pytorch(found, ceil_mode):
        return F.avg_pool2d(x, kernel_shape, found.strides, found.low, False, bool(count_include_pad))
    is_disputed = ceil_mode and count_include_pad and max(found.dilations) > 1
    require(not is_disputed, "runtimes differ on whether a dilated window counts what it overhangs")
    counted = _pad(x.new_ones(1, 1, *x.shape[2:]), found.low, found.high, count_include_pad)
    counts = found.unfold(_pad(counted, [0] * len(kernel_shape), found.strides)).sum(-1)
    return found.unfold(_pad(x, found.low, _overhang(found))).sum(-1) / counts


@defines("LpPool")
def norm_pool(
    x: Tensor, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None,
    p: int = 2, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    found = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return torch.linalg.vector_norm(found.unfold(_pad(x, found.low, _overhang(found))), p, -1)


defines("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.dim())), True))
defines("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.dim())), True))
defines("GlobalLpPool")(lambda x, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.dim())), True))


@defines("GridSample")
def sample_grid(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(x.dim() == 4 or (x.dim() == 5 and "cubic" not in mode), "it has no form of this rank")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))


def _sources(size: Any, count: Any, scale: Any, transformation: str) -> Tensor:
    """Where each position of the result lies in the input."""
    places, exact = torch.arange(count, dtype=torch.float64), size * scale
    if transformation == "asymmetric":
        return places / scale
    if transformation == "align_corners":
        return places * 0 if count == 1 else places * (size - 1) / (count - 1)
    if transformation == "pytorch_half_pixel" and count == 1:
        return places * 0 - 0.5
    require("half_pixel" in transformation and "tf" not in transformation, f"there is no mode {transformation!r}")
    offset = size / 2 * (1 - count / exact) if transformation == "half_pixel_symmetric" else 0
    return (places + 0.5) / scale - 0.5 + offset


def _weights(distance: Tensor, mode: str, slope: float) -> Tensor:
    if mode == "linear":
        return (1 - distance).clamp(min=0)
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * slope - 4 * slope
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


_ROUNDINGS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
}


@defines("Resize")
def resize(
    x: Tensor, roi: Any = None, scales: Known = None, sizes: Known = None, *, antialias: int = 0, axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor", opset: int = 11,
) -> Tensor:  # fmt: skip
    require(opset >= 11, "its form before opset 11 is not supported")
    require(mode == "nearest" or x.is_floating_point(), "it interpolates integers")
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    if sizes:
        scales = [count / x.shape[axis] for axis, count in zip(axes, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [math.floor(x.shape[axis] * scales[0] + 0.5) for axis in axes]
    else:
        sizes = [
            x.shape[a] * int(s) if s.is_integer() else math.floor(x.shape[a] * s)
            for a, s in zip(axes, scales, strict=True)
        ]
    for axis, count, scale in zip(axes, sizes, scales, strict=True):
        size = x.shape[axis]
        sources = _sources(size, count, scale, coordinate_transformation_mode)
        if scale == 1:
            continue
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](sources).long().clamp(0, size - 1))
            continue
        narrowing = float(scale) if antialias and scale < 1 else 1
        reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
        places = sources.floor() + torch.arange(1 - reach, reach + 1)[:, None]
        weights = _weights((places - sources).abs() * narrowing, mode, cubic_coeff_a)
        weights = weights * ((places >= 0) & (places < size)) if exclude_outside else weights
        weights = (weights / weights.sum(0)).to(x.dtype).reshape(2 * reach, count, *[1] * (x.dim() - 1 - axis))
        terms = [
            x.index_select(axis, row.long().clamp(0, size - 1)) * share
            for row, share in zip(places, weights, strict=True)
        ]
        x = sum(terms[1:], start=terms[0])
    return x


@defines("Upsample")
def upsample(x: Tensor, scales: Known, mode: str = "nearest") -> Tensor:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
