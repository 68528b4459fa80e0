"""Runs a saved model. It needs NumPy and llvmlite, and neither PyTorch nor MLIR."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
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
    outputs: list[tuple[list[int], str]]


class SavedModel:
    """Takes NumPy arrays or DLPack tensors, and gives NumPy arrays. Any number of threads may call it at once."""

    def __init__(self, file: SavedFile, threads: int, functions: Mapping[str, Any]) -> None:
        self.threads, self._functions = threads, functions
        self._file, self._entries, self._names = file, file.manifest["entries"], file.manifest["names"]
        self._weights = {None: 0} | {name: blob.ctypes.data for name, blob in file.blobs.items()}
        has_state = any(input >= len(entry["inputs"]) for entry in self._entries for _, input in entry["updates"])
        self._turn = threading.Lock() if has_state else nullcontext()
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
        written = _written(entry, given, dict(zip(names, args, strict=True)) | kwargs) if entry["updates"] else ()
        with self._turn:
            self._run(entry, sizes, inputs, outputs)
        for original, dense in written:
            original[...] = dense
        return _assemble(entry["result"], outputs)

    def _run(self, entry: dict[str, Any], sizes: list[int], inputs: list[int], outputs: list[np.ndarray]) -> None:
        # A later program does without the algorithms that turn an infinity into NaN.
        for program in entry["programs"]:
            executable = self._loaded.get(program["code"]) or self._load(program, sizes, inputs)
            self.latest, addresses = (executable, sizes), [output.ctypes.data for output in outputs]
            for output, input in entry["updates"]:
                if output in executable.program.in_place:
                    addresses[output] = inputs[input]
            if (status := executable.run(self.threads, *sizes, *inputs, *addresses)) != Status.NOT_FINITE:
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


def _as_array(name: str, value: Any) -> Any:
    """A dense, row-major array, which is the caller's own memory if that already is one; or a constant."""
    if type(value) is np.ndarray and value.flags.c_contiguous and value.flags.aligned:
        return value
    if value is None or type(value) in (bool, int, float, str):
        return value
    return np.require(_viewed(name, value), requirements=["C", "A", "E"])


def _viewed(name: str, value: Any) -> Any:
    try:
        return value if isinstance(value, np.ndarray | np.generic) else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        reason = f"a NumPy array or a DLPack tensor in main memory, not this {type(value).__name__}"
        raise TypeError(f"the argument {name} must be {reason}: {error}") from None


def _written(entry: dict[str, Any], given: dict[str, Any], passed: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Checks the arguments that the model writes to. Gives those that had to be copied, each with its copy."""
    names = [entry["inputs"][input] for _, input in entry["updates"] if input < len(entry["inputs"])]
    views, copied = {name: _viewed(name, passed[name]) for name in entry["inputs"]}, []
    for name in names:
        if not views[name].flags.writeable:
            raise ValueError(f"the model writes to its argument {name}, which is read-only")
        if shared := [other for other in views if other != name and np.shares_memory(views[name], views[other])]:
            raise ValueError(f"the model writes to its argument {name}, which must not share memory with {shared[0]}")
        if views[name].ctypes.data != given[name].ctypes.data:
            copied.append((views[name], given[name]))
    return copied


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
