"""Seeing inside a compiled model."""

from collections.abc import Callable
from typing import Any

from aicomp.frontend.module import dispatcher_of
from aicomp.frontend.report import Report


def explain(compiled: Callable[..., Any]) -> Report:
    """The kernels and fallbacks of the latest call, and the reason for each compilation. It prints well."""
    dispatcher = dispatcher_of(compiled) or dispatcher_of(getattr(compiled, "__func__", None))
    if dispatcher is None:
        raise TypeError(f"aicomp.explain takes what aicomp.compile returned, not a plain {type(compiled).__name__}")
    return dispatcher.journal.report()
