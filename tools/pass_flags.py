"""Finds the passes that a command line names: ours, whole pipelines of ours, and MLIR's."""

import difflib
import re
from collections.abc import Mapping, Sequence

from mlir import ir

from aicomp.dialects.context import new_context
from aicomp.errors import CompileError
from aicomp.passes.registry import Pass, upstream

Table = Mapping[str, Sequence[Pass]]


def from_flag(flag: str, ours: Table) -> Sequence[Pass]:
    """`--name`, or `--name="option=value ..."`."""
    name, _, options = flag.lstrip("-").partition("=")
    if name == "pass-pipeline":
        return from_pipeline(options, ours)
    return _find(f"{name}{{{options}}}" if options else name, ours)


def from_pipeline(text: str, ours: Table) -> list[Pass]:
    """As in `builtin.module(graph-cse, func.func(cse), canonicalize{top-down=false})`."""
    wrapped = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    return [found for entry in _split(wrapped[1] if wrapped else text) for found in _find(entry, ours)]


def _split(text: str) -> list[str]:
    entries, depth = [""], 0
    for character in text:
        depth += (character in "({") - (character in ")}")
        if depth < 0:
            break
        if character == "," and not depth:
            entries.append("")
        else:
            entries[-1] += character
    if depth:
        raise CompileError(f"the brackets in the pipeline {text!r} do not match")
    return [entry.strip() for entry in entries if entry.strip()]


def _find(entry: str, ours: Table) -> Sequence[Pass]:
    if entry in ours:
        return ours[entry]
    name = re.split(r"[{(]", entry)[0]
    if name in ours:
        raise CompileError(f"{name} takes no options")
    if nested := [word for word in re.findall(r"(?<=[(,])\s*([\w-]+)", entry) if word in ours]:
        raise CompileError(f"{nested[0]} runs on the whole module, so it cannot be inside {name}(...)")
    if (problem := _try(entry)) is None:
        return [upstream(entry)]
    if "does not refer to a registered pass" in problem and "(" not in entry:
        close = difflib.get_close_matches(name, ours, n=1)
        raise CompileError(f"there is no pass or option {name!r}" + "".join(f": did you mean {c!r}?" for c in close))
    # Like mlir-opt, run a pass that is meant for functions on each function.
    anchor = re.search(r"restricted to '([\w.]+)'", problem)
    if _try(nested_entry := f"{anchor[1] if anchor else 'func.func'}({entry})") is None:
        return [upstream(nested_entry)]
    raise CompileError(f"cannot run {entry!r}: {problem}")


def _try(entry: str) -> str | None:
    """Why the entry cannot be scheduled on a module."""
    with new_context(), ir.Location.unknown():
        try:
            upstream(entry)(ir.Module.create().operation)
        except ValueError as error:
            return str(error).strip()
        except ir.MLIRError as error:  # Otherwise it ran, and only wanted more than an empty module.
            return str(error) if "schedule" in str(error) else None
    return None
