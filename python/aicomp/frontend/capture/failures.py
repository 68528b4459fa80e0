"""What it takes for a traced graph to fail as the model does in eager PyTorch."""

import ast
import builtins
import linecache
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

from aicomp.frontend.capture.recorder import BOOKKEEPING
from aicomp.frontend.capture.retrace import Traced
from aicomp.frontend.replay import Replay

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent) + "/"


def _fallible(traced: Traced) -> list[fx.Node]:
    return [
        node
        for node in traced.graph.nodes
        if node.meta.get("may_fail") or node.meta.get("host", BOOKKEEPING) != BOOKKEEPING
    ]


def fails_after_changes(traced: Traced) -> bool:
    """Whether it may fail once it has done what cannot be undone, such as calling an operator that writes an input."""
    first = next((node for node in traced.graph.nodes if node.meta.get("is_irreversible")), None)
    return first is not None and any(node >= first for node in _fallible(traced))


def replay_for(traced: Traced) -> Replay | None:
    """None if the graph cannot fail, or cannot be run again."""
    if not _fallible(traced) or fails_after_changes(traced):
        return None
    return Replay(tuple(dict.fromkeys(_random_devices(traced))))


def _random_devices(traced: Traced) -> Iterator[torch.device]:
    for node in traced.graph.nodes:
        if "host" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            value = node.meta["val"]
            device = (value if isinstance(value, torch.Tensor) else value[0]).device
            yield from [device] * (device.type != "meta")
        for branch in node.args:
            if isinstance(branch, Traced):
                yield from _random_devices(branch)


def catching_line(traced: Traced) -> str | None:
    """A line of the model, as "file:line", that may fail inside a `try` which would catch the error."""
    for node in _fallible(traced):
        for file, line in _FRAME.findall(node.meta.get("stack_trace") or ""):
            source = "" if file.startswith(_TORCH) else "".join(linecache.getlines(file))
            if any(int(line) in lines for lines in _caught_lines(source)):
                return f"{file}:{line}"
    return None


@lru_cache(64)
def _caught_lines(source: str) -> list[range]:
    try:
        statements = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited, or is a notebook's cell.
        return []
    return [
        range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1)
        for statement in statements
        if isinstance(statement, ast.Try) and any(_may_catch(handler.type) for handler in statement.handlers)
    ]


def _may_catch(kinds: ast.expr | None) -> bool:
    if isinstance(kinds, ast.Tuple):
        return any(map(_may_catch, kinds.elts))
    kind = getattr(builtins, kinds.id, None) if isinstance(kinds, ast.Name) else None
    return not isinstance(kind, type) or issubclass(IndexError, kind) or issubclass(RuntimeError, kind)


def run_eagerly(module: fx.GraphModule, *inputs: Any) -> Any:
    """Runs one of Dynamo's graphs in PyTorch."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), ExitStack() as entered:
        return _Unwinding(module, entered).run(*inputs)


class _Unwinding(fx.Interpreter):
    """In a graph, a `with` block is a call to enter it and one to leave it. An error must not skip the second."""

    def __init__(self, module: fx.GraphModule, entered: ExitStack) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._entered = entered
        self._exits: list[ExitStack] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name in ("_exit_autocast", "_exit_inference_mode") and self._exits:
            return self._exits.pop().close()
        result = super().call_function(target, args, kwargs)
        if name in ("_enter_autocast", "_enter_inference_mode"):
            self._exits.append(self._entered.enter_context(ExitStack()))
            self._exits[-1].push(result)
        return result
