"""The kernels and passes that users have added, which the compiler, the runtime and the disk cache all consult."""

import ctypes
import itertools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class UsersPass:
    step: Any  # A `passes.registry.Pass`.
    anchor: str  # The name of a pass or a stage.
    is_before: bool


PASSES: list[UsersPass] = []
KERNELS: dict[str, str] = {}  # For each operator that has one, all that the code which calls it depends on.
FUNCTIONS: dict[str, Any] = {}  # The ctypes function behind each symbol. Code may be linked at any time, so all stay.
OPAQUE: list[Callable[..., Any]] = []  # Functions of our own that Dynamo puts in its graph without reading them.


def fingerprint() -> list[tuple[str, str]]:
    """Code reaches a kernel through its symbol, so what the function does is no part of this."""
    return sorted(KERNELS.items())


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def symbol_for(name: str, function: Any) -> str:
    """The function's name in C, with a dot and a number if another has had that name."""
    symbols = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(s for s in symbols if address_of(FUNCTIONS.setdefault(s, function)) == address_of(function))


def symbols_in(graph: str) -> dict[str, str]:
    """The users' functions that the text of a module calls: each one's symbol, and its name in C."""
    return {symbol: symbol.partition(".")[0] for symbol in re.findall(r'aicomp\.symbol = "([^"]+)"', graph)}


class Registration:
    """Lasts until `remove` is called, or until the `with` block that it opens ends."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] | None = undo
        _forget_shared_graphs()

    def remove(self) -> None:
        if undo := self._undo:
            self._undo = None
            undo()
            _forget_shared_graphs()

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _forget_shared_graphs() -> None:
    """Models share the code between their graph breaks, and later ones must not get what was compiled until now."""
    if backend := sys.modules.get("aicomp.frontend.backend"):
        backend._backend_for.cache_clear()
