"""Spares each pass from reading the bodies of all nests again.

The terminator of a nest that we write has a location that names what was written. Our passes replace a nest's tensors
but never edit its body, so the first reading under a name holds for all nests of that name.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mlir import ir

from aicomp.dialects.nest import Nest
from aicomp.dialects.types import type_of


@dataclass(frozen=True)
class Route:
    """The way from the operations of a nest to one of its tensors."""

    part: int
    steps: tuple[tuple[int, int], ...]  # Into a region, and to an operation there.
    operand: int

    @staticmethod
    def to(user: ir.Operation, operand: int, parts: Sequence[ir.Operation]) -> Route:
        steps: list[tuple[int, int]] = []
        while user not in parts:
            blocks, block = [region.blocks[0] for region in user.parent.regions], user.block
            steps.insert(0, (blocks.index(block), list(block).index(user)))
            user = user.parent
        return Route(parts.index(user), tuple(steps), operand)

    def follow(self, parts: Sequence[ir.Operation]) -> ir.Value:
        op = parts[self.part]
        for region, position in self.steps:
            op = op.regions[region].blocks[0].operations[position]
        return op.operands[self.operand]


@dataclass
class Reading:
    """What is known of the nests of one name."""

    name: str
    written: Nest
    nest: Nest | None = None
    routes: tuple[Route, ...] = ()

    def recall(self, parts: Sequence[ir.Operation]) -> tuple[Nest, list[ir.Value]] | None:
        """The nest and its inputs, unless two of those have become one, or changed type."""
        inputs = [route.follow(parts) for route in self.routes]
        if self.nest and tuple(map(type_of, dict.fromkeys(inputs))) == self.nest.operands:
            return self.nest, inputs
        return None


class Readings:
    """Those of one module. Anything that may edit a body, such as a user's pass, calls for new ones."""

    def __init__(self) -> None:
        self._by_nest: dict[Nest, Reading] = {}
        self._by_name: dict[str, Reading] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Readings | None] = ContextVar("readings", default=None)
_numbers = itertools.count()


def name_nest(generic: ir.Operation, nest: Nest) -> None:
    if readings := _current.get():
        if (reading := readings._by_nest.get(nest)) is None:
            reading = readings._by_nest[nest] = Reading(f"nest {next(_numbers)}", nest)
            readings._by_name[reading.name] = reading
        _terminator(generic).location = ir.Location.name(reading.name)


def reading_of(generic: ir.Operation) -> Reading | None:
    readings, location = _current.get(), _terminator(generic).location
    return readings._by_name.get(location.name_str) if readings and location.is_a_name() else None


def _terminator(generic: ir.Operation) -> ir.Operation:
    return generic.regions[0].blocks[0].operations[-1].operation
