"""The matrix instructions and the copy engine, as the PTX manual describes them."""

import re

import numpy as np

from gpu.emulator.memory import SHARED_SPAN, from_bytes, require, size_of, to_bytes

WARP = 32
_ELEMENTS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def _swizzled(addresses):
    return addresses ^ (addresses >> 7 & 7) << 4


def _element(attribute):
    return re.search(r"<(\w+)>", attribute)[1].replace("tf32", "f32")


def load_matrices(rows, is_transposed):
    """From the 16 bytes at each thread's address to its four registers."""
    halves = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    halves = halves.swapaxes(2, 3) if is_transposed else halves
    return np.ascontiguousarray(halves).view(np.int32).reshape(-1, 4, WARP).swapaxes(1, 2).reshape(-1, 4)


def _to_fragments(product):
    """From [..., 16, columns] to a row of accumulators for each thread."""
    pieces = product.reshape(-1, 2, 8, product.shape[-1] // 8, 4, 2)
    return pieces.transpose(0, 2, 4, 3, 1, 5).reshape(-1, product.shape[-1] // 2)


def mma(op, *operands):
    element = _element(op["multiplicandAPtxType"])

    def matrix(number):
        word = operands[number]
        data = to_bytes(word.reshape(len(word), -1), op.operand_elements[number])
        return from_bytes(data, element).reshape(len(word) // WARP, 8, -1).astype(np.float32)

    left = np.block([[matrix(0), matrix(2)], [matrix(1), matrix(3)]])
    right = np.block([matrix(4), matrix(5)])
    return np.stack(operands[6:], axis=1) + _to_fragments(left @ right.swapaxes(1, 2))


def wgmma(op, shared, blocks, left, right):
    """The product for each of the blocks, from their descriptors."""
    rows, columns, depth = map(int, re.findall(r"= (\d+)", op["shape"]))
    element = _element(op["typeA"])
    size = size_of(element)

    def matrix(descriptors, length, is_transposed):
        start, leading, stride = ((descriptors >> shift & 0x3FFF)[:, None, None] * 16 for shift in (0, 16, 32))
        along, deep = np.arange(length)[:, None], np.arange(depth)
        if is_transposed:
            offsets = along // 64 * leading + along % 64 * size + deep // 8 * stride + deep % 8 * 128
        else:
            offsets = along // 8 * stride + along % 8 * 128 + deep * size
        places = shared.places(blocks[:, None, None] * SHARED_SPAN + _swizzled(start + offsets), size, size)
        return from_bytes(shared.data[places], element)[..., 0].astype(np.float32)

    first, second = matrix(left, rows, "col" in op["layoutA"]), matrix(right, columns, "row" in op["layoutB"])
    return _to_fragments(first @ second.swapaxes(1, 2))


def copy_box(memory, shared, tensor, destination, coordinates, window):
    """Gives the bytes that it brought."""
    size = size_of(_ELEMENTS[tensor.dtype])
    require(tensor.address % 16 == 0 and not any(stride % 16 for stride in tensor.strides), "a tensor map is unaligned")
    require(tensor.box[0] * size == 128 and max(tensor.box) <= 256 and destination % 1024 == 0, "a box has a bad shape")
    if tensor.steps:
        lengths = [(s + high - low - 1) // step + 1 for s, low, high, step in _spatial(tensor)]
        starts = [(c - low) // step for c, (_, low, _, step) in zip(coordinates[1:], _spatial(tensor), strict=False)]
        shape = (1 << 20, *lengths[::-1])
        pixels = np.ravel_multi_index((coordinates[-1], *starts[::-1]), shape) + np.arange(tensor.box[1])[:, None]
        *spatial, image = np.unravel_index(pixels, shape)[::-1]
        moved = [
            i * step + low + at for i, at, (_, low, _, step) in zip(spatial, window, _spatial(tensor), strict=True)
        ]
        index = np.broadcast_arrays(coordinates[0] + np.arange(tensor.box[0]), *moved, image)
    else:
        index = [grid + start for grid, start in zip(np.indices(tensor.box[::-1])[::-1], coordinates, strict=True)]
    index = [part.ravel() for part in index]
    inside = np.all([(part >= 0) & (part < extent) for part, extent in zip(index, tensor.sizes, strict=True)], axis=0)
    addresses = tensor.address + sum(part * stride for part, stride in zip(index, (size, *tensor.strides), strict=True))
    data = np.zeros((len(inside), size), np.uint8)
    data[inside] = memory.data[memory.places(addresses[inside], size, size)]
    if size == 4:
        data = ((data.view(np.int32) + 0x1000) & ~0x1FFF).view(np.uint8)
    shared.data[shared.places(_swizzled(destination + np.arange(len(inside)) * size), size, size)] = data
    return data.size


def _spatial(tensor):
    return zip(tensor.sizes[1:-1], tensor.low, tensor.high, tensor.steps[1:-1], strict=True)
