"""The choices that a schedule may overrule, which makes tuning a search over one attribute of the module.

`aicomp.schedule` maps a decision's key to the option to take. A key describes what is decided, not where it stands,
so equal layers share it. An entry that matches no decision, or is not among its options, is ignored. While there is
a schedule, even an empty one, the passes list their options in `aicomp.options`.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.nest import Nest
from aicomp.dialects.types import get_attribute, set_attributes


class Decisions:
    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.schedule: dict[str, Any] | None = get_attribute(module, "schedule")
        self.options: dict[str, Any] = get_attribute(module, "options", {})

    def choose[Option](
        self, key: Callable[[], str], options: Sequence[Option], keys: list[str] | None = None
    ) -> Option:
        """The first option is the cost model's. The key is added to `keys`."""
        if self.schedule is None or len(options) < 2:
            return options[0]
        self.options[name := key()] = options
        if keys is not None:
            keys.append(name)
        return next((option for option in options if option == self.schedule.get(name)), options[0])

    def save(self) -> None:
        if self.schedule is not None:
            set_attributes(self.module, options=self.options)


def name_of(nests: Iterable[Nest]) -> str:
    """The type of the last nest for people to read, and a checksum of them all."""
    listed = list(nests)
    text = repr([(nest.extents, nest.operands, list(scalar.walk(*nest.roots))) for nest in listed])
    return f"{listed[-1].type} {zlib.crc32(text.encode()):08x}"
