"""Seeing inside a compiled model: `explain`, `check` and `profile_kernels`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from aicomp.frontend.module import dispatcher_of
from aicomp.frontend.report import Report
from aicomp.runtime.cpu import record_kernels
from aicomp.runtime.saved import SavedModel

_MOST_CALLS, _LEAST_CALLS, _BUDGET_SECONDS = 101, 3, 0.5


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The kernels of the latest call with their times, its fallbacks, and the reason for each compilation.

    It prints well, shows as a page in a notebook, and has a `save` method that writes that page.
    Given the model's arguments too, it calls the model several times and reports the median times.
    """
    describe = _describer(compiled)
    if not args and not kwargs:
        return describe()
    compiled(*args, **kwargs)
    for sample in filter(None, (part.sample for part in describe().parts)):
        sample.drop()  # The error from quantisation is then measured on these arguments.
    calls, deadline = 0, time.perf_counter() + _BUDGET_SECONDS
    with record_kernels() as recording:
        while calls < _LEAST_CALLS or (calls < _MOST_CALLS and time.perf_counter() < deadline):
            compiled(*args, **kwargs)
            calls += 1
    ticks = defaultdict(list)
    for kernel, spent in recording:
        ticks[id(kernel)].append(spent)  # Equal kernels are still separate launches.
    report = describe()
    report.calls_timed = calls
    return report.timed([statistics.median(ticks[id(k)]) if id(k) in ticks else None for k in report.kernels])


def _describer(compiled: Any) -> Callable[[], Report]:
    if isinstance(compiled, SavedModel):
        return lambda: _of_saved(compiled)
    dispatcher = dispatcher_of(compiled) or dispatcher_of(getattr(compiled, "__func__", None))
    if dispatcher is None:
        raise TypeError(f"aicomp.explain takes what aicomp.compile returned, not a plain {type(compiled).__name__}")

    def describe() -> Report:
        report = dispatcher.journal.report()
        report.title = getattr(compiled, "__name__", type(compiled).__name__)
        report.model = dispatcher.model
        return report

    return describe


def _of_saved(model: SavedModel) -> Report:
    if model.latest is None:
        return Report()
    executable, sizes = model.latest
    workspace = executable.program.workspace_bytes(tuple(sizes), model.threads)
    report = Report(list(executable.program.kernels), workspace_bytes=workspace, title="A saved model")
    return report.timed(executable.latest_ticks())
