"""The time that a call takes."""

import statistics
import time
from collections.abc import Callable


def median_seconds(run: Callable[[], object], budget: float = 0.5) -> float:
    """Over at least four calls after the first, and as many more as the budget of seconds allows."""
    samples: list[float] = []
    deadline = time.perf_counter() + budget
    while len(samples) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])
