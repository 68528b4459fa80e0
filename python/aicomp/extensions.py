"""The kernels and passes that users have added, which the compiler, the runtime and the disk cache all consult."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class UsersPass:
    step: Any  # A `passes.registry.Pass`.
    anchor: str  # The name of a pass or a stage.
    is_before: bool


@dataclass(frozen=True, eq=False)
class UsersKernel:
    function: Any  # A ctypes function.
    facts: str  # All that the code which calls it depends on.


PASSES: list[UsersPass] = []
KERNELS: dict[str, UsersKernel] = {}  # By the symbol that compiled code calls.


def fingerprint() -> list[tuple[str, str]]:
    """Code reaches a kernel through its symbol, so what the function does is no part of this."""
    return sorted((symbol, kernel.facts) for symbol, kernel in KERNELS.items())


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
