"""Finds the code for each call of a compiled model: in memory, on disk, or by compiling it."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from aicomp.frontend import cache, devices, private, progress, pruning
from aicomp.frontend.examples import Example, describe_call
from aicomp.frontend.guards import Mismatch
from aicomp.frontend.options import Options
from aicomp.frontend.report import Compilation, Fallback, Journal, Report, refuse
from aicomp.frontend.variant import NotWholeError, Recipe, Variant

# Sizes become symbolic, so only values that are compiled in, such as a new string at each call, get this far.
COMPILATION_LIMIT = 32
GRAPH_LIMIT = 8 * COMPILATION_LIMIT  # A model with graph breaks has many graphs, and each may vary.

Frame = tuple[Any, tuple[Any, ...], dict[str, Any]]  # The model, `args` and `kwargs`.


class Dispatcher:
    """Calls `model` through compiled code. Callers try each function in `warm`, and then `run`.

    A call that is one graph becomes a `Variant`. One that has graph breaks or is trained goes through Dynamo's own
    dispatch, frame by frame.
    """

    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self.model, self.options, self.journal = model, options, Journal()
        self.warm: tuple[Callable[[Any, Any], Any], ...] = ()
        self.examples: list[Example] = []  # The arguments of the calls that made variants, for `aicomp.save`.
        self._variants: list[Variant] = []
        self._in_frames: dict[Any, Sequence[Fallback]] = {}  # Kinds of call, and why they are not one graph.
        self._set_up: set[Any] = set()  # The kinds that have had a second chance.
        self._frames: Any = None
        self._is_new = True
        self._inputs_overlap = self._expects_gradients = False
        self._lock = threading.RLock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = (self.model, args, kwargs)
        if transform := private.active_transform():
            return self._run_in_pytorch(frame, f"{transform} is active")
        if self._is_new:
            self._is_new = False
            if _has_lazy_layers(self.model):
                return self._run_model(frame, [])  # Tracing would draw their weights and then rewind the generator.
        if self._in_frames and (notes := self._in_frames.get(self._kind_of(frame))) is not None:
            return self._run_in_frames(frame, notes)
        try:
            with self._lock:
                entry = self._entry(frame)
        except NotWholeError as error:
            fallback, may_be_users = error.fallback, error.may_be_users
        else:
            if entry:
                return entry(*frame)
            reason = f"it has been compiled {COMPILATION_LIMIT} times; see aicomp.explain for what keeps changing"
            return self._run_in_pytorch(frame, reason)
        return self._run_first_in_frames(frame, fallback, may_be_users)

    @property
    def recipes(self) -> list[Recipe]:
        return [variant.recipe for variant in self._variants]

    def allow_overlap(self) -> None:
        """Starts again, with code that writes to inputs in the model's own order."""
        with self._lock:
            if not self._inputs_overlap:
                self._inputs_overlap, self._variants, self.warm = True, [], ()

    def _entry(self, frame: Frame) -> Callable[..., Any] | None:
        start, mismatches = time.perf_counter(), []
        for variant in self._variants:
            values = variant.recipe.guards.evaluate(frame)
            if not isinstance(values, Mismatch):
                return self._select(variant, frame, values)
            mismatches.append(values)
        if len(self._variants) >= COMPILATION_LIMIT:
            return None
        reason = "inputs share memory" if self._inputs_overlap else "first call"
        if mismatches:
            reason = max(reversed(mismatches), key=lambda mismatch: mismatch.progress).reason

        key = cache.key_for("call", self.options, self._inputs_overlap, _outline(self.model), self._kind_of(frame))
        stored = self._load(key, frame)
        recipe = stored or self._compile(key, frame)
        values = recipe.guards.evaluate(frame)
        if isinstance(values, Mismatch):
            raise NotWholeError(Fallback("the call as one graph", "the call", f"while it was traced, {values.reason}"))
        self._variants.append(variant := Variant(recipe, recipe.link(self._recompute), self.journal, self._replay))
        self.examples.append(describe_call(*frame[1:]))
        entry = self._select(variant, frame, values)
        self.journal.history.append(Compilation(reason, recipe.inputs, time.perf_counter() - start, bool(stored)))
        return entry

    def _select(self, variant: Variant, frame: Frame, values: list[Any]) -> Callable[..., Any]:
        for other in self._variants:
            if other.warm and not other.is_current():
                other.warm = None  # It keeps alive what the model has dropped.
        variant.warm_up(frame, values)
        self.warm = tuple(other.warm for other in self._variants if other.warm)
        self.journal.latest = (variant.code.report,)
        return variant.entry(values)

    def _load(self, key: str, frame: Frame) -> Recipe | None:
        best = None
        for recipe in cache.read(key):
            values = recipe.guards.evaluate(frame)
            if (recipe.deferred and self._expects_gradients) or isinstance(values, Mismatch):
                continue
            if recipe.densities != [pruning.densities(values[step]) for step in recipe.weights]:
                continue
            if all(part.target == devices.target_for(part.device, self.options.target) for part in recipe.plan.parts):
                if not any(part.program.size_count for part in recipe.plan.parts):
                    return recipe
                best = best or recipe  # Code for just these sizes may follow.
        return best

    def _compile(self, key: str, frame: Frame) -> Recipe:
        with progress.showing(_name_of(self.model)):
            from aicomp.frontend.capture.whole import compile_call

            histories, may_defer = [variant.recipe.history for variant in self._variants], not self._expects_gradients
            recipe, is_portable = compile_call(frame, histories, self.options, self._inputs_overlap, may_defer)
        if is_portable:
            cache.write(key, recipe)
        return recipe

    def _recompute(self, graph: Callable[..., Any], inputs: list[Any]) -> Any:
        """Gradients are wanted of a call that ran as inference. Later calls will save what their backward needs."""
        with self._lock:
            self._expects_gradients = True
            self._variants = [variant for variant in self._variants if not variant.recipe.deferred]
            self.warm = tuple(variant.warm for variant in self._variants if variant.warm)
        return graph(*inputs) if self.options.fallback else self._run_in_frames((graph, tuple(inputs), {}), ())

    def _run_first_in_frames(self, frame: Frame, fallback: Fallback | None, may_be_users: bool) -> Any:
        notes, kind, hooks = [fallback] if fallback else [], self._kind_of(frame), _hook_count(self.model)
        if may_be_users:
            result = self._run_model(frame, notes)  # If the fault is the caller's, this raises the usual error.
        if fallback and not self.options.fallback:
            raise refuse(fallback)
        self._in_frames[kind] = notes
        result = result if may_be_users else self._run_in_frames(frame, notes)
        if fallback and kind not in self._set_up and _hook_count(self.model) > hooks:
            # It has set itself up, as transformers does for `output_hidden_states`, and may be one graph from now on.
            self._set_up.add(kind)
            self._in_frames.pop(kind, None)
        return result

    def _run_in_frames(self, frame: Frame, notes: Sequence[Fallback]) -> Any:
        from aicomp.frontend.backend import FrameRunner

        if not (may_compile := len(self.journal.history) < GRAPH_LIMIT):
            self._give_notice(Fallback("new graphs", "this call", f"{GRAPH_LIMIT} have been compiled"))
        self._frames = self._frames or FrameRunner(self.options, self.journal)
        return self._frames.run(frame, notes, may_compile)

    def _run_in_pytorch(self, frame: Frame, reason: str) -> Any:
        self._give_notice(fallback := Fallback("the whole model", "this call", reason))
        return self._run_model(frame, [fallback])

    def _replay(self, fallback: Fallback, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = model(*args, **kwargs)
        self.journal.latest = (lambda: Report(fallbacks=[fallback]),)
        self._give_notice(fallback)
        return result

    def _give_notice(self, fallback: Fallback) -> None:
        if not self.options.fallback:
            raise refuse(fallback)
        self.journal.notify(fallback)

    def _run_model(self, frame: Frame, notes: list[Fallback]) -> Any:
        self.journal.latest = (lambda: Report(fallbacks=notes),)
        return self.model(*frame[1], **frame[2])

    def _kind_of(self, frame: Frame) -> Any:
        """What mostly decides the path that a call takes through the model."""

        def kind(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return type(value).__name__, value.dtype, value.dim(), value.device.type, value.requires_grad
            return value if value is None or type(value) is bool else type(value).__name__

        _, args, kwargs = frame
        is_training = getattr(getattr(self.model, "__self__", self.model), "training", None) is True
        modes = torch.is_grad_enabled(), is_training, private.function_mode_count()
        return modes, *map(kind, args), *((name, kind(value)) for name, value in kwargs.items())


def _has_lazy_layers(model: Any) -> bool:
    owner = getattr(model, "__self__", model)
    return isinstance(owner, nn.Module) and any(map(nn.parameter.is_lazy, (*owner.parameters(), *owner.buffers())))


def _hook_count(model: Any) -> int:
    layers = owner.modules() if isinstance(owner := getattr(model, "__self__", model), nn.Module) else ()
    return sum(len(getattr(layer, table)) for layer in layers for table in private.HOOK_TABLES)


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
