"""Turns Dynamo's sources, which say where it found each value, into the steps of our guards."""

import builtins
import types
from collections.abc import Sequence
from typing import Any

from aicomp.frontend.guards import LOCALS, Held, Result, Step, take

_ATTRIBUTE_SOURCES = {
    "TypeDictSource": "__dict__",
    "TypeMROSource": "__mro__",
    "CodeSource": "__code__",
    "ClosureSource": "__closure__",
    "NamedTupleFieldsSource": "_fields",
}
_STEP_SOURCES = {
    "TypeSource": "type",
    "WeakRefCallSource": "call",
    "DataclassFieldsSource": "fields",
    "NumpyTensorSource": "from NumPy",
}
_INDEX_SOURCES = {
    "ConstDictKeySource": "key",
    "NonSerializableSetGetItemSource": "element",
    "ListGetItemSource": "list item",
    "DictSubclassGetItemSource": "dict item",
    "DictGetItemSource": "item",
    "GetItemSource": "item",
}


class UnguardableError(Exception):
    """Dynamo relies on something that our guards cannot express."""


class UncheckedError(Exception):
    """The value belongs to the standard library or to Dynamo itself."""


class NotReachedError(Exception):
    """No step leads to this global yet."""


def kinds_of(source: Any) -> list[str]:
    return [kind.__name__ for kind in type(source).__mro__]


def is_weight(source: Any) -> bool:
    """Whether a tensor is held by the model or by a global, in a place that a step can reach."""
    while hasattr(source, "base"):
        if {"NumpyTensorSource", "FloatTensorSource", "GradSource"}.intersection(kinds_of(source)):
            return False
        source = source.base
    return getattr(source, "local_name", None) == "model" or "GlobalSource" in kinds_of(source)


class Steps:
    """The steps so far, and their values in the call that was traced. `scope` has the globals that Dynamo made."""

    def __init__(self, scope: dict[str, Any], frame: Sequence[Any]) -> None:
        self._scope, self._frame = scope, frame
        self._sources: dict[Any, int] = {}
        self.numbers: dict[Step, int] = {}
        self.values: list[Any] = []
        self.identities: list[int] = []  # Steps that stand for an object only as long as they give that object.
        self.is_portable = True
        for name in LOCALS:
            self.add("local", None, name)

    def locate(self, source: Any) -> int:
        """The step that gives a source's value."""
        try:
            return self.of_source(source)
        except NotReachedError:
            self.hold_by_reference(source)
            return self.of_source(source)

    def locate_value(self, value: Any) -> int:
        """A step that gives this object."""
        found = self.find(value)
        if found is not None:
            return found
        self.is_portable &= isinstance(value, type | types.FunctionType)  # Those are stored by name.
        return self.add("object", None, Held(value))

    def find(self, value: Any) -> int | None:
        if isinstance(value, types.ModuleType):
            return self.add("module", None, value.__name__)
        if value is vars(builtins):
            return self.add("attribute", self.add("module", None, "builtins"), "__dict__")
        step = next((step for step, known in enumerate(self.values) if known is value), None)
        if step is not None:
            self.identities.append(step)
        return step

    def hold_by_reference(self, source: Any) -> None:
        while hasattr(source, "base"):
            source = source.base
        self._sources[source] = self.locate_value(self._scope[source.global_name])

    def add(self, kind: str, start: int | None, key: Any = None) -> int:
        step = Step(kind, start, key)
        if step not in self.numbers:
            try:
                self.values.append(take(step, self.values, self._frame))
            except Exception as error:
                raise UnguardableError(f"{type(error).__name__} while reading a guarded value: {error}") from error
            self.numbers[step] = len(self.numbers)
        return self.numbers[step]

    def of_source(self, source: Any) -> int:
        if source not in self._sources:
            self._sources[source] = self._new_source(source, kinds_of(source))
        return self._sources[source]

    def _new_source(self, source: Any, kinds: list[str]) -> int:
        kind = kinds[0]
        if kind == "LocalSource":
            return LOCALS.index(source.local_name)
        if kind == "ImportSource":
            return self.add("module", None, source.module_name.partition(".")[0])
        if kind in ("GlobalSource", "GlobalWeakRefSource"):
            value = self._scope[source.global_name]
            if isinstance(value, types.ModuleType) and value.__name__.startswith("torch._dynamo"):
                raise UncheckedError
            if (found := self.find(value() if kind == "GlobalWeakRefSource" else value)) is None:
                raise NotReachedError() if kind == "GlobalSource" else UnguardableError("it holds a weak reference")
            return found
        if kind in ("SkipGuardSource", "TorchFunctionModeStackSource"):  # The settings have the default device.
            raise UncheckedError
        if not hasattr(source, "base"):
            raise UnguardableError(f"it reads a {kind}")
        start = self.of_source(source.base)
        if "NNModuleSource" in kinds or kind == "FloatTensorSource":
            return start
        if kind == "CallMethodItemSource":
            return (
                start if type(self.values[start]) is float else self.add("call", self.add("attribute", start, "item"))
            )
        if "AttrSource" in kinds or kind in ("GradSource", *_ATTRIBUTE_SOURCES):
            return self.add("attribute", start, _ATTRIBUTE_SOURCES.get(kind) or source.member)
        if kind == "GenericAttrSource":
            return self.add("own attribute", start, source.member)
        if kind == "DefaultsSource":
            return self.add("item", self.add("attribute", start, source.field), source.idx_key)
        if kind == "TensorPropertySource":
            return self.add(source.prop.name.lower().removeprefix("storage_"), start, source.idx)
        if kind in _STEP_SOURCES:
            return self.add(_STEP_SOURCES[kind], start)
        if kind in _INDEX_SOURCES and not getattr(source, "index_is_slice", False):
            key = Result(self.of_source(source.index)) if "Source" in kinds_of(source.index) else source.index
            return self.add(_INDEX_SOURCES[kind], start, key)
        raise UnguardableError(f"it reads a {kind}")
