"""What `aicomp.compile` returns."""

import contextlib
import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from aicomp.frontend.dispatch import Dispatcher
from aicomp.frontend.host import OverlapError
from aicomp.frontend.options import Options
from aicomp.frontend.warm import MISS

_CACHES = ("_aicomp_forward", "_aicomp_decoder")  # What a compiled module makes when it first needs it.


def wrap(model: Any, options: Options) -> Any:
    model = dispatcher.model if (dispatcher := dispatcher_of(model)) else model
    if not isinstance(model, nn.Module):
        return CompiledFunction(model, options)
    return wrap_module(model, Dispatcher(model, options), _behaviour_for(model))


def wrap_module(model: nn.Module, dispatcher: Dispatcher, behaviour: type | None = None) -> Any:
    compiled: Any = object.__new__(_compiled_class(type(model), behaviour or CompiledModule))
    object.__setattr__(compiled, "__dict__", vars(model))
    object.__setattr__(compiled, "_aicomp", dispatcher)
    for name in _CACHES:
        object.__setattr__(compiled, name, None)
    return compiled


def _behaviour_for(model: nn.Module) -> type:
    """transformers is an optional dependency, and a model that comes from it has imported it."""
    generation = sys.modules.get("transformers.generation.utils")
    if generation and isinstance(model, generation.GenerationMixin):
        with contextlib.suppress(ImportError):  # Its caches were different before version 4.56.
            from aicomp.generation.model import GeneratingModule

            return GeneratingModule
    return CompiledModule


def dispatcher_of(compiled: Any) -> Dispatcher | None:
    return compiled._aicomp if issubclass(type(compiled), _Compiled) else None


class _Compiled:
    __slots__ = ()
    _aicomp: Dispatcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # It is part of something larger that is being compiled.
            return self._aicomp.model(*args, **kwargs)
        try:
            for warm in self._aicomp.warm:
                if (result := warm(args, kwargs)) is not MISS:
                    return result
            return self._aicomp.run(args, kwargs)
        except OverlapError:
            self._aicomp.allow_overlap()
        return self._aicomp.run(args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (self._aicomp.model, self._aicomp.options)

    def __copy__(self) -> Any:
        return wrap(copy.copy(self._aicomp.model), self._aicomp.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap(copy.deepcopy(self._aicomp.model, memo), copy.deepcopy(self._aicomp.options, memo))


class CompiledFunction(_Compiled):
    """A compiled function, with its name, signature and documentation. In a class, it acts as a method."""

    __slots__ = ("__dict__", "__weakref__", "_aicomp")

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._aicomp = Dispatcher(function, options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._aicomp.model, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in (path := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, name, None)
        # As a decorator, it has taken the name by which the function would be pickled.
        return path if found is self else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"aicomp.compile({self._aicomp.model!r})"


class CompiledModule(_Compiled):
    """Mixed into the module's own class. An instance shares the module's `__dict__`, so the two have the same
    weights, hooks and mode at all times, and methods such as `generate` call compiled code."""

    __slots__ = ()
    _aicomp_forward: CompiledFunction | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # As when a `Sequential` is sliced.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._aicomp.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._aicomp.model, name, value)

    # It stands for the module in tables that are keyed by modules, such as the one where FSDP keeps its state.
    def __hash__(self) -> int:
        return hash(self._aicomp.model)

    def __eq__(self, other: object) -> bool:
        dispatcher = dispatcher_of(other)
        return bool(self._aicomp.model == (dispatcher.model if dispatcher else other))

    def __delattr__(self, name: str) -> None:
        delattr(self._aicomp.model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._aicomp.model)

    @property
    def forward(self) -> Callable[..., Any]:
        forward: Callable[..., Any] = self._aicomp.model.forward  # type: ignore[attr-defined]
        if is_dynamo_compiling():
            return forward
        compiled = self._aicomp_forward
        if compiled is None or compiled._aicomp.model != forward:
            compiled = CompiledFunction(forward, self._aicomp.options)
            compiled._aicomp.journal = self._aicomp.journal
            object.__setattr__(self, "_aicomp_forward", compiled)
        return compiled


_classes: weakref.WeakValueDictionary[tuple[int, type], type] = weakref.WeakValueDictionary()


def _compiled_class(kind: type, behaviour: type) -> type:
    if (compiled := _classes.get((id(kind), behaviour))) is None:
        members = {"__slots__": ("_aicomp", *_CACHES), "__module__": kind.__module__, "__doc__": kind.__doc__}
        compiled = types.new_class(kind.__name__, (behaviour, kind), exec_body=lambda scope: scope.update(members))
        _classes[id(kind), behaviour] = compiled
    return compiled
