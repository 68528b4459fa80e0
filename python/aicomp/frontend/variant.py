"""A whole call, compiled: code, and the guards under which it applies."""

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from aicomp.frontend.deferred import Deferred, Recompute
from aicomp.frontend.guards import Guards, Mismatch
from aicomp.frontend.plan import Code, Plan
from aicomp.frontend.replay import Replay
from aicomp.frontend.report import Fallback, Journal, Report
from aicomp.frontend.warm import Changes, WarmCheck


class NotWholeError(Exception):
    """The call cannot be a variant. `fallback` is None if that is only because it is being trained."""

    def __init__(self, fallback: Fallback | None, may_be_users: bool = False) -> None:
        super().__init__(str(fallback))
        self.fallback = fallback
        self.may_be_users = may_be_users  # Tracing met an exception, which eager PyTorch may well raise too.


@dataclass(frozen=True)
class Recipe:
    """All that the disk cache keeps of a call."""

    guards: Guards
    bytecode: types.CodeType  # Takes the model, `args` and `kwargs`; calls the graph; builds the result.
    graph_name: str  # The global by which it calls the graph.
    globals: dict[str, int]  # The guards' step for each of its other globals,
    weights: tuple[int, ...]  # and for each weight.
    plan: Plan | None  # None if no tensor is computed.
    inputs: str
    history: bytes  # The sizes seen up to this call, pickled, so that loading a recipe need not import Dynamo.
    deferred: Deferred | None  # If autograd is on, though the plan is for inference.
    replay: Replay | None
    densities: list[Any]  # How pruned each weight was. The code is right for any others, but may be slower.

    def link(self, recompute: Recompute) -> Code:
        code = self.plan.link() if self.plan else Code(lambda _: tuple, Report)
        return self.deferred.around(code, recompute) if self.deferred else code


class Variant:
    """A recipe at work on one model. `again` makes a call that has failed in PyTorch: see `Replay.around`."""

    def __init__(self, recipe: Recipe, code: Code, journal: Journal, again: Callable[..., Any]) -> None:
        self.recipe, self.code = recipe, code
        self.warm: Callable[[Any, Any], Any] | None = None
        self.is_current: Callable[[], object] = bool  # Whether the model is as `warm` expects.
        self._journal, self._again, self._changes = journal, again, Changes()

    def entry(self, values: list[Any]) -> Callable[..., Any]:
        """A function of the model, `args` and `kwargs`, for a call whose guards' steps gave these values."""
        return self._entries(values)([values[step] for step in self.recipe.weights])

    def _entries(self, values: list[Any]) -> Callable[[Sequence[Tensor]], Callable[..., Any]]:
        scope = {name: values[step] for name, step in self.recipe.globals.items()}
        bytecode, name, bind = self.recipe.bytecode, self.recipe.graph_name, self.code.bind
        replay, again = self.recipe.replay, self._again

        def entry(weights: Sequence[Tensor]) -> Callable[..., Any]:
            function = types.FunctionType(bytecode, {**scope, name: bind(weights)})
            return replay.around(function, again) if replay else function

        return entry

    def warm_up(self, frame: Sequence[Any], values: list[Any]) -> None:
        """Writes `warm` for the objects of this call."""
        recipe, weights = self.recipe, [values[step] for step in self.recipe.weights]
        entries = self._entries(values)
        entry = entries(weights)
        check = WarmCheck(recipe.guards, frame, values, self._changes)
        watches = [launcher.watch for launcher in self.code.launchers]
        are_held = all(check.pinned[step] for step in recipe.weights)  # Or their memory may go before it is read.
        is_pinned = check.pin_tensors([mark for watch in watches if watch and are_held for mark in watch.marks])
        is_pinned &= all(watch and watch.is_complete for watch in watches)
        if is_pinned and are_held:
            callee = check.constant(entry)
            for writes in [watch.raw_writes for watch in watches if watch]:
                check.snapshot.add_copies(writes.copies)
                if writes.has_pages:
                    check.require(f"{check.constant(writes.spare_pages)}()")
        else:
            callee = f"{check.constant(entries)}(({''.join(f'{check.names[step]}, ' for step in recipe.weights)}))"
        note = f"{check.constant(self._journal)}.latest = {check.constant((self.code.report,))}"
        warm = check.function([note, f"return {callee}({check.names[0]}, args, kwargs)"])

        # Another thread may have changed the model between the guards and the snapshot.
        entries(weights)
        again = recipe.guards.evaluate(frame)
        is_same = not isinstance(again, Mismatch) and all(again[step] is values[step] for step in recipe.weights)
        if is_same and (not is_pinned or watches == [launcher.watch for launcher in self.code.launchers]):
            self.warm, self.is_current = warm, check.scope["unchanged"]
