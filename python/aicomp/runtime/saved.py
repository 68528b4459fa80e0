"""Runs a saved model. It needs NumPy and llvmlite, and neither PyTorch nor MLIR."""

import os
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from aicomp.runtime.cpu import Executable
from aicomp.runtime.formulas import evaluate
from aicomp.runtime.program import Program, Status
from aicomp.runtime.saved_file import LoadError, SavedFile
from aicomp.runtime.threads import parallel_for_this_process

__all__ = ["LoadError", "SavedModel", "load"]

_REMEMBERED_SHAPES = 256


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> "SavedModel":
    """A model that `aicomp.save` wrote. The file holds machine code, so load only what you would run.

    Args:
        path: The file.
        threads: How many threads a call uses. By default, one for each processor that this process may run on.
    """
    if threads is None:
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a whole number of at least 1, not {threads!r}")
    return SavedModel(SavedFile(path), threads)


class _Choice(NamedTuple):
    """How to run calls of one signature."""

    entry: dict[str, Any]
    sizes: list[int]
    outputs: list[tuple[list[int], str]]


class SavedModel:
    """Takes NumPy arrays or DLPack tensors, and gives NumPy arrays. Any number of threads may call it at once."""

    def __init__(self, file: SavedFile, threads: int) -> None:
        self.threads = threads
        self._file, self._entries, self._names = file, file.manifest["entries"], file.manifest["names"]
        self._weights = {name: blob.ctypes.data for name, blob in file.blobs.items()}
        self._loaded: dict[str, Executable] = {}
        self.latest: tuple[Executable, list[int]] | None = None  # The code that ran last, and its sizes.
        self._lock = threading.Lock()
        self._choose: Callable[[Any], _Choice] = lru_cache(_REMEMBERED_SHAPES)(partial(_choose, self._entries))

    @property
    def signatures(self) -> list[dict[str, Any]]:
        """For each kind of call: each argument's `dtype` and `shape`, or its `value`."""
        return [entry["arguments"] for entry in self._entries]

    def __repr__(self) -> str:
        return f"<saved model of {' or '.join(entry['signature'] for entry in self._entries)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = [*self._names[: len(args)], *map(str, range(len(self._names), len(args)))]
        if twice := kwargs.keys() & names:
            raise TypeError(f"the argument {twice.pop()} is given twice")
        given = {name: _as_array(name, value) for name, value in (*zip(names, args, strict=True), *kwargs.items())}
        kinds = [(k, (v.dtype, v.shape) if isinstance(v, np.ndarray) else (type(v), v)) for k, v in given.items()]
        entry, sizes, described = self._choose(tuple(kinds))
        outputs = [np.empty(shape, dtype) for shape, dtype in described]
        inputs = [given[name].ctypes.data for name in entry["inputs"]] + [self._weights[n] for n in entry["weights"]]
        addresses = [*inputs, *[output.ctypes.data for output in outputs]]
        # A later program does without the algorithms that turn an infinity into NaN.
        for program in entry["programs"]:
            executable = self._loaded.get(program["code"]) or self._load(program, sizes, inputs)
            self.latest = executable, sizes
            if (status := executable.run(self.threads, *sizes, *addresses)) != Status.NOT_FINITE:
                break
        if status == Status.INDEX_OUT_OF_RANGE:
            raise IndexError("an index is out of range")
        if status:
            raise ZeroDivisionError("integer division by zero")
        return _assemble(entry["result"], outputs)

    def _load(self, program: dict[str, Any], sizes: list[int], inputs: list[int]) -> Executable:
        with self._lock:
            if (name := program["code"]) not in self._loaded:
                code = self._file.blobs[name].tobytes()
                executable = Executable(Program.from_json(program["facts"], code), parallel_for_this_process())
                executable.prepare(self.threads, *sizes, *inputs)
                self._loaded[name] = executable
            return self._loaded[name]


def _as_array(name: str, value: Any) -> Any:
    """A dense, row-major array, which is the caller's own memory if that already is one; or a constant."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        try:
            value = np.from_dlpack(value)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            reason = f"a NumPy array or a DLPack tensor in main memory, not this {type(value).__name__}"
            raise TypeError(f"the argument {name} must be {reason}: {error}") from None
    return np.require(value, requirements=["C", "A", "E"])


def _choose(entries: list[dict[str, Any]], kinds: tuple[tuple[str, Any], ...]) -> _Choice:
    for entry in entries:
        if (symbols := _match(entry, dict(kinds))) is not None:
            outputs = [([evaluate(size, symbols) for size in o["shape"]], o["dtype"]) for o in entry["outputs"]]
            return _Choice(entry, [evaluate(size, symbols) for size in entry["sizes"]], outputs)
    given = ", ".join(
        f"{name}: {kind}{list(detail)}" if isinstance(kind, np.dtype) else f"{name}={detail!r}"
        for name, (kind, detail) in kinds
    )
    known = "".join(f"\n  {entry['signature']}" for entry in entries)
    remedy = "To have code for other arguments, call the compiled model with them before saving it."
    raise ValueError(f"the saved model has no code for ({given}). It takes:{known}\n{remedy}")


def _match(entry: dict[str, Any], kinds: dict[str, Any]) -> dict[str, int] | None:
    """The value of each symbol, if the entry applies to such arguments."""
    if kinds.keys() != entry["arguments"].keys():
        return None
    axes: list[tuple[Any, int]] = []
    for name, wanted in entry["arguments"].items():
        kind, detail = kinds[name]
        if "value" in wanted:
            if kind is not type(wanted["value"]) or repr(detail) != repr(wanted["value"]):
                return None
        elif isinstance(kind, np.dtype) and kind == wanted["dtype"] and len(detail) == len(wanted["shape"]):
            axes += zip(wanted["shape"], detail, strict=True)
        else:
            return None
    symbols = {formula: size for formula, size in axes if isinstance(formula, str)}
    # The ranges come first among the conditions, and each guards those after it against a division by zero.
    is_allowed = all(evaluate(condition, symbols) for condition in entry["conditions"])
    return symbols if is_allowed and all(evaluate(formula, symbols) == size for formula, size in axes) else None


def _assemble(result: dict[str, Any], outputs: list[np.ndarray]) -> Any:
    ((kind, content),) = result.items()
    if kind == "dict":
        return {key: _assemble(item, outputs) for key, item in content}
    if kind in ("tuple", "list"):
        items = [_assemble(item, outputs) for item in content]
        return tuple(items) if kind == "tuple" else items
    return outputs[content] if kind == "output" else content
