"""Turns a graph into a program, unless the disk cache has it."""

from collections.abc import Collection
from typing import Any

from aicomp.frontend import cache
from aicomp.runtime.program import Program
from aicomp.target import Target


def text_of(module: Any) -> str:
    return str(module.operation.get_asm(enable_debug_info=True))


def generate(
    text: str, target: Target, disable: Collection[str], module: Any = None, schedule: dict[str, Any] | None = None
) -> Program:
    """`module` is the text already parsed, if the caller has it."""
    key = cache.key_for("program", text, repr(target), sorted(disable), schedule)
    for stored in cache.read(key):
        if isinstance(stored, Program):
            return stored
    # A process that finds all it needs in the cache never loads MLIR.
    from aicomp import pipeline
    from aicomp.dialects.context import parse_module

    program = pipeline.compile_module(module or parse_module(text), target, frozenset(disable), schedule)
    cache.write(key, program)
    return program
