"""Spares a model whose calls mostly fail the test of Winograd's algorithm from starting each of them twice."""

from collections.abc import Callable

import torch

from aicomp.runtime.program import Status

PATIENCE = 3  # Failures, net of successes, after which calls are skipped.
LONGEST_PAUSE = 6  # As a power of two, in calls.
_NOT_FINITE = int(Status.NOT_FINITE)


class Backoff:
    """Threads share its counts without a lock, since a lost update costs only time."""

    def __init__(self) -> None:
        self._failures = self._pause = 0

    def around(self, run: Callable[..., int]) -> Callable[..., int]:
        """During a pause it fails at once, and so leaves the call to the other code."""

        def attempt(*arguments: int) -> int:
            if self._pause > 0 and not torch.are_deterministic_algorithms_enabled():
                self._pause -= 1
                return _NOT_FINITE
            if (status := run(*arguments)) == _NOT_FINITE:
                failures = self._failures = min(self._failures + 1, PATIENCE + LONGEST_PAUSE)
                self._pause = 1 << failures >> PATIENCE
            elif self._failures > 0:
                self._failures -= 1
            return status

        return attempt
