"""Memory, and the NumPy form of MLIR's types. A bfloat16 is a float32 whose low bits are 0."""

import numpy as np

POISON = 0xFF
SHARED_SPAN = 1 << 18  # Each block's shared memory has this much of the address space.
DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64}


class EmulationError(AssertionError):
    pass


def require(condition, message):
    if not np.all(condition):
        raise EmulationError(message)


def size_of(element):
    return 2 if element == "bf16" else np.dtype(DTYPES[element]).itemsize


def convert(values, element):
    result = values.astype(DTYPES[element])
    if element != "bf16":
        return result
    bits = result.view(np.uint32)
    return np.where(np.isnan(result), np.nan, ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


def to_bytes(values, element):
    """The last axis becomes that of the bytes."""
    values = np.ascontiguousarray(values, DTYPES[element])
    return ((values.view(np.uint32) >> 16).astype(np.uint16) if element == "bf16" else values).view(np.uint8)


def from_bytes(data, element):
    data = np.ascontiguousarray(data)
    return (
        (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if element == "bf16"
        else data.view(DTYPES[element])
    )


class Memory:
    def __init__(self, size):
        self.data, self.is_mapped = np.full(size, POISON, np.uint8), np.zeros(size, bool)

    def places(self, addresses, size, alignment):
        require(addresses % alignment == 0, f"an access of {size} bytes is not aligned to {alignment}")
        places = addresses[..., None] + np.arange(size)
        require((places >= 0) & (places < len(self.data)), "an access is outside all memory")
        require(self.is_mapped[places], "an access is outside every buffer")
        return places


class SharedMemory(Memory):
    def __init__(self, blocks, size):
        super().__init__(blocks * SHARED_SPAN)
        self.is_mapped.reshape(blocks, SHARED_SPAN)[:, :size] = True
        self.size, self.writer = size, np.zeros(blocks * SHARED_SPAN, np.int16)  # The warp, from 1, since the barrier.

    def order(self, blocks):
        self.writer.reshape(-1, SHARED_SPAN)[blocks, : self.size] = 0
