"""The disk cache. Nothing that goes wrong here costs more than a compilation.

An entry is a file named `<key>-<digest of its contents>`, and several may share a key. Entries hold code, so they
are read only if they belong to this user and nobody else can write to them.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import marshal
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from aicomp import extensions
from aicomp.frontend import private

DEFAULT_MEGABYTES = 1024
ENTRIES_PER_KEY = 64  # Each one that does not fit a call costs a few milliseconds to rule out.
_SUFFIX = ".aicomp-cache"
_COMPILERS = ("xtc-mlir-python-bindings", "llvmlite")


def folder() -> Path:
    if chosen := os.environ.get("AICOMP_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "aicomp").expanduser()


def key_for(*facts: object) -> str:
    return _digest(repr((_versions(), extensions.fingerprint(), facts)).encode())


def read(key: str) -> Iterator[Any]:
    """The sound entries under the key, latest first."""
    if os.environ.get("AICOMP_DUMP_DIR"):
        return  # The user wants to see each stage.
    if extensions.PASSES:
        return  # No key can tell all that a user's Python depends on.
    for path, status in _entries(f"{key}-"):
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            continue
        try:
            data = path.read_bytes()
            if path.name != f"{key}-{_digest(data)}{_SUFFIX}":
                path.unlink()
                continue
            value = pickle.loads(data)
        except Exception:  # It may name an operator or a class that this process does not have.
            continue
        with contextlib.suppress(OSError):
            os.utime(path)
        yield value


def write(key: str, value: object) -> None:
    if extensions.PASSES:
        return
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(value)
    except Exception:  # It holds something that exists only in this process.
        return
    data, limit = stream.getvalue(), _limit_bytes()
    with contextlib.suppress(OSError, RuntimeError):
        if len(data) <= limit:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            _replace(folder() / f"{key}-{_digest(data)}{_SUFFIX}", data)
        _trim(key, limit)


def _replace(path: Path, data: bytes) -> None:
    # With the same suffix, a file that a killed process left behind is trimmed like an entry.
    handle, temporary = tempfile.mkstemp(_SUFFIX, "unfinished", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _limit_bytes() -> float:
    setting = os.environ.get("AICOMP_CACHE_MEGABYTES") or DEFAULT_MEGABYTES
    try:
        return float(setting) * 2**20
    except ValueError:
        raise ValueError(f"AICOMP_CACHE_MEGABYTES must be a number, not {setting!r}") from None


def _trim(key: str, limit: float) -> None:
    """Removes what has gone unused for longest."""
    total = siblings = 0
    for path, status in _entries(""):
        total += status.st_size
        siblings += (is_sibling := path.name.startswith(key))
        if total > limit or (is_sibling and siblings > ENTRIES_PER_KEY):
            path.unlink(missing_ok=True)


def _entries(prefix: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder.
        for path in folder().glob(f"{prefix}*{_SUFFIX}"):
            with contextlib.suppress(OSError):  # Another process may have removed it.
                found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@cache
def _versions() -> tuple[str, ...]:
    """Everything that makes code. aicomp counts by its source, so that an edited checkout is a new version."""
    source = hashlib.sha256()
    for parent, folders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        folders.sort()
        for name in sorted(names):
            if name.endswith((".py", ".mlir")):
                source.update(name.encode() + Path(parent, name).read_bytes())
    versions = [sys.version, torch.__version__, torch.version.git_version, source.hexdigest()]
    for package in _COMPILERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    return tuple(versions)


def _load_code(data: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(data).replace(co_consts=constants)  # Dynamo's constants may be dtypes and the like.


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _load_code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, private.Operator):
            return private.find_operator, (str(value),)
        return NotImplemented
