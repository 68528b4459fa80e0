"""Operators that make, rearrange or index tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aicomp.onnx.registry import Known, Operand, defines, lone, require

_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_PADDINGS = {"reflect", "edge", "wrap"}


def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> list[Any]:
    return list(x.shape)[start:end]


@defines("Shape")
def shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [torch.full((1,), size, dtype=torch.int64) for size in shape_of(x, start, end)]
    return torch.cat(sizes) if sizes else torch.zeros(0, dtype=torch.int64)


defines("Size")(lambda x: torch.full((), x.numel(), dtype=torch.int64))
defines("Concat")(lambda *parts, axis: torch.cat(parts, axis))
defines("Transpose")(lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]))
defines("Flatten")(lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@defines("ConstantOfShape")
def constant_of_shape(sizes: Known, value: tuple[Any, torch.dtype] = (0.0, torch.float32)) -> Tensor:
    return torch.full(sizes, value[0], dtype=value[1])


@defines("Range")
def count(start: Known, limit: Known, delta: Known, *, first_dtype: torch.dtype, stash_type: int = 1) -> Tensor:
    start, limit, delta = map(lone, (start, limit, delta))
    length = -((start - limit) // delta)
    if isinstance(delta, float):
        return (torch.arange(max(int(length), 0), dtype=torch.float64) * delta + start).to(first_dtype)
    return torch.arange(start, limit if length > 0 else start, delta, dtype=first_dtype)


@defines("EyeLike")
def eye_like(x: Tensor, dtype: Any = None, k: int = 0) -> Tensor:
    return (torch.arange(x.shape[1]) - torch.arange(x.shape[0])[:, None] == k).to(dtype or x.dtype)


@defines("Trilu")
def triangle(x: Tensor, k: Known = None, upper: int = 1) -> Tensor:
    return (x.triu if upper else x.tril)(0 if k is None else lone(k))


@defines("Reshape")
def reshape(x: Tensor, sizes: Known, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(sizes)])


@defines("Squeeze")
def squeeze(x: Tensor, axes: Known = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@defines("Unsqueeze")
def unsqueeze(x: Tensor, axes: Known) -> Tensor:
    listed = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.dim() + len(listed)) for axis in listed):
        x = x.unsqueeze(axis)
    return x


@defines("Expand")
def expand(x: Tensor, sizes: Known) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(sizes)))


@defines("Tile")
def tile(x: Tensor, repeats: Known) -> Tensor:
    return x.repeat(repeats)


@defines("Slice")
def cut(x: Tensor, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - max(start, -x.shape[axis]), -1 - end, -step
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


@defines("Split")
def divide(x: Tensor, split: Known = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> tuple[Tensor, ...]:
    if split is None:
        most = (x.shape[axis] + outputs - 1) // outputs
        return tuple(torch.ops.aten.slice(x, axis, part * most, (part + 1) * most) for part in range(outputs))
    return tuple(x.split_with_sizes(split, axis))


def _fill(x: Tensor, margins: list[int], value: Any) -> Tensor:
    """Cropping comes last, since it may reach into the padding of the other side."""
    padded = F.pad(x, [max(margin, 0) for margin in margins], value=value)
    return F.pad(padded, [min(margin, 0) for margin in margins]) if min(margins, default=0) < 0 else padded


@defines("Pad")
def pad(x: Tensor, pads: Known, value: Operand = None, axes: Known = None, mode: str = "constant") -> Tensor:
    margins = [(0, 0)] * x.dim()
    for position, axis in enumerate(axes or range(x.dim())):
        margins[axis] = pads[position], pads[position + len(pads) // 2]
    flat = [margin for pair in reversed(margins) for margin in pair]
    if isinstance(value, Tensor) and mode == "constant":
        return torch.where(_fill(torch.ones_like(x, dtype=torch.bool), flat, 0), _fill(x, flat, 0), value.reshape(()))
    if mode == "constant":
        return _fill(x, flat, value or 0)
    require(mode in _PADDINGS, f"there is no mode {mode!r}")
    x = F.pad(x, [min(margin, 0) for margin in flat])
    for axis, (before, after) in enumerate(margins):
        if before > 0 or after > 0:
            size = x.shape[axis]
            places = torch.arange(-max(before, 0), size + max(after, 0))
            if mode == "reflect" and size > 1:
                places = size - 1 - (places % (2 * size - 2) - (size - 1)).abs()
            x = x.index_select(axis, places % size if mode == "wrap" else places.clamp(0, size - 1))
    return x


@defines("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    by_channel = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
    return F.pixel_shuffle(by_channel, blocksize)


@defines("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    by_channel = F.pixel_unshuffle(x, blocksize)
    return by_channel.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else by_channel


def _wrapped(places: Tensor, size: int) -> Tensor:
    return torch.where(places < 0, places + size, places).long()


@defines("Gather")
def gather(x: Tensor, places: Operand, axis: int = 0) -> Tensor:
    if not isinstance(places, Tensor):
        return x.select(axis, places)
    result: Tensor = torch.ops.aten.index(x, [*[None] * (axis % x.dim()), places])
    return result


@defines("GatherElements")
def gather_elements(x: Tensor, places: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _wrapped(places, x.shape[axis]))


@defines("GatherND")
def gather_nd(x: Tensor, places: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [torch.arange(x.shape[axis]).reshape(-1, *[1] * (places.dim() - 2 - axis)) for axis in range(batch_dims)]
    result: Tensor = torch.ops.aten.index(x, [*batches, *places.unbind(-1)])
    return result


@defines("ScatterElements Scatter")
def scatter(x: Tensor, places: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    places = _wrapped(places, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    require(reduction in _SCATTERS, f"there is no reduction {reduction!r}")
    return x.scatter_reduce(axis, places, updates, _SCATTERS[reduction])


@defines("ScatterND")
def scatter_nd(x: Tensor, places: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    leading = x.shape[: places.shape[-1]]
    numbers = torch.arange(math.prod(leading)).reshape(leading)
    rows = updates.reshape(math.prod(places.shape[:-1]), math.prod(x.shape[len(leading) :]))
    flat = gather_nd(numbers, places).reshape(-1, 1).expand(rows.shape)
    return scatter(x.reshape(numbers.numel(), rows.shape[1]), flat, rows, 0, reduction).reshape(x.shape)


@defines("TensorScatter")
def update_cache(
    past: Tensor, update: Tensor, starts: Tensor | None = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = torch.arange(update.shape[axis]).reshape(-1, *[1] * (past.dim() - 1 - axis % past.dim()))
    places = places if starts is None else places + starts.reshape(-1, *[1] * (past.dim() - 1))
    return past.scatter(
        axis, (places % past.shape[axis] if mode == "circular" else places).expand(update.shape), update
    )


@defines("OneHot")
def one_hot(places: Tensor, depth: Known, values: Tensor, axis: int = -1) -> Tensor:
    size = int(lone(depth))
    chosen = _wrapped(places.long(), size)[..., None] == torch.arange(size)
    return torch.where(chosen, values[1], values[0]).movedim(-1, axis)


@defines("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps, ends = torch.arange(x.shape[time_axis])[:, None], lengths[None, :]
    places = torch.where(steps < ends, ends - 1 - steps, steps)
    places = places if time_axis == 0 else places.T
    return x.gather(time_axis, places.reshape(*places.shape, *[1] * (x.dim() - 2)).expand(x.shape))


defines("NonZero")(lambda x: x.nonzero().T)


@defines("Compress")
def compress(x: Tensor, condition: Known, axis: int | None = None) -> Tensor:
    kept = torch.tensor([place for place, is_kept in enumerate(condition) if is_kept], dtype=torch.int64)
    return (x.flatten() if axis is None else x).index_select(axis or 0, kept)
