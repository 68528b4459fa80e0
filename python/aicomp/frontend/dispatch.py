"""Finds the code for each call of a compiled model: in memory, on disk, or by compiling it."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from aicomp.frontend import cache, devices, private, progress
from aicomp.frontend.guards import Mismatch
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code
from aicomp.frontend.host import OverlapError
from aicomp.frontend.report import Compilation, Fallback, Journal, Report, refuse
from aicomp.frontend.variant import Recipe, Variant
from aicomp.frontend.warm import MISS

# Sizes become symbolic, so only values that are compiled in, such as a new string at each call, get this far.
COMPILATION_LIMIT = 32


class Dispatcher:
    """Calls `model` through compiled code. Callers try each function in `warm`, and then `run`."""

    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self.model, self.options, self.journal = model, options, Journal()
        self.warm: tuple[Callable[[Any, Any], Any], ...] = ()
        self._variants: list[Variant] = []
        self._broken: dict[Any, Code] = {}  # Kinds of call that are not one graph, with the reason.
        self._inputs_overlap = False
        self._lock = threading.RLock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = (self.model, args, kwargs)
        if transform := private.active_transform():
            return self._run_in_pytorch(frame, f"{transform} is active")
        if self._broken and (note := self._broken.get(self._kind_of(frame))):
            return self._run_in_frames(frame, note)
        with self._lock:
            entry = self._entry(frame)
        return entry(*frame)

    def allow_overlap(self) -> None:
        """Starts again, with code that writes to inputs in the model's own order."""
        with self._lock:
            if not self._inputs_overlap:
                self._inputs_overlap, self._variants, self.warm = True, [], ()

    def _entry(self, frame: Sequence[Any]) -> Callable[..., Any]:
        if private.function_mode_count():
            fallback = Fallback("Python code", "the call", "a torch function mode, such as a default device, is active")
            return lambda *_: self._run_broken(frame, fallback)
        start, mismatches = time.perf_counter(), []
        for variant in self._variants:
            values = variant.recipe.guards.evaluate(frame)
            if not isinstance(values, Mismatch):
                return self._select(variant, frame, values)
            mismatches.append(values)
        if len(self._variants) >= COMPILATION_LIMIT:
            reason = f"it has been compiled {COMPILATION_LIMIT} times; see aicomp.explain for what keeps changing"
            return lambda *_: self._run_in_pytorch(frame, reason)
        reason = "inputs share memory" if self._inputs_overlap else "first call"
        if mismatches:
            reason = max(reversed(mismatches), key=lambda mismatch: mismatch.progress).reason

        key = cache.key_for("call", self.options, self._inputs_overlap, _outline(self.model), self._kind_of(frame))
        stored = self._load(key, frame)
        found = stored or self._compile(key, frame)
        if callable(found):
            return found
        recipe, code = found
        values = recipe.guards.evaluate(frame)
        if isinstance(values, Mismatch):
            fallback = Fallback("the call as one graph", "the call", f"while it was traced, {values.reason}")
            return lambda *_: self._run_broken(frame, fallback)
        self._variants.append(variant := Variant(recipe, code, self.journal))
        entry = self._select(variant, frame, values)
        self.journal.compilations.append(Compilation(reason, recipe.inputs, time.perf_counter() - start, bool(stored)))
        return entry

    def _select(self, variant: Variant, frame: Sequence[Any], values: list[Any]) -> Callable[..., Any]:
        for other in self._variants:
            if other.warm and not other.is_current():
                other.warm = None  # It keeps alive what the model has dropped.
        variant.warm_up(frame, values)
        self.warm = tuple(other.warm for other in self._variants if other.warm)
        self.journal.latest = (variant.code,)
        return variant.entry(values)

    def _load(self, key: str, frame: Sequence[Any]) -> tuple[Recipe, Code] | None:
        best = None
        for recipe in cache.read(key):
            if isinstance(recipe.guards.evaluate(frame), Mismatch):
                continue
            if all(part.target == devices.target_for(part.device, self.options.target) for part in recipe.plan.parts):
                if not any(part.program.size_count for part in recipe.plan.parts):
                    return recipe, recipe.plan.link()
                best = best or recipe  # Code for just these sizes may follow.
        return best and (best, best.plan.link())

    def _compile(self, key: str, frame: Sequence[Any]) -> tuple[Recipe, Code] | Callable[..., Any]:
        with progress.showing(_name_of(self.model)):
            from aicomp.frontend.capture import whole

            histories = [variant.recipe.history for variant in self._variants]
            try:
                recipe, code, is_portable = whole.compile_call(
                    frame, histories, self.options, self._inputs_overlap, self.journal
                )
            except whole.NotWholeError as error:
                fallback, may_be_users = error.fallback, error.may_be_users
                return lambda *_: self._run_broken(frame, fallback, may_be_users)
        if is_portable:
            cache.write(key, recipe)
        return recipe, code

    def _run_broken(self, frame: Sequence[Any], fallback: Fallback, may_be_users: bool = False) -> Any:
        """The first of a kind of call that is not one graph."""
        note, kind = Code(lambda _: tuple, lambda: Report(fallbacks=[fallback])), self._kind_of(frame)
        if may_be_users:
            result = self.model(*frame[1], **frame[2])  # If the fault is the caller's, this raises the usual error.
            self.journal.latest = (note,)
        if not self.options.fallback:
            raise refuse(fallback)
        self._broken[kind] = note
        return result if may_be_users else self._run_in_frames(frame, note)

    def _run_in_frames(self, frame: Sequence[Any], note: Code) -> Any:
        from aicomp.frontend.backend import run_in_frames

        # A model with many breaks has many graphs, and each may be compiled a few times.
        may_compile = len(self.journal.compilations) < 8 * COMPILATION_LIMIT
        return run_in_frames(frame, self.options, self.journal, note, may_compile)

    def _run_in_pytorch(self, frame: Sequence[Any], reason: str) -> Any:
        fallback = Fallback("the whole model", "this call", reason)
        if not self.options.fallback:
            raise refuse(fallback)
        self.journal.notify(fallback)
        self.journal.latest = (Code(lambda _: tuple, lambda: Report(fallbacks=[fallback])),)
        return self.model(*frame[1], **frame[2])

    def _kind_of(self, frame: Sequence[Any]) -> Any:
        """What mostly decides the path that a call takes through the model."""

        def kind(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return type(value).__name__, value.dtype, value.dim(), value.device.type
            return value if value is None or type(value) is bool else type(value).__name__

        _, args, kwargs = frame
        modes = torch.is_grad_enabled(), getattr(self.model, "training", None) is True, private.function_mode_count()
        return modes, *map(kind, args), *((name, kind(value)) for name, value in kwargs.items())


def call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        for warm in dispatcher.warm:
            if (result := warm(args, kwargs)) is not MISS:
                return result
        return dispatcher.run(args, kwargs)
    except OverlapError:
        dispatcher.allow_overlap()
    return dispatcher.run(args, kwargs)


def _name_of(model: Any) -> str:
    return str(getattr(model, "__qualname__", type(model).__qualname__))


def _outline(model: Any) -> Any:
    """Enough to keep different models apart in the cache. The guards decide whether an entry applies."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        weights = [(weight.dtype, *weight.shape) for weight in owner.parameters() if not nn.parameter.is_lazy(weight)]
        return _name_of(model), [type(layer).__name__ for layer in owner.modules()], weights
    code = getattr(model, "__code__", None)
    return _name_of(model), code and (code.co_filename, code.co_firstlineno)
