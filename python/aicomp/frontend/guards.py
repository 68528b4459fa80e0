"""The conditions under which compiled code gives what the model would, as data that can be stored.

Steps lead from the model, the arguments and imported modules to the values that mattered when the call was
traced; facts say what those values were. `warm` turns the same guards into a check of a few microseconds.
"""

import builtins
import dataclasses
import importlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from aicomp.frontend import private
from aicomp.frontend.fake_quantisers import switches
from aicomp.frontend.fingerprints import Describer, Freedom, describe_tensor

# Each kind of step as Python, where {0} is the value that it starts from and {1} is its key.
STEPS = {
    "local": "{1}",
    "module": "import_module({1})",
    "object": "{1}.value",
    "attribute": "getattr({0}, {1})",
    "own attribute": "object.__getattribute__({0}, {1})",
    "has attribute": "hasattr({0}, {1})",
    "overrides": "({1} in vars({0}))",
    "defines": "vars({0}).get({1})",
    "item": "{0}[{1}]",
    "dict item": "dict.__getitem__({0}, {1})",
    "list item": "list.__getitem__({0}, {1})",
    "contains": "({1} in {0})",
    "key": "list(dict.keys({0}))[{1}]",
    "element": "list({0})[{1}]",
    "keys": "tuple({0})",
    "length": "len({0})",
    "type": "type({0})",
    "call": "{0}()",
    "constant": "{0}()",  # The function is declared to give the same throughout a process.
    "size": "{0}.size({1})",
    "stride": "{0}.stride({1})",
    "offset": "{0}.storage_offset()",
    "fields": "[field.name for field in fields({0})]",
    "from NumPy": "torch.as_tensor({0})",
    "switches": "switches({0})",
    "is": "({0} is {1})",
    "is not None": "({0} is not None)",
}
SCOPE: dict[str, Any] = {
    "__builtins__": builtins,
    "import_module": importlib.import_module,
    "fields": dataclasses.fields,
    "math": math,
    "switches": switches,
    "torch": torch,
}
LOCALS = ("model", "args", "kwargs")
STEP_NAME = re.compile(r"\bv(\d+)\b")


@dataclass(frozen=True)
class Result:
    """As a key: the value of an earlier step."""

    step: int


@dataclass(frozen=True, eq=False)
class Held:
    """As a key: an object that no other step leads to."""

    value: Any


class Step(NamedTuple):
    kind: str
    start: int | None
    key: Any = None


class Fact(NamedTuple):
    """How a step's value is compared: by "value", by "identity" alone, or as a "tensor"."""

    step: int
    kind: str
    freedom: Freedom = ((), ())

    def observe(self, value: Any, describer: Describer) -> Any:
        if self.kind == "tensor":
            return (*describe_tensor(value, self.freedom), describer.number(value))
        return describer.describe(value) if self.kind == "value" else describer.number(value)


class Mismatch(NamedTuple):
    """Why the guards failed, and how many facts held before that."""

    progress: int
    reason: str


@cache
def _function_for(kind: str) -> Callable[[Any, Any], Any]:
    function: Callable[[Any, Any], Any] = eval(f"lambda start, key: {STEPS[kind].format('start', 'key')}", SCOPE)
    return function


def all_differ(names: Sequence[str]) -> str:
    """As Python: that no two of these expressions give the same object."""
    return f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}"


def take(step: Step, values: Sequence[Any], frame: Sequence[Any]) -> Any:
    """The value of a step, given those of the earlier ones and of `LOCALS`."""
    if step.kind == "local":
        return frame[LOCALS.index(step.key)]
    key = values[step.key.step] if type(step.key) is Result else step.key
    return _function_for(step.kind)(None if step.start is None else values[step.start], key)


@dataclass(frozen=True)
class Guards:
    settings: dict[str, Any]
    steps: tuple[Step, ...]
    facts: tuple[Fact, ...]  # In the order of their steps.
    expected: tuple[Any, ...]
    conditions: tuple[str, ...]  # On sizes and identities, as Python in which v3 is the value of step 3.
    opaque: tuple[object, ...]  # Keeps alive the objects that are known by their addresses.

    def evaluate(self, frame: Sequence[Any]) -> list[Any] | Mismatch:
        """The value of each step, if the guards hold for this call."""
        settings = private.global_settings()
        if changed := [name for name, value in self.settings.items() if settings[name] != value]:
            return Mismatch(0, f"{changed[0]} changed from {self.settings[changed[0]]} to {settings[changed[0]]}")
        values: list[Any] = []
        describer, progress = Describer(), 0
        try:
            for progress, (fact, expected) in enumerate(zip(self.facts, self.expected, strict=True)):
                while len(values) <= fact.step:
                    values.append(take(self.steps[len(values)], values, frame))
                if (observed := fact.observe(values[fact.step], describer)) != expected:
                    return Mismatch(progress, f"{self.name(fact.step)} changed{_difference(expected, observed)}")
            while len(values) < len(self.steps):
                values.append(take(self.steps[len(values)], values, frame))
        except Exception:
            return Mismatch(progress, f"{self.name(min(len(values), len(self.steps) - 1))} is gone")
        scope = {f"v{number}": value for number, value in enumerate(values)} if self.conditions else {}
        for condition in self.conditions:
            try:
                holds = eval(condition, SCOPE, scope)
            except ArithmeticError:
                holds = False
            if not holds:
                named = STEP_NAME.sub(lambda match: self.name(int(match[1])), condition)
                return Mismatch(len(self.facts), f"{named} no longer holds")
        return values

    def name(self, number: int) -> str:
        """A step as the user might write it."""
        kind, start, key = self.steps[number]
        if start is None:
            return key if isinstance(key, str) else type(key.value).__name__
        base = self.name(start)
        if kind in ("attribute", "own attribute", "defines"):
            return f"{base}.{key}"
        owner, _, table = base.rpartition(".")
        if kind == "item" and table in ("_modules", "_parameters", "_buffers") and isinstance(key, str):
            return f"{owner}.{key}"
        return STEPS[kind].format(base, self.name(key.step) if type(key) is Result else repr(key))


def _difference(old: Any, new: Any) -> str:
    """The first part in which two descriptions differ, if it reads well."""
    if isinstance(old, tuple) and isinstance(new, tuple):
        return next((_difference(*pair) for pair in zip(old, new, strict=False) if pair[0] != pair[1]), "")
    return f" from {old} to {new}" if isinstance(old, str) and isinstance(new, str) else ""
