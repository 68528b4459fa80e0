"""Lets a graph that has failed hand its whole frame back to Python.

Dynamo's bytecode for a frame calls the graph first, and only then sets attributes, appends to lists and so on. So if
the graph has changed nothing, the original code can run from its start, with its own effects and handlers.
"""

import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.codegen import PyCodegen

from aicomp.frontend.capture.corrections.tracing import current_tracer
from aicomp.frontend.replay import Generators

_STARRED = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)


class RestartError(Exception):
    """Has Python run the frame. `on_return` is called if it then gets to the end."""

    def __init__(self, on_return: Callable[[], None]) -> None:
        super().__init__()
        self.on_return = on_return


@dataclass
class Frame:
    """What a frame's graphs do, so far as they have been compiled. DDP and branches make several of one."""

    is_unchanged: bool = True  # They write to no input, so the next one may raise `RestartError`.
    generators: set[torch.device] = field(default_factory=set)


def current_frame() -> Frame:
    """Called from a backend."""
    if (tracer := current_tracer()) is None:
        return Frame(is_unchanged=False)
    frame: Frame = vars(tracer.output).setdefault("aicomp_frame", Frame())
    return frame


def _parameters(code: types.CodeType) -> tuple[str, ...]:
    count = code.co_argcount + code.co_kwonlyargcount + sum(bool(code.co_flags & flag) for flag in _STARRED)
    return code.co_varnames[:count]


def _saver(generators: Generators) -> Any:
    """Gives a function that gives one which undoes all later draws."""
    return torch.compiler.disable(lambda: partial(generators.restore, generators.states()))  # type: ignore[no-untyped-call]


def _handler(code: types.CodeType, scope: dict[str, Any]) -> Any:
    original = weakref.ref(code)  # The handler is one of the code's globals, and Dynamo removes it when the code goes.

    def handle(found: tuple[Any, ...]) -> Any:
        (error, values, cells, *saved), code = found, original()
        if not isinstance(error, RestartError) or code is None:
            raise error
        for undo_draws in saved:
            undo_draws()
        flags = code.co_flags & ~sum(_STARRED)
        positional = code.replace(co_argcount=len(values), co_kwonlyargcount=0, co_flags=flags)
        result = types.FunctionType(positional, scope, closure=cells)(*values)
        error.on_return()
        return result

    return torch.compiler.disable(handle)  # type: ignore[no-untyped-call]


def _save_generators(writer: Any, frame: Frame) -> list[Any]:
    """Keeps the states of the generators that the frame uses. Gives the instruction that loads them, if any."""
    if not frame.generators:
        return []
    name = writer.tx.output.install_global("__save_generators", _saver(Generators(frame.generators)))
    writer.extend_output([*writer.load_function_name(name, True), *bytecode.create_call_function(0, False)])
    writer.store(variable := writer.new_var("generators"))
    return [writer.create_load(variable)]


def _call_graph(self: Any, name: str) -> None:
    """try: graph(...)
    except BaseException as error: return handler((error, arguments, cells, states of generators))"""
    output, code = self.tx.output, self.tx.f_code
    if (frame := vars(output).get("aicomp_frame")) is None:
        return _dynamo_call_graph(self, name)
    start, end, caught, after = (bytecode.create_instruction("NOP") for _ in range(4))
    start.exn_tab_entry = end.exn_tab_entry = bytecode.InstructionExnTabEntry(start, end, caught, 0, False)
    saved = _save_generators(self, frame)
    self.append_output(start)
    _dynamo_call_graph(self, name)
    self.extend_output([end, bytecode.create_jump_absolute(after), caught])

    def pack(count: int) -> Any:
        return bytecode.create_instruction("BUILD_TUPLE", arg=count)

    values = [(self.create_load_deref if it in code.co_cellvars else self.create_load)(it) for it in _parameters(code)]
    cells = [self.create_load_closure(it) for it in code.co_freevars]
    handler = output.install_global("__restart", _handler(code, self.tx.f_globals))
    self.extend_output([*values, pack(len(values)), *cells, pack(len(cells)), *saved, pack(3 + len(saved))])
    self.extend_output([*self.load_function_name(handler, True, 1), *bytecode.create_call_function(1, False)])
    self.extend_output([bytecode.create_instruction("RETURN_VALUE"), after])


_dynamo_call_graph = PyCodegen.make_call_generated_code
PyCodegen.make_call_generated_code = _call_graph  # type: ignore[method-assign, assignment]
