"""Dynamo's generators, whose modes and `finally` blocks would not begin and end when Python's do."""

import dis
import inspect
from typing import Any

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import functions
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from aicomp.frontend.capture.corrections.tracing import (
    is_library,
    leave_to_python,
)
from aicomp.frontend.capture.corrections.work import corrects


@corrects(ContextWrappingVariable, "call_function")
def _decorate(dynamos: Any, mode: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The mode would end before the generator had begun to run."""
    if any(
        isinstance(it, functions.BaseUserFunctionVariable) and it.get_code().co_flags & inspect.CO_GENERATOR
        for it in args
    ):
        leave_to_python("a generator that is decorated with a mode")
    return dynamos(mode, tx, args, kwargs)


@corrects(functions.LocalGeneratorObjectVariable, "__init__")
def _make_generator(dynamos: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
    dynamos(generator, *args, **kwargs)
    tracer = generator.inline_tracer
    if not is_library(tracer) and dis.opmap["PUSH_EXC_INFO"] in tracer.f_code.co_code[::2]:
        vars(tracer.output).setdefault("aicomp_generators", []).append(generator)


@corrects(OutputGraph, "compile_subgraph")
def _end_graph(dynamos: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Python leaves a generator's `try` and `with` blocks as soon as it is dropped."""
    for generator in vars(output).get("aicomp_generators", ()):
        if not _has_ended(generator.inline_tracer):
            leave_to_python("a generator that is left inside a `try` or `with`")
    return dynamos(output, *args, **kwargs)


def _has_ended(tracer: Any) -> bool:
    state = getattr(tracer, "frame_state", None)  # From PyTorch 2.14 on.
    return bool(getattr(tracer, "generator_exhausted", False) or getattr(state, "name", "") == "FRAME_CLEARED")
