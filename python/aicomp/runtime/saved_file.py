"""The file of a saved model: safetensors, with a JSON manifest in its metadata and machine code among its tensors."""

import ctypes
import json
import os
import platform
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from aicomp.runtime.cpu import Block

FORMAT = 2  # It changes with the manifest, with `Program`, and with the way that code is called.
ALIGNMENT = 64
_MOST_HEADER_BYTES = 100_000_000  # The limit that safetensors sets.


class LoadError(RuntimeError):
    """A saved model is damaged, or is not for this processor or this release."""


def checksum(manifest: str, blobs: Iterable[Any]) -> str:
    total = zlib.crc32(manifest.encode())
    for blob in blobs:
        total = zlib.crc32(blob, total)
    return f"{total:08x}"


def is_saved_model(path: str) -> bool:
    """By its name or, failing that, by how a safetensors file starts."""
    if (is_named := path.lower().endswith(".aicomp")) or not os.path.isfile(path):
        return is_named
    with open(path, "rb") as file:
        return file.read(24).endswith(b'{"__metadata__":')


class SavedFile:
    """The whole file in memory, so that nothing that happens to it later can harm a running model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            try:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
                metadata = header.pop("__metadata__")
                version = int(metadata["aicomp.format"])
            except (ValueError, KeyError, TypeError, AttributeError):
                raise LoadError(f"{path} is not a model that aicomp.save wrote, or is damaged") from None
            if version > FORMAT:
                raise LoadError(f"{path} has format {version}, and this aicomp reads up to {FORMAT}: upgrade aicomp")
            try:
                self.blobs = self._read(file, header)
                text = metadata["aicomp.manifest"]
                is_sound = metadata["aicomp.checksum"] == checksum(text, self.blobs.values())
            except (ValueError, KeyError, TypeError, AttributeError):
                is_sound = False
        if not is_sound:
            raise LoadError(f"{path} is damaged: its contents do not match their checksum")
        self.manifest: dict[str, Any] = json.loads(text)
        if version < 2:  # Its models wrote to no input, and called no function of a user's.
            self.manifest["entries"] = [entry | {"updates": [], "functions": {}} for entry in self.manifest["entries"]]
        _require_processor(path, self.manifest["processor"])

    def _read(self, file: Any, header: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The bytes of each tensor, aligned, in the order of the names."""
        first, total = file.tell(), os.fstat(file.fileno()).st_size
        self._memory = Block(total + ALIGNMENT * len(header), huge_pages=False)
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * self._memory.size).from_address(self._memory.address))
        blobs, used = {}, 0
        for name in sorted(header):
            start, end = header[name]["data_offsets"]
            if not 0 <= start <= end <= total - first:
                raise ValueError(name)
            blobs[name] = memory[used : used + end - start]
            file.seek(first + start)
            file.readinto(blobs[name])
            used += end - start + (start - end) % ALIGNMENT
        return blobs


def this_system() -> str:
    return f"{platform.machine()} {platform.system()}"


def _require_processor(path: Any, needed: Mapping[str, Any]) -> None:
    """`features` is None where only the name of the processor says what its code may use."""
    if needed["system"] != (system := this_system()):
        raise LoadError(f"{path} holds code for {needed['system']}, and this is {system}")
    name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    missing = [feature for feature in needed["features"] or () if not features.get(feature)]
    if missing or (needed["features"] is None and needed["name"] != name):
        lack = f", which lacks {', '.join(missing)}" if missing else ""
        remedy = "compile it here, or for a common level such as target='cpu:x86-64-v3', and save it again"
        raise LoadError(f"{path} holds code for {needed['name']}, and this processor is {name}{lack}: {remedy}")
