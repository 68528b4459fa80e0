"""The inputs of a model on the command line: what the model declares, and what `--input` and `--size` say."""

import dataclasses
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aicomp.dtypes import DType

_TYPE = re.compile(r"(\w+)\[(.*)\]")


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # A name stands for any size.
    data: Any = None  # An array or a tensor, unless it is to be made up.
    is_keyword: bool = False

    @classmethod
    def holding(cls, name: str, data: Any, is_keyword: bool = False) -> "Port":
        return cls(name, str(data.dtype).removeprefix("torch."), tuple(data.shape), data, is_keyword)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def sized(self, sizes: Mapping[str, int]) -> "Port":
        """A named size that is not given is that of the data, or else 1."""
        present = [1] * len(self.shape) if self.data is None else self.data.shape
        shape = tuple(
            sizes.get(s, now) if isinstance(s, str) else s for s, now in zip(self.shape, present, strict=True)
        )
        return dataclasses.replace(self, shape=shape, data=self.data if shape == tuple(present) else None)

    def value(self) -> Any:
        """Made-up floats are random. Other numbers are 1, which suits token ids and masks alike."""
        if self.data is not None:
            return self.data
        if not DType[self.dtype].is_float:
            return np.ones(self.shape, self.dtype)  # type: ignore[type-var]
        numbers = np.random.default_rng(list(self.name.encode())).standard_normal(self.shape, np.float32)  # type: ignore[arg-type]
        return np.asarray(numbers, "float32" if self.dtype == "bfloat16" else self.dtype)


def size_names(ports: Sequence[Port]) -> list[str]:
    return list(dict.fromkeys(size for port in ports for size in port.shape if isinstance(size, str)))


def parse_sizes(texts: Sequence[str], ports: Sequence[Port]) -> dict[str, int]:
    sizes, known = {}, size_names(ports)
    for text in texts:
        name, _, number = (part.strip() for part in text.rpartition("="))
        if not name or not number.isdecimal():
            raise ValueError(f"--size takes a name and a whole number, as in batch=8, not {text!r}")
        if name not in known:
            raise ValueError(f"there is no size named {name!r}: the inputs have {', '.join(known) or 'none'}")
        sizes[name] = int(number)
    return sizes


def with_inputs(declared: Sequence[Port] | None, texts: Sequence[str]) -> list[Port]:
    """Inputs with no name go in order. `declared` is None if the model does not say what it takes."""
    given = [port for text in texts for port in _parse_input(text)]
    if declared is None:
        if not given:
            raise ValueError("the model has no example inputs: give each, as in --input 'float32[1,3,224,224]'")
        return [dataclasses.replace(p, name=p.name or str(n), is_keyword=bool(p.name)) for n, p in enumerate(given)]
    ports, names = {port.name: port for port in declared}, [port.name for port in given]
    unnamed = (name for name in ports if name not in names)
    for port in given:
        if (name := port.name or next(unnamed, "")) not in ports or (port.name and names.count(name) > 1):
            fault = "too many inputs" if not name else f"{name!r} is {'given twice' if name in ports else 'no input'}"
            raise ValueError(f"{fault}: the model takes {', '.join(f'{p.name}: {p}' for p in declared) or 'none'}")
        ports[name] = dataclasses.replace(port, name=name, is_keyword=ports[name].is_keyword)
    return list(ports.values())


def _parse_input(text: str) -> list[Port]:
    name, _, value = text.partition("=") if "=" in text and not os.path.exists(text) else ("", "", text)
    if not (match := _TYPE.fullmatch(value.strip())):
        return _read_arrays(name, value)
    if match[1] not in DType.__members__:
        raise ValueError(f"there is no type {match[1]!r}: use one of {', '.join(DType.__members__)}")
    sizes = [size.strip() for size in match[2].split(",")] if match[2].strip() else []
    if wrong := [size for size in sizes if not (size.isdecimal() or size.isidentifier())]:
        raise ValueError(f"a size is a whole number or a name, not {wrong[0]!r}, in {text!r}")
    return [Port(name, match[1], tuple(int(size) if size.isdecimal() else size for size in sizes))]


def _read_arrays(name: str, path: str) -> list[Port]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = [(name, loaded)]
        else:  # NumPy calls the arrays that were saved with no name arr_0 and so on.
            arrays = [(name or ("" if key.startswith("arr_") else key), loaded[key]) for key in loaded]
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not an array of numbers that numpy.save or numpy.savez wrote") from None
    for _, array in arrays:
        if getattr(array, "dtype", np.dtype(object)).name not in DType.__members__:
            raise ValueError(f"{path} holds a type that is none of {', '.join(DType.__members__)}")
    return [Port.holding(key, array.astype(array.dtype.name, order="C")) for key, array in arrays]
