"""The programs that one graph is saved as."""

from typing import Any, NamedTuple

from aicomp.optimisations import may_use_winograd


class Version(NamedTuple):
    disable: tuple[str, ...]
    schedule: dict[str, Any] | None


def versions_of(graph: str, disable: tuple[str, ...], schedule: dict[str, Any]) -> list[Version]:
    """The fastest comes first. The next runs if that one meets an image that Winograd's algorithm would spoil."""
    disable = (*disable, "parallel-llvm")  # A saved program is one object file.
    exact = [Version((*disable, "winograd"), None)] if may_use_winograd(graph, disable) else []
    return [Version(disable, schedule or None), *exact]
