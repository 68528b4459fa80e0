"""What it takes for a traced graph to fail as the model does in eager PyTorch."""

import ast
import builtins
import linecache
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from aicomp.frontend import private
from aicomp.frontend.capture.recorder import BOOKKEEPING
from aicomp.frontend.capture.retrace import Traced
from aicomp.frontend.replay import Replay
from aicomp.frontend.report import PYTHON, Fallback, user_line

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_DRAWING_FROM_NUMBERS = (
    "aten.rand",
    "aten.native_dropout",
    "aten.bernoulli.p",
    "aicomp.bernoulli",
    "aten.bernoulli_.float",
)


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


def changes_inputs(traced: Traced) -> bool:
    return any(node.meta.get("is_irreversible") for node in traced.graph.nodes) or bool(written_afterwards())


def written_afterwards() -> list[int]:
    """For a forward graph, AOTAutograd makes the writes. These are the positions of the inputs that get one."""
    derived = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return list(derived.mutated_inp_runtime_indices) if derived else []


def replay_for(traced: Traced) -> Replay | None:
    """None if the graph cannot fail, or cannot be run again."""
    if not _fallible(traced) or fails_after_changes(traced):
        return None
    return Replay(random_devices(traced))


def random_devices(traced: Traced) -> tuple[torch.device, ...]:
    """Those whose generators it draws from."""
    return tuple(dict.fromkeys(_random_devices(traced)))


def _random_devices(traced: Traced) -> Iterator[torch.device]:
    for node in traced.graph.nodes:
        if "host" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            value = node.meta["val"]
            device = (value if isinstance(value, torch.Tensor) else value[0]).device
            yield from [device] * (device.type != "meta")
        for branch in node.args:
            if isinstance(branch, Traced):
                yield from _random_devices(branch)


def need_for_python(graph: Traced | fx.GraphModule, has_python_effects: bool) -> Fallback | None:
    """Why only Python can leave things as eager would, should the graph fail where the call cannot be made again.
    Of a graph that could not be decomposed, any node may fail."""
    is_compiled = isinstance(graph, Traced)
    nodes = filter(_depends_on_values, _fallible(graph)) if isinstance(graph, Traced) else graph.graph.nodes
    for node in nodes:
        stack = node.meta.get("stack_trace") or ""
        if not is_compiled and node.target is torch._assert_async:
            return Fallback(PYTHON, user_line(stack), "the graph's form of `assert` raises another error")
        if has_python_effects:
            return Fallback(PYTHON, user_line(stack), "if it fails, the Python before it must have taken effect")
        for file, line in _FRAME.findall(stack):
            source = "" if file.startswith(private.FOLDER) else "".join(linecache.getlines(file))
            if any(int(line) in lines for lines in _handled_lines(source, is_compiled)):
                return Fallback(PYTHON, f"{file}:{line}", "a `try` or `with` around it must see its errors")
    return None


def _depends_on_values(node: fx.Node) -> bool:
    return not any(name in str(node.target) for name in _DRAWING_FROM_NUMBERS)


@lru_cache(64)
def _handled_lines(source: str, is_compiled: bool) -> list[range]:
    try:
        statements = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited, or is a notebook's cell.
        return []
    return [
        range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1)
        for statement in statements
        if isinstance(statement, ast.Try | ast.With) and _handles_errors(statement, is_compiled)
    ]


def _handles_errors(statement: ast.Try | ast.With, is_compiled: bool) -> bool:
    if isinstance(statement, ast.With):  # Compiled code never enters one such as `torch.no_grad()`.
        return not (is_compiled and all(ast.unparse(it.context_expr).startswith("torch.") for it in statement.items))
    return bool(statement.finalbody) or any(_may_catch(handler.type) for handler in statement.handlers)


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
