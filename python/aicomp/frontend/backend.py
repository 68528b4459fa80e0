"""The backend for `torch.compile`, which `aicomp.compile` uses too when a call has graph breaks."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, fx

from aicomp.frontend import private, progress
from aicomp.frontend.capture import dynamo, graphs, repairs
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import fake_value, placeholders
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code
from aicomp.frontend.host import OverlapError
from aicomp.frontend.report import Compilation, Fallback, Journal, Report, refuse, user_line


@dataclasses.dataclass
class _Call:
    """A call of a model from `aicomp.compile`. The graphs that it runs may be shared with other models."""

    journal: Journal
    reason: str = "a graph between breaks"
    graphs: dict[int, Code] = dataclasses.field(default_factory=dict)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_shared_journal = Journal()


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="aicomp", options={...})` takes the options of `aicomp.compile`."""
    dynamo.unwrap_floats(module)
    repairs.guard_what_dynamo_assumes(tuple)
    with progress.showing("a graph"):
        return _Graph(module, examples, Options.checked(**options or {}))


def run_in_frames(frame: Sequence[Any], options: Options, journal: Journal, note: Code, may_compile: bool) -> Any:
    """Calls the model, compiling what lies between its graph breaks."""
    call = _Call(journal)
    token = _call.set(call)
    try:
        with dynamo.frame_settings():
            return (_frames(options) if may_compile else dynamo.without_compiling(dynamo.call))(*frame)
    finally:
        _call.reset(token)
        journal.latest = (note, *call.graphs.values())


@cache
def _frames(options: Options) -> Callable[..., Any]:
    """Dynamo keeps graphs for ever, on the code that they came from. So all models share one backend, and its graphs."""

    def note_failure(reason: str) -> None:
        if call := _call.get():
            call.reason = reason.partition("\n")[0].partition("  #")[0]

    return dynamo.compile_frames(lambda module, examples: backend(module, examples, vars(options)), note_failure)


class _Graph:
    """One of Dynamo's graphs, compiled."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        start, call = time.perf_counter(), _call.get()
        self._module, self._options = module, options
        self._journal = call.journal if call else _shared_journal
        inputs = placeholders(module)
        self._weights = [position for position, node in enumerate(inputs) if _is_weight(node, examples[position])]
        self._others = [position for position in range(len(inputs)) if position not in self._weights]
        self._layouts = _layouts([examples[position] for position in self._weights])
        self._fits = self._checker([examples[position] for position in self._weights])
        self._code = self._compile(examples, inputs_overlap=False)
        del self._journal  # The graph may outlive the model.
        if call:
            described = graphs.describe_inputs(module, self._weights)
            call.journal.compilations.append(Compilation(call.reason, described, time.perf_counter() - start))
            call.reason = _Call.reason

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        weights = [inputs[position] for position in self._weights]
        if not self._fits(*weights):
            # By default Dynamo misses `weight.data = other`, and compiled code must not read past a tensor's end.
            if _layouts(weights) != self._layouts:
                return self._module(*inputs)  # type: ignore[no-any-return]
            self._fits = self._checker(weights)
        if call := _call.get():
            call.graphs[id(self)] = self._code
        others = [inputs[position] for position in self._others]
        try:
            return self._code.bind(weights)(*others)
        except OverlapError:
            return self._overlapping.bind(weights)(*others)

    @staticmethod
    def _checker(weights: Sequence[Tensor]) -> Callable[..., bool]:
        return private.tensor_checker(weights, [w.shape for w in weights], [w.stride() for w in weights])

    @cached_property
    def _overlapping(self) -> Code:
        with dynamo.tracing_settings():
            return graphs.plan_graph(self._module, self._weights, self._options, inputs_overlap=True).link()

    def _compile(self, examples: Sequence[Any], inputs_overlap: bool) -> Code:
        module = self._module
        if graphs.needs_gradients(module):
            return self._fall_back(graphs.gradient_fallback(module))
        try:
            if not all(private.is_plain(example) for example in examples if isinstance(example, Tensor)):
                raise UntraceableError("one of its tensors is of a subclass, or is not dense memory")
            code = graphs.plan_graph(module, self._weights, self._options, inputs_overlap).link()
        except UntraceableError as error:
            line = user_line(error.stack_trace) if error.stack_trace else graphs.first_line(module)
            return self._fall_back(Fallback("a whole graph", line, str(error)))
        if ending := dynamo.break_reason(module):
            python, inner = Fallback("Python code", user_line(ending[1]), ending[0]), code.report

            def report() -> Report:
                return dataclasses.replace(found := inner(), fallbacks=[*found.fallbacks, python])

            return dataclasses.replace(code, report=report)
        return code

    def _fall_back(self, fallback: Fallback) -> Code:
        if not self._options.fallback:
            raise refuse(fallback)
        self._journal.notify(fallback)
        return graphs.in_pytorch(self._module, self._weights, fallback)


def _is_weight(node: fx.Node, example: Any) -> bool:
    if not isinstance(fake_value(node), Tensor) or not private.is_plain(example):
        return False
    is_static = all(isinstance(size, int) for size in (*fake_value(node).shape, *fake_value(node).stride()))
    return is_static and (isinstance(example, torch.nn.Parameter) or "._buffers[" in dynamo.input_name(node))


def _layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors]
