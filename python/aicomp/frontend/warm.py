"""Writes the function that a warm call runs: the guards, specialised to the objects that last passed them.

Whatever the model holds is *pinned*: a snapshot shows at once that it is the same object as before. The arguments,
and whatever has been seen to keep changing, are read and checked at each call. Failing these checks proves
nothing: the caller then evaluates the guards in full, and has a new function written if they hold.
"""

import ctypes
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private
from aicomp.frontend.fingerprints import ATOMS, Describer, Freedom, describe_tensor, masked
from aicomp.frontend.guards import SCOPE, STEP_NAME, STEPS, Fact, Guards, Result, Step, all_differ, take
from aicomp.frontend.snapshot import Snapshot, version_of
from aicomp.frontend.witnesses import Witnesses

MISS: Any = object()
# One change, such as loading a checkpoint, says little. After two, it is cheaper to check at each call.
RESTLESS_AFTER = 2
_PLAIN_RESULTS = ("has attribute", "overrides", "contains", "length", "size", "stride", "offset", "is", "is not None")


class Changes:
    """How often each thing that was pinned has changed since. Keys are step numbers, "tensors" and dictionaries."""

    def __init__(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._states: dict[Any, Any] = {}

    def is_restless(self, key: Any, state: Any) -> bool:
        self._counts[key] += self._states.get(key, state) != state
        self._states[key] = state
        return self._counts[key] >= RESTLESS_AFTER

    def forget_dicts(self, live: set[int]) -> None:
        for key in [key for key in self._states if isinstance(key, tuple) and key[1] not in live]:
            del self._states[key], self._counts[key]


class WarmCheck:
    """`lines` return MISS unless the guards hold. `names` has the Python for each step's value.

    The arguments come first, since they are what tells one variant of a model from another.
    """

    def __init__(self, guards: Guards, frame: Sequence[Any], values: list[Any], changes: Changes) -> None:
        self.scope: dict[str, Any] = SCOPE | {"MISS": MISS, "describe": lambda value: Describer().describe(value)}
        self.snapshot = Snapshot()
        self.lines: list[str] = []
        self.names = [f"v{number}" for number in range(len(guards.steps))]
        self.pinned = [False] * len(guards.steps)
        self._guards, self._frame, self._values, self._changes = guards, frame, values, changes
        self._seen_dicts: set[int] = set()
        self._witnesses = Witnesses(self.snapshot, self._is_restless)
        self._probed: set[Any] = set()
        self._pinned_tensors: dict[int, tuple[Tensor, Freedom]] = {}
        self._other_tensors: list[Fact] = []
        facts: dict[int, list[Fact]] = {}
        for fact in guards.facts:
            facts.setdefault(fact.step, []).append(fact)
        arguments = _argument_steps(guards.steps)
        self._add_steps(sorted(arguments), facts)
        self.require("unchanged()")
        self._add_steps([number for number in range(len(guards.steps)) if number not in arguments], facts)
        changes.forget_dicts(self._seen_dicts)
        self._add_identities()
        self._add_settings()
        for condition in guards.conditions:
            if not all(self.pinned[int(number)] for number in STEP_NAME.findall(condition)):
                self.require(STEP_NAME.sub(lambda name: self.names[int(name[1])], condition))

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISS")

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def pin_tensors(self, marks: Sequence[tuple[ctypes.c_int64, int]]) -> bool:
        """Checks the pinned tensors. Tells whether their addresses, and these marks, are now pinned too."""
        tensors = [tensor for tensor, _ in self._pinned_tensors.values()]
        state = [*map(private.read_address, tensors), *(mark for _, mark in marks)]
        is_pinned = not self._changes.is_restless("tensors", state)
        is_pinned = is_pinned and all(map(self.snapshot.add_tensor, tensors))
        is_pinned = is_pinned and all(self.snapshot.add_number(cell, mark) for cell, mark in marks)
        if tensors and (not is_pinned or self._guards.settings["grad_mode"]):
            self._check_tensors(
                tensors, [freedom for _, freedom in self._pinned_tensors.values()], f"*{self.constant(tensors)}"
            )
        return is_pinned

    def function(self, call: Sequence[str]) -> Callable[[Any, Any], Any]:
        """The checks and then the lines of `call`, as a function of `args` and `kwargs`."""
        self.scope.update(snapshot=self.snapshot, unchanged=self.snapshot.checker())
        body = ["try:", *(f"    {line}" for line in self.lines)]
        body += ["except Exception:", "    return MISS", *call]
        exec(compile("\n    ".join(["def warm(args, kwargs):", *body]), "<aicomp guards>", "exec"), self.scope)
        function: Callable[[Any, Any], Any] = self.scope.pop("warm")
        return function

    def _is_restless(self, table: dict[Any, Any]) -> bool:
        self._seen_dicts.add(id(table))
        return self._changes.is_restless(("dict", id(table)), version_of(table))

    def _add_steps(self, numbers: Sequence[int], facts: dict[int, list[Fact]]) -> None:
        checked = len(self._other_tensors)
        for number in numbers:
            self._add_step(number, self._guards.steps[number])
            for fact in facts.get(number, ()):
                self._add_fact(fact)
        if new := self._other_tensors[checked:]:
            tensors, names = [self._values[fact.step] for fact in new], [self.names[fact.step] for fact in new]
            self._check_tensors(tensors, [fact.freedom for fact in new], ", ".join(names))

    def _add_step(self, number: int, step: Step) -> None:
        name, value = self.names[number], self._values[number]
        if _is_argument(step):
            self.names[number] = step.key
            return
        key = self._values[step.key.step] if type(step.key) is Result else step.key
        start = None if step.start is None else self._values[step.start]
        is_fixed = all(self.pinned[operand] for operand in _operands(step))
        is_fixed = is_fixed and not isinstance(start, weakref.ref)  # Pinning would keep the object alive.
        is_fixed = is_fixed and not (isinstance(value, (*ATOMS, Tensor)) and self._keeps_changing(number))
        if is_fixed and self._witnesses.cover(step.kind, start, key, value):
            self._pin(number)
            return
        key_name = self.names[step.key.step] if type(step.key) is Result else self.constant(key)
        source = STEPS[step.kind].format("" if step.start is None else self.names[step.start], key_name)
        if is_fixed and take(step, self._values, self._frame) is value and not self._keeps_changing(number):
            self._pin(number)
            if (probe := (step.kind, id(start), key if isinstance(key, str | int) else id(key))) not in self._probed:
                self._probed.add(probe)
                self.require(f"{source} is {name}")
        else:
            self.lines.append(f"{name} = {source}")

    def _keeps_changing(self, number: int) -> bool:
        return self._changes.is_restless(number, id(self._values[number]))

    def _pin(self, number: int) -> None:
        self.scope[f"v{number}"], self.pinned[number] = self._values[number], True

    def _add_fact(self, fact: Fact) -> None:
        name, value, kind = self.names[fact.step], self._values[fact.step], self._guards.steps[fact.step].kind
        is_pinned = self.pinned[fact.step]
        if fact.kind == "tensor":
            if is_pinned:
                self._pinned_tensors[id(value)] = value, fact.freedom
            else:
                self._other_tensors.append(fact)
        elif fact.kind == "value" and _is_container(value) and not (is_pinned and _is_frozen(value)):
            if type(value) is tuple and all(type(key) is str for key in value):
                self.require(f"{name} == {self.constant(value)}")
            else:
                self.require(f"describe({name}) == {self.constant(Describer().describe(value))}")
        elif is_pinned:
            pass
        elif kind in _PLAIN_RESULTS:
            self.require(f"{name} == {value!r}")
        elif type(value) in (int, str) or (type(value) is float and value and value == value):
            self.require(f"type({name}) is {type(value).__name__} and {name} == {self.constant(value)}")
        elif type(value).__module__ == "numpy":
            self.require(f"describe({name}) == {self.constant(Describer().describe(value))}")
        elif type(value) in ATOMS and type(value) not in (bool, type(None), torch.dtype):
            self.require(
                f"type({name}) is {self.constant(type(value))} and repr({name}) == {self.constant(repr(value))}"
            )
        else:
            self.require(f"{name} is {self.constant(value)}")
            self.pinned[fact.step] = True

    def _add_identities(self) -> None:
        """Checks that the tensors which were distinct objects still are, and that no transform is active."""
        tensors = [self._values[fact.step] for fact in self._other_tensors]
        names = [self.names[fact.step] for fact in self._other_tensors]
        if not tensors:
            self.require(f"not {self.constant(private.active_transform)}()")
            return
        self.require(f"{self.constant(torch.autograd.forward_ad)}._current_level < 0")
        distinct = {id(tensor): name for tensor, name in zip(tensors, names, strict=True)}
        unpinned = [name for key, name in distinct.items() if key not in self._pinned_tensors]
        if len(unpinned) > 1:
            self.require(all_differ(unpinned))
        for name in unpinned if self._pinned_tensors else ():
            self.require(f"id({name}) not in {self.constant(frozenset(self._pinned_tensors))}")

    def _check_tensors(self, tensors: Sequence[Tensor], freedoms: Sequence[Freedom], arguments: str) -> None:
        shapes = {number: tensor.shape for number, tensor in enumerate(tensors) if not any(freedoms[number][0])}

        def observe(*tensors: Tensor) -> Any:
            for number, shape in shapes.items():  # The usual difference, and far quicker to see.
                if tensors[number].shape != shape:
                    return None
            return [*map(describe_tensor, tensors, freedoms)]

        def checker(*tensors: Tensor) -> Callable[..., bool]:
            sizes = [masked(tensor.shape, freedom[0]) for tensor, freedom in zip(tensors, freedoms, strict=True)]
            strides = [masked(tensor.stride(), freedom[1]) for tensor, freedom in zip(tensors, freedoms, strict=True)]
            return private.tensor_checker(tensors, sizes, strides)

        self._require_quickly(observe, checker, tensors, arguments)

    def _add_settings(self) -> None:
        self._require_quickly(private.global_settings, lambda: private.GlobalState().check, (), "")
        if devices := private.default_devices():
            self.require(f"{self.constant(private.default_devices)}() == {self.constant(devices)}")
        else:
            self.require(f"not {self.constant(private.function_mode_count)}()")

    def _require_quickly(
        self, observe: Callable[..., Any], checker: Callable[..., Any], examples: Sequence[Any], arguments: str
    ) -> None:
        """PyTorch's quick checks also fail on what does not matter, such as the thread count. Then we make new ones."""
        quick, expected, scope = self.constant(checker(*examples)), observe(*examples), self.scope

        def renew(*values: Any) -> bool:
            if is_same := observe(*values) == expected:
                scope[quick] = checker(*values)
            return bool(is_same)

        self.require(f"{quick}({arguments}) or {self.constant(renew)}({arguments})")


def _is_argument(step: Step) -> bool:
    return step.kind == "local" and step.key != "model"


def _operands(step: Step) -> list[int]:
    return ([] if step.start is None else [step.start]) + ([step.key.step] if type(step.key) is Result else [])


def _argument_steps(steps: Sequence[Step]) -> set[int]:
    """Those that start from nothing but `args` and `kwargs`."""
    found: set[int] = set()
    for number, step in enumerate(steps):
        operands = _operands(step)
        if _is_argument(step) or (operands and found.issuperset(operands)):
            found.add(number)
    return found


def _is_container(value: Any) -> bool:
    return type(value) in (tuple, list, set, frozenset, slice)


def _is_frozen(value: Any) -> bool:
    return type(value) not in (list, set) and (type(value) is not tuple or all(map(_is_frozen, value)))
