"""The backend for `torch.compile`. `aicomp.compile` uses it too, for training and for calls with graph breaks."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, fx

from aicomp.frontend import devices, private, progress
from aicomp.frontend.capture import dynamo, graphs, repairs, training
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import fake_value, placeholders
from aicomp.frontend.host import OverlapError
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code, Runner
from aicomp.frontend.report import PYTHON, Compilation, Fallback, Journal, Report, refuse, user_line


@dataclasses.dataclass
class _Call:
    """A call of a model from `aicomp.compile`. The graphs that it runs may be shared with other models."""

    journal: Journal
    reason: str = "first use of this graph"
    graphs: dict["_Graph", None] = dataclasses.field(default_factory=dict)
    failures: list[Fallback] = dataclasses.field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_shared_journal = Journal()


def backend(module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None) -> Runner:
    """`torch.compile(model, backend="aicomp", options={...})` takes the options of `aicomp.compile`."""
    return _compile_graph(module, examples, Options.checked(**options or {}))


def _compile_graph(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Runner:
    start, call = time.perf_counter(), _call.get()
    is_on_cpu = all(example.is_cpu for example in examples if isinstance(example, Tensor))
    repairs.guard_what_dynamo_assumes(tuple if is_on_cpu else devices.precision_settings)
    with progress.showing("a graph"):
        graph = _Graph(module, examples, options)
    if call:
        call.journal.history.append(Compilation(call.reason, graph.inputs, time.perf_counter() - start))
        call.reason = _Call.reason
    return graph


class FrameRunner:
    """Runs the calls of one model that are not one graph, or are trained."""

    def __init__(self, options: Options, journal: Journal) -> None:
        self._journal = journal
        self._frames = dynamo.Frames(_backend_for(options), _note_retrace, _note_error if options.fallback else None)

    def run(self, frame: Sequence[Any], notes: Sequence[Fallback], may_compile: bool) -> Any:
        call, journal = _Call(self._journal), self._journal
        token = _call.set(call)
        try:
            result = self._frames(frame, may_compile)
        finally:
            _call.reset(token)
            journal.latest = (lambda: Report(fallbacks=list(notes)), *(graph.report for graph in call.graphs))
        for failure in [*call.failures, *(graph.failure for graph in call.graphs)]:
            if failure:
                journal.notify(failure)
        return result


@cache
def _backend_for(options: Options) -> Callable[..., Runner]:
    """Dynamo keeps a graph as long as the code that it came from. So models share one backend, and its graphs."""
    return lambda module, examples: _compile_graph(module, examples, options)


def _note_retrace(reason: str) -> None:
    if call := _call.get():
        call.reason = reason.partition("\n")[0].partition("  #")[0].split(": ", 1)[-1].strip()


def _note_error(error: str) -> None:
    if call := _call.get():
        call.failures.append(Fallback("a function", "this call", f"tracing it failed: {error}"))


class _Graph:
    """One of Dynamo's graphs, compiled."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._module, self._options = module, options
        self._codes: list[Code] = []
        self._notes: list[Fallback] = []
        self.failure: Fallback | None = None  # Why all of it runs in PyTorch.
        inputs = placeholders(module)
        self._weights = [position for position, node in enumerate(inputs) if _is_weight(node, examples[position])]
        self._others = [position for position in range(len(inputs)) if position not in self._weights]
        self._layouts = _layouts([examples[position] for position in self._weights])
        self._fits = _checker([examples[position] for position in self._weights])
        self.inputs = graphs.describe_inputs(module, self._weights)
        try:
            self._run = self._compile(examples)
        except UntraceableError as error:
            line = user_line(error.stack_trace) if error.stack_trace else graphs.first_line(module)
            self.failure = Fallback("a whole graph", line, str(error))
            if not options.fallback:
                raise refuse(self.failure) from error
            self._run, self._codes, self._notes = module.forward, [], [self.failure]
        if ending := dynamo.break_reason(module):
            self._notes.append(Fallback(PYTHON, user_line(ending[1]), ending[0]))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if call := _call.get():
            call.graphs[self] = None
        elif self.failure:
            _shared_journal.notify(self.failure)
        weights = [inputs[position] for position in self._weights]
        if not self._fits(*weights):
            # By default Dynamo misses `weight.data = other`, and compiled code must not read past a tensor's end.
            if _layouts(weights) != self._layouts:
                results: Sequence[Any] = self._module(*inputs)
                return results
            self._fits = _checker(weights)
        return self._run(*inputs)

    def report(self) -> Report:
        return Report.combined([*(code.report() for code in self._codes), Report(fallbacks=self._notes)])

    def _compile(self, examples: Sequence[Any]) -> Runner:
        if not all(private.is_plain(example) for example in examples if isinstance(example, Tensor)):
            raise UntraceableError("one of its tensors is of a subclass, or is not dense memory")
        if graphs.needs_gradients(self._module):
            return training.with_backward(self._module, examples, self._compile_for_training)
        dynamo.unwrap_floats(self._module)
        self._codes.append(graphs.plan_graph(self._module, self._weights, self._options, examples=examples).link())
        return self._infer

    def _compile_for_training(self, graph: fx.GraphModule) -> Runner:
        """Weights change at each step, so nothing is prepared from them."""
        self._codes.append(graphs.plan_graph(graph, (), self._options, is_guarded=False).link())
        return self._codes[-1].bind(())

    def _infer(self, *inputs: Any) -> Sequence[Any]:
        weights, others = [inputs[i] for i in self._weights], [inputs[i] for i in self._others]
        try:
            return self._codes[0].bind(weights)(*others)
        except OverlapError:
            return self._overlapping.bind(weights)(*others)

    @cached_property
    def _overlapping(self) -> Code:
        with dynamo.tracing_settings():
            return graphs.plan_graph(self._module, self._weights, self._options, inputs_overlap=True).link()


def _is_weight(node: fx.Node, example: Any) -> bool:
    if not isinstance(fake_value(node), Tensor) or not private.is_plain(example):
        return False
    is_static = all(isinstance(size, int) for size in (*fake_value(node).shape, *fake_value(node).stride()))
    return is_static and (isinstance(example, torch.nn.Parameter) or "._buffers[" in dynamo.input_name(node))


def _checker(weights: Sequence[Tensor]) -> Callable[..., bool]:
    return private.tensor_checker(weights, [w.shape for w in weights], [w.stride() for w in weights])


def _layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors]
