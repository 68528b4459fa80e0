"""A stochastic search, by measurement, over the decisions that the cost model makes: `tune=True`.

Most trials change a tile, a task or a loop order in every kernel at once, and keep the changes whose own kernels got
faster. The others change a layout, an algorithm or a fusion, and are judged by the whole call.
"""

import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from aicomp import pipeline
from aicomp.dialects.context import parse_module
from aicomp.dialects.types import get_attribute
from aicomp.passes.cpu.pipeline import describe
from aicomp.passes.lower.calls import calls_in, entry_points
from aicomp.runtime.cpu import record_kernels
from aicomp.runtime.program import Program
from aicomp.target import CpuTarget

DEFAULT_SECONDS = 60.0
STRUCTURAL = ("algorithm", "lanes", "fuse")  # The decisions that change which kernels there are.
KERNEL_GAIN, CALL_GAIN = 0.98, 0.995  # A smaller gain than this is taken for noise.
TOLERANCE = 5e-5  # The relative distance from the default schedule's results, in float32.
ROUNDS, ROUND_SECONDS = 5, 0.02
BAR_WIDTH = 20

Run = Callable[[], Sequence[Any]]


@dataclass
class Candidate:
    schedule: dict[str, Any]
    program: Program
    options: dict[str, Sequence[Any]]
    keys: list[Sequence[str]]  # The decisions inside each kernel.
    run: Run


def tune(
    graph: str,
    target: CpuTarget,
    disable: Collection[str],
    bind: Callable[[Program], Run],
    seconds: float = DEFAULT_SECONDS,
    report: Callable[[str], None] = lambda text: None,
) -> tuple[Program, dict[str, Any]]:
    """The fastest program found, and the schedule that gives it.

    `bind(program)` gives a function that runs it on real inputs, and returns outputs that NumPy can read.
    """

    def build(schedule: dict[str, Any]) -> Candidate:
        module = parse_module(graph)
        with module.context, ir.Location.unknown():
            for stage in pipeline.run_stages(module, target, frozenset(disable), schedule):
                if stage == "linalg":
                    finish, options = describe(module.operation), get_attribute(module.operation, "options", {})
                    calls = calls_in(entry_points(module.operation)[-1])
                    keys = [get_attribute(call.operation, "decisions", ()) for call in calls]
            program = finish(module.operation)
        applied = {key: value for key, value in schedule.items() if key in options}
        return Candidate(applied, program, options, keys, bind(program))

    start, rng, speed_up = time.monotonic(), random.Random(0), 1.0
    best = build({})
    expected = [np.array(output) for output in best.run()]
    tried: Counter[tuple[str, Any]] = Counter()
    while best.options and (elapsed := time.monotonic() - start) < seconds:
        report(f"tuning [{'#' * int(BAR_WIDTH * elapsed / seconds):{BAR_WIDTH}}] {speed_up:.2f}x")
        changes = _mutate(best, tried, rng)
        trial = build(best.schedule | changes)
        if len(changes) > 1 and len(trial.keys) == len(best.keys):
            if not (changes := _helpful(changes, best, trial)):
                continue
            trial = build(best.schedule | changes)
        if _agrees(trial.run(), expected) and all((ratio := _time_ratio(trial, best)) < CALL_GAIN for _ in range(2)):
            best, speed_up = trial, speed_up / ratio
    return best.program, best.schedule


def _mutate(best: Candidate, tried: Counter[tuple[str, Any]], rng: random.Random) -> dict[str, Any]:
    def pick(keys: Sequence[str]) -> tuple[str, Any]:
        """One of the least tried changes, leaning to those that the cost model ranks high."""
        changes = [
            (tried[key, option] + rng.random() * (rank + 1) / 8, key, option)
            for key in keys
            for rank, option in enumerate(best.options[key])
            if option != best.schedule.get(key, best.options[key][0])
        ]
        _, key, option = min(changes, key=lambda change: change[0])
        tried[key, option] += 1
        return key, option

    structural = [key for key in best.options if key.startswith(STRUCTURAL)]
    local = [keys for keys in dict.fromkeys(best.keys) if keys]
    if not local or (structural and rng.random() < 0.35):
        return dict([pick(structural or list(best.options))])
    return dict(map(pick, local))


def _helpful(changes: dict[str, Any], best: Candidate, trial: Candidate) -> dict[str, Any]:
    ticks: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for candidate in (best, trial) * ROUNDS:
        candidate.run()
        with record_kernels() as recording:
            _seconds(candidate.run)
        for number, (_, spent) in enumerate(recording):
            ticks[candidate is trial, number % len(best.keys)].append(spent)

    def total(is_trial: bool, key: str) -> float:
        return sum(statistics.median(ticks[is_trial, number]) for number, keys in enumerate(best.keys) if key in keys)

    return {key: option for key, option in changes.items() if total(True, key) < KERNEL_GAIN * total(False, key)}


def _seconds(run: Run) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while len(samples) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median_low(samples)


def _time_ratio(trial: Candidate, best: Candidate) -> float:
    """The two take turns, so that both meet the same noise."""
    return statistics.median(_seconds(trial.run) / _seconds(best.run) for _ in range(ROUNDS))


def _agrees(outputs: Sequence[Any], expected: Sequence[np.ndarray]) -> bool:
    def close(actual: np.ndarray, wanted: np.ndarray) -> bool:
        if wanted.dtype.kind != "f":
            return np.array_equal(actual, wanted)
        finite = np.isfinite(wanted)
        error = np.linalg.norm(actual[finite].astype(float) - wanted[finite])
        is_near = error <= TOLERANCE * np.linalg.norm(wanted[finite].astype(float))
        return bool(is_near) and np.array_equal(actual[~finite], wanted[~finite], equal_nan=True)

    return all(close(np.asarray(actual), wanted) for actual, wanted in zip(outputs, expected, strict=True))
