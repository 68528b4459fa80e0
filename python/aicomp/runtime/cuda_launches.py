"""The kernel launches of one call of a CUDA program, worked out from `Program.launch`. That holds:

functions       for each kernel its `blocks`, `threads`, `shared_bytes` and `parameters`
main, prepare   `launches`, each with a `function`, its `buffers` as [base, offset], and whether it `waits`;
                `spans`, the bytes of each input and output; and `workspace_bytes`

Any size in it may be an expression in the run-time sizes. A base is the number of an input or output, or a `Base`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from aicomp import symbolic

ALIGNMENT = 16  # Kernels take every buffer to begin at a multiple of this.


class Base(IntEnum):
    """They index a call's addresses from the end."""

    WORKSPACE = -2
    PREPARED = -1


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine sees a tensor, innermost axis first. One with `steps` gathers a convolution's windows."""

    address: int
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, from the second axis on.
    box: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    function: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int | TensorMap, ...]


def evaluate(size: Any, sizes: Sequence[int]) -> int:
    return size if isinstance(size, int) else int(symbolic.from_json(size).evaluate(sizes))


def bind(functions: dict[str, Any], record: dict[str, Any], sizes: Sequence[int], addresses: Sequence[int]) -> Launch:
    """`addresses` are those of the inputs, the outputs, the workspace and the prepared memory."""

    def address(number: int) -> int:
        base, offset = record["buffers"][number]
        return int(addresses[base] + evaluate(offset, sizes))

    def argument(parameter: dict[str, Any]) -> int | TensorMap:
        if tensor := parameter.get("tensor_map"):
            names = ("sizes", "strides", "box", "low", "high", "steps")
            lists = [tuple(evaluate(size, sizes) for size in tensor.get(name, ())) for name in names]
            return TensorMap(address(tensor["buffer"]) + evaluate(tensor["offset"], sizes), tensor["dtype"], *lists)
        if "buffer" in parameter:
            return address(parameter["buffer"])
        return int(sizes[parameter["size"]] if "size" in parameter else record["waits"])

    function = functions[record["function"]]
    blocks, threads, shared_bytes = (evaluate(function[name], sizes) for name in ("blocks", "threads", "shared_bytes"))
    return Launch(record["function"], blocks, threads, shared_bytes, tuple(map(argument, function["parameters"])))
