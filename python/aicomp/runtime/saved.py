"""Runs a saved model. It needs NumPy and llvmlite, and neither PyTorch nor MLIR."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from aicomp.runtime.cpu import Executable
from aicomp.runtime.formulas import evaluate
from aicomp.runtime.program import Program, Status
from aicomp.runtime.saved_file import LoadError, SavedFile
from aicomp.runtime.threads import parallel_for_this_process

__all__ = ["LoadError", "SavedModel", "load"]

_REMEMBERED_SHAPES = 256
_NOT_FINITE = int(Status.NOT_FINITE)  # Looking it up takes a noticeable part of a small call.
_ERRORS: dict[int, tuple[type[Exception], str]] = {
    Status.INDEX_OUT_OF_RANGE: (IndexError, "an index is out of range"),
    Status.DIVISION_BY_ZERO: (ZeroDivisionError, "integer division by zero"),
    Status.KERNEL_FAILED: (RuntimeError, "a kernel from aicomp.register_kernel returned a failure"),
}


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    libraries: Iterable[ctypes.CDLL | str | os.PathLike[str]] = (),
) -> "SavedModel":
    """A model that `aicomp.save` wrote. The file holds machine code, so load only what you would run.

    Args:
        path: The file.
        threads: How many threads a call uses. By default, one for each processor that this process may run on.
        libraries: The shared libraries with the model's functions from `aicomp.register_kernel`, or their paths.
    """
    if threads is None:
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a whole number of at least 1, not {threads!r}")
    if isinstance(libraries, ctypes.CDLL | str | os.PathLike):
        libraries = [libraries]
    opened = [it if isinstance(it, ctypes.CDLL) else ctypes.CDLL(os.path.abspath(it)) for it in libraries]
    file, functions = SavedFile(path), {}
    for symbol, name in {k: v for entry in file.manifest["entries"] for k, v in entry["functions"].items()}.items():
        if not (found := [library[name] for library in opened if hasattr(library, name)]):
            raise LoadError(f"{path} calls the function {name}: give the library that has it, with libraries=[...]")
        functions[symbol] = found[0]
    return SavedModel(file, threads, functions)


class _Choice(NamedTuple):
    """How to run calls of one signature."""

    entry: dict[str, Any]
    sizes: list[int]
    outputs: list[tuple[list[int], np.dtype]]
    positions: list[int]  # Of the code's inputs among the arguments, with the keywords last.
    weights: list[int]  # Their addresses.


class SavedModel:
    """Takes NumPy arrays or DLPack tensors, and gives NumPy arrays. Any number of threads may call it at once."""

    def __init__(self, file: SavedFile, threads: int, functions: Mapping[str, Any]) -> None:
        self.threads, self._functions = threads, functions
        self._file, self._entries = file, file.manifest["entries"]
        has_state = any(input >= len(entry["inputs"]) for entry in self._entries for _, input in entry["updates"])
        self._turn = threading.Lock() if has_state else nullcontext()
        self._loaded: dict[str, Executable] = {}
        self.latest: tuple[Executable, list[int]] | None = None  # The code that ran last, and its sizes.
        self._lock = threading.Lock()
        self._choose: Callable[..., _Choice] = lru_cache(_REMEMBERED_SHAPES)(partial(_choose, file))

    @property
    def signatures(self) -> list[dict[str, Any]]:
        """For each kind of call: each argument's `dtype` and `shape`, or its `value`."""
        return [entry["arguments"] for entry in self._entries]

    def __repr__(self) -> str:
        return f"<saved model of {' or '.join(entry['signature'] for entry in self._entries)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        passed, kinds = (*args, *kwargs.values()), []
        given: list[Any] = []
        for value in passed:
            if type(value) is not np.ndarray or not value.flags.carray:
                value = _as_array(value, lambda: _names(self._file, len(args), kwargs)[len(given)])
            given.append(value)
            kinds.append((value.dtype, value.shape) if type(value) is np.ndarray else repr(value))
        entry, sizes, described, positions, weights = self._choose(tuple(kwargs), *kinds)
        outputs = [np.empty(shape, dtype) for shape, dtype in described]
        inputs = [_address(given[position]) for position in positions] + weights
        if not entry["updates"]:
            self._run(entry, sizes, inputs, outputs)
            return _assemble(entry["result"], outputs)
        copied = _written(entry, [passed[n] for n in positions], [given[n] for n in positions])
        with self._turn:
            self._run(entry, sizes, inputs, outputs)
        for original, dense in copied:
            original[...] = dense
        return _assemble(entry["result"], outputs)

    def _run(self, entry: dict[str, Any], sizes: list[int], inputs: list[int], outputs: list[np.ndarray]) -> None:
        # A later program does without the algorithm that spreads infinities and rounding errors.
        for program in entry["programs"]:
            executable = self._loaded.get(program["code"]) or self._load(program, sizes, inputs)
            self.latest, addresses = (executable, sizes), [*map(_address, outputs)]
            for output, input in entry["updates"]:
                if output in executable.program.in_place:
                    addresses[output] = inputs[input]
            if (status := executable.run(self.threads, *sizes, *inputs, *addresses)) != _NOT_FINITE:
                break
        if status:
            kind, message = _ERRORS[status]
            raise kind(message)
        for output, input in entry["updates"]:
            if addresses[output] != inputs[input]:
                ctypes.memmove(inputs[input], addresses[output], outputs[output].nbytes)

    def _load(self, program: dict[str, Any], sizes: list[int], inputs: list[int]) -> Executable:
        with self._lock:
            if (name := program["code"]) not in self._loaded:
                restored = Program.from_json(program["facts"], self._file.blobs[name].tobytes())
                parallel = parallel_for_this_process()
                executable = Executable(restored, parallel, functions=self._functions, huge_pages=False)
                executable.prepare(self.threads, *sizes, *inputs)
                self._loaded[name] = executable
            return self._loaded[name]


def _address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(Any, array)))  # It is several times as quick.
    except (TypeError, ValueError):  # The array is read-only or empty.
        return array.ctypes.data


def _names(file: SavedFile, count: int, keywords: Iterable[str]) -> list[str]:
    """Of that many arguments by position, and then of the others."""
    known = file.manifest["names"]
    return [*known[:count], *map(str, range(len(known), count)), *keywords]


def _as_array(value: Any, name: Callable[[], str]) -> Any:
    """A dense, row-major array, which is the caller's own memory if that already is one; or a constant."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    try:
        array = _viewed(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        reason = f"a NumPy array or a DLPack tensor in main memory, not this {type(value).__name__}"
        raise TypeError(f"the argument {name()} must be {reason}: {error}") from None
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def _viewed(value: Any) -> np.ndarray:
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else np.from_dlpack(value)


def _written(entry: dict[str, Any], passed: list[Any], dense: list[np.ndarray]) -> list[tuple[Any, Any]]:
    """Checks the arguments that the model writes to. Gives those that had to be copied, each with its copy."""
    views, names = [*map(_viewed, passed)], entry["inputs"]
    written = [input for _, input in entry["updates"] if input < len(names)]
    for input in written:
        fact = f"the model writes to its argument {names[input]}"
        if not views[input].flags.writeable:
            raise ValueError(f"{fact}, which is read-only")
        for other, view in enumerate(views):
            if other != input and np.shares_memory(views[input], view):
                raise ValueError(f"{fact}, which must not share memory with {names[other]}")
    return [(views[n], dense[n]) for n in written if views[n].ctypes.data != dense[n].ctypes.data]


def _choose(file: SavedFile, keywords: tuple[str, ...], *kinds: Any) -> _Choice:
    """The kind of an array is its type and its shape, and that of a constant is its `repr`."""
    entries, names = file.manifest["entries"], _names(file, len(kinds) - len(keywords), keywords)
    if twice := [name for name in keywords if names.count(name) > 1]:
        raise TypeError(f"the argument {twice[0]} is given twice")
    by_name = dict(zip(names, kinds, strict=True))
    for entry in entries:
        if (symbols := _match(entry, by_name)) is not None:
            return _Choice(
                entry,
                [evaluate(size, symbols) for size in entry["sizes"]],
                [([evaluate(size, symbols) for size in it["shape"]], np.dtype(it["dtype"])) for it in entry["outputs"]],
                [names.index(name) for name in entry["inputs"]],
                [file.blobs[name].ctypes.data if name else 0 for name in entry["weights"]],
            )
    given = ", ".join(
        f"{name}={kind}" if isinstance(kind, str) else f"{name}: {kind[0]}{list(kind[1])}"
        for name, kind in by_name.items()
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
        kind = kinds[name]
        if "value" in wanted:
            if kind != repr(wanted["value"]):
                return None
        elif isinstance(kind, tuple) and kind[0] == wanted["dtype"] and len(kind[1]) == len(wanted["shape"]):
            axes += zip(wanted["shape"], kind[1], strict=True)
        else:
            return None
    symbols = {formula: size for formula, size in axes if isinstance(formula, str)}
    # The ranges come first among the conditions, and each guards those after it against a division by zero.
    is_allowed = all(evaluate(condition, symbols) for condition in entry["conditions"])
    return symbols if is_allowed and all(evaluate(formula, symbols) == size for formula, size in axes) else None


def _assemble(result: dict[str, Any], outputs: list[np.ndarray]) -> Any:
    if "output" in result:
        return outputs[result["output"]]
    ((kind, content),) = result.items()
    if kind == "dict":
        return {key: _assemble(item, outputs) for key, item in content}
    if kind in ("tuple", "list"):
        items = [_assemble(item, outputs) for item in content]
        return tuple(items) if kind == "tuple" else items
    return content
