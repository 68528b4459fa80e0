"""A line on the terminal while a long compilation runs."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

QUIET_SECONDS = 1.0  # A shorter compilation shows nothing.
_TICK_SECONDS = 0.2
_stage: ContextVar[list[str] | None] = ContextVar("stage", default=None)


def stage(name: str) -> None:
    """Says what the compilation is doing now."""
    if current := _stage.get():
        current[0] = name


@contextmanager
def showing(subject: str) -> Iterator[None]:
    stream = sys.stderr
    if _stage.get() or stream is None or not stream.isatty():
        yield
        return
    current, finished, start = ["tracing"], threading.Event(), time.monotonic()
    subject = "".join(filter(str.isprintable, subject))[:32]

    def show() -> None:
        with suppress(OSError, ValueError):  # The terminal may go away.
            if finished.wait(QUIET_SECONDS):
                return
            while not finished.is_set():
                seconds = time.monotonic() - start
                print(f"\raicomp: {subject}: {current[0]}, {seconds:.0f} s\x1b[K", end="", file=stream, flush=True)
                finished.wait(_TICK_SECONDS)
            print("\r\x1b[K", end="", file=stream, flush=True)

    thread, token = threading.Thread(target=show, daemon=True), _stage.set(current)
    thread.start()
    try:
        yield
    finally:
        _stage.reset(token)
        finished.set()
        thread.join()
