"""Finds what a snapshot must cover for a step of the guards to keep its value."""

import gc
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from aicomp.frontend.snapshot import Snapshot

_IMMUTABLE_TYPE = 1 << 8
_PLAIN_LOOKUPS: Any = (object.__getattribute__, types.ModuleType.__getattribute__, type.__getattribute__)
_PLAIN_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType)
_READ_ONLY = {
    types.FunctionType: ("__globals__", "__closure__"),
    types.MethodType: ("__func__", "__self__"),
    types.ModuleType: ("__dict__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_FIELDS = {types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__"), types.CellType: ("cell_contents",)}


def is_mutable(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


class Witnesses:
    """`is_restless` names the dictionaries that change too often to be worth covering."""

    def __init__(self, snapshot: Snapshot, is_restless: Callable[[dict[Any, Any]], bool]) -> None:
        self._snapshot, self._is_restless = snapshot, is_restless
        self._classes: dict[type, bool] = {}
        self.dicts: dict[int, dict[Any, Any]] = {}

    def cover(self, kind: str, start: Any, key: Any, value: Any) -> bool:
        """Whether, from now on, the step gives the same from `start` for as long as the snapshot holds."""
        if kind in ("is", "is not None", "object", "module", "local", "constant"):
            return True
        if kind == "type":
            return self._type(start)
        if kind in ("attribute", "own attribute", "has attribute"):
            return self._attribute(start, key, value, is_direct=kind == "own attribute")
        if kind in ("overrides", "defines"):
            return self._namespace(start)
        if kind not in ("item", "dict item", "contains", "length", "key", "keys", "element"):
            return False
        if type(start) in (tuple, frozenset):
            return True
        if type(start) is types.MappingProxyType:
            start = gc.get_referents(start)[0]
        if type(start) is OrderedDict and kind == "keys":
            return len(start) < 2 and self._dict(start)  # `move_to_end` leaves its version alone.
        if kind == "dict item" or (kind == "key" and not isinstance(start, OrderedDict)):
            return self._dict(start)  # These read a subclass as a plain dictionary.
        return type(start) in (dict, OrderedDict) and kind != "element" and self._dict(start)

    def _dict(self, table: dict[Any, Any]) -> bool:
        if id(table) not in self.dicts:
            if self._is_restless(table) or not self._snapshot.add_dict(table):
                return False
            self.dicts[id(table)] = table
        return True

    def _type(self, value: Any) -> bool:
        is_fixed = not is_mutable(type(value)) and not isinstance(value, types.ModuleType)
        return is_fixed or self._snapshot.add_type(value)

    def _namespace(self, value: Any) -> bool:
        """`vars(value)`"""
        table = getattr(value, "__dict__", None)
        if isinstance(value, type):
            return not is_mutable(value) or self._dict(gc.get_referents(table)[0])  # What the read-only proxy wraps.
        return type(table) is dict and self._snapshot.add_field(value, id(table)) and self._dict(table)

    def _class(self, kind: type) -> bool:
        """Every attribute that the class has or inherits."""
        if kind not in self._classes:
            has_order = not is_mutable(kind) or self._snapshot.add_field(kind, id(kind.__mro__))
            self._classes[kind] = has_order and all(map(self._namespace, kind.__mro__))
        return self._classes[kind]

    def _attribute(self, start: Any, name: str, value: Any, is_direct: bool) -> bool:
        kind = type(start)
        if name in _READ_ONLY.get(kind, ()) or (name == "__dict__" and isinstance(start, type)):
            return True
        if name in _FIELDS.get(kind, ()) or (name == "__mro__" and isinstance(start, type)):
            return value is not None and self._snapshot.add_field(start, id(value))
        if not (is_direct or kind.__getattribute__ in _PLAIN_LOOKUPS) or not (self._type(start) and self._class(kind)):
            return False
        if name in ("__class__", "__dict__") and not isinstance(start, type):
            return value is kind if name == "__class__" else value is vars(start) and self._namespace(start)
        classes = (*kind.__mro__, *start.__mro__) if isinstance(start, type) else kind.__mro__
        inherited = [vars(base)[name] for base in classes if name in vars(base)]
        if any(hasattr(type(item), "__get__") and type(item) not in _PLAIN_DESCRIPTORS for item in inherited):
            return False
        if isinstance(start, type):
            return bool(inherited) and self._class(start)
        if not self._namespace(start):
            return False
        if inherited or name in vars(start):
            return True
        last_resort = getattr(kind, "__getattr__", None)
        if last_resort is nn.Module.__getattr__:
            return all(self._dict(vars(start)[table]) for table in ("_parameters", "_buffers", "_modules"))
        return last_resort is None and not isinstance(start, types.ModuleType)
