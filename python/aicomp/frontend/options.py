"""What the user asked of a compilation."""

from collections.abc import Iterable
from dataclasses import dataclass

from aicomp.optimisations import check_names
from aicomp.target import parse_target


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `aicomp.compile`."""

    fallback: bool = True
    target: str | None = None
    disable: tuple[str, ...] = ()

    @classmethod
    def checked(cls, fallback: bool = True, target: str | None = None, disable: Iterable[str] = ()) -> "Options":
        if not isinstance(fallback, bool):
            raise TypeError(f"fallback must be True or False, not {fallback!r}")
        if target is not None:
            if not isinstance(target, str):
                raise TypeError(f"target must be a string such as 'cpu' or 'cuda:sm_90a', not {target!r}")
            parse_target(target)
        names = {disable} if isinstance(disable, str) else set(disable)
        check_names(names)
        return cls(fallback, target, tuple(sorted(names)))
