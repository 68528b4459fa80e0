"""The backend for `torch.compile`. `aicomp.compile` uses it too, for training and for calls with graph breaks."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from aicomp.frontend import devices, private, progress
from aicomp.frontend.capture import dynamo, failures, fakes, graphs
from aicomp.frontend.capture.corrections import methods, restarts
from aicomp.frontend.capture.planner import make_plan
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import Traced, fake_value, placeholders
from aicomp.frontend.host import OverlapError, layouts
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code, Runner
from aicomp.frontend.replay import Generators, Replay
from aicomp.frontend.report import PYTHON, Compilation, Fallback, Journal, Report, refuse, user_line
from aicomp.frontend.training.arena import training_device
from aicomp.frontend.training.branches import in_branches
from aicomp.frontend.training.derive import with_backward
from aicomp.frontend.training.second_order import TwiceDifferentiable


@dataclasses.dataclass
class _Call:
    """A call of a model from `aicomp.compile`. The graphs that it runs may be shared with other models."""

    journal: Journal
    reason: str = "first use of this graph"
    graphs: dict["_Graph", None] = dataclasses.field(default_factory=dict)
    failures: list[Fallback] = dataclasses.field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_shared_journal = Journal()
_OVERLAPPING = Fallback("a function that may fail", "this call", "it writes to inputs that share memory")


def backend(module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None) -> Runner:
    """`torch.compile(model, backend="aicomp", options={...})` takes the options of `aicomp.compile`."""
    return _compile_graph(module, examples, Options.checked(**options or {}))


def _compile_graph(module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Runner:
    start, call = time.perf_counter(), _call.get()
    is_on_cpu = all(example.is_cpu for example in examples if isinstance(example, Tensor))
    methods.guard_methods_and_hooks(tuple if is_on_cpu else devices.precision_settings)
    compiled: list[_Graph] = []

    def compile_branch(branch: fx.GraphModule, inputs: Sequence[Any]) -> Runner:
        compiled.append(_Graph(branch, inputs, options))
        return compiled[-1]

    with progress.showing("a graph"):
        run = in_branches(module, examples, compile_branch) if graphs.needs_gradients(module) else None
        run = run or compile_branch(module, examples)
    if ending := dynamo.break_reason(module):
        compiled[-1].notes.append(Fallback(PYTHON, user_line(ending[1]), ending[0]))
    if call:
        call.journal.history.append(Compilation(call.reason, compiled[0].inputs, time.perf_counter() - start))
        call.reason = _Call.reason
    return run


class FrameRunner:
    """Runs the calls of one model that are not one graph, or are trained."""

    def __init__(self, options: Options, journal: Journal) -> None:
        self._journal, options = journal, options.uncalibrated
        self._frames = dynamo.Frames(_backend_for(options), _note_retrace, _note_error if options.fallback else None)

    def run(self, frame: Sequence[Any], notes: Sequence[Fallback], may_compile: bool) -> Any:
        call, journal = _Call(self._journal), self._journal
        token = _call.set(call)
        try:
            result = self._frames(frame, may_compile)
        finally:
            _call.reset(token)
            notes = [*notes, *dict.fromkeys(call.failures)]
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
    _note_failure(Fallback("a function", "this call", f"tracing it failed: {error}"))


def _note_failure(failure: Fallback) -> None:
    if call := _call.get():
        call.failures.append(failure)
    else:
        _shared_journal.notify(failure)


class _Graph:
    """One of Dynamo's graphs, or a branch of one, compiled."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._held: list[Tensor] = []
        self._frame = restarts.current_frame()
        self._may_restart = self._frame.is_unchanged
        if not graphs.needs_gradients(module):
            dynamo.unwrap_floats(module)
            module, self._held = dynamo.lift_attributes(module)
            examples = [*examples, *self._held]
        self._module, self._options = module, options
        self._replay: Replay | None = None
        self._need_for_python: Fallback | None = None
        self._changes_inputs = self._is_given_up = False
        self._written: list[int] = []
        self._draws_on: tuple[torch.device, ...] = ()
        self._codes: list[Code] = []
        self.notes: list[Fallback] = []
        self.failure: Fallback | None = None  # Why all of it runs in PyTorch.
        inputs = placeholders(module)
        self._weights = [position for position, node in enumerate(inputs) if _is_weight(node, examples[position])]
        self._others = [position for position in range(len(inputs)) if position not in self._weights]
        self._layouts = layouts([examples[position] for position in self._weights])
        self._fits = _checker([examples[position] for position in self._weights])
        self.inputs = graphs.describe_inputs(module, self._weights)
        try:
            self._run = self._compile(examples)
            if self._replay:
                replay = Replay(()) if self._may_restart else self._replay  # The frame rewinds the generators itself.
                self._run = replay.around(self._run, self._run_again)
        except UntraceableError as error:
            line = user_line(error.stack_trace) if error.stack_trace else graphs.first_line(module)
            self.failure = Fallback("a whole graph", line, str(error))
            if not options.fallback:
                raise refuse(self.failure) from error
            self._run, self._codes, self.notes = module.forward, [], [self.failure]
            self._frame.is_unchanged = False
            if need := failures.need_for_python(module, dynamo.has_python_effects()):
                _note_failure(self.failure)
                dynamo.skip_frame(str(need))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if call := _call.get():
            call.graphs[self] = None
        elif self.failure:
            _shared_journal.notify(self.failure)
        inputs = (*inputs, *self._held)
        weights = [inputs[position] for position in self._weights]
        if not self._fits(*weights):
            # By default Dynamo misses `weight.data = other`, and compiled code must not read past a tensor's end.
            if layouts(weights) != self._layouts:
                results: Sequence[Any] = self._module(*inputs)
                return results
            self._fits = _checker(weights)
        try:
            return self._run(*inputs)
        except OverlapError:
            if not (self._need_for_python and self._may_restart and self._options.fallback):
                return self._infer_in_order(*inputs)
        return self._run_again(_OVERLAPPING, *inputs)

    def report(self) -> Report:
        return Report.combined([*(code.report() for code in self._codes), Report(fallbacks=self.notes)])

    def _compile(self, examples: Sequence[Any]) -> Runner:
        # For DistributedDataParallel, Dynamo cuts its graph at each bucket, and gives the pieces fake examples.
        real = [item for item in examples if type(item) is not fakes.FakeTensor or item.layout != torch.strided]
        if not all(private.is_plain(example) for example in real if isinstance(example, Tensor)):
            raise UntraceableError("one of its tensors is of a subclass, or is not dense memory")
        values = fakes.tree_leaves([*map(fake_value, self._module.graph.nodes)])
        if not any(isinstance(value, Tensor) for value in values):
            return cast(Runner, self._module.forward)  # It only works out numbers.
        if graphs.needs_gradients(self._module):
            run = with_backward(self._module, examples, self._compile_for_training)
            run = self._with_second_derivatives(run) if self._options.fallback else run
            return self._unless_overlapping(run, examples) if self._changes_inputs else run
        traced = self._trace(self._module)
        is_guarded = len(real) == len(examples)  # No guard covers the strides of what one piece gives the next.
        plan = make_plan(traced, self._weights, self._options, False, is_guarded, examples if is_guarded else ())
        self._codes.append(plan.link())
        return self._infer

    def _with_second_derivatives(self, run: Runner) -> Runner:
        def give_up() -> None:
            """Later calls are likely to want them too, and would run twice."""
            reason = "its gradients are differentiated again"
            self.failure = Fallback("a whole graph", graphs.first_line(self._module), reason)
            self._codes, self.notes, self._is_given_up = [], [self.failure], True

        generators = Generators(self._draws_on)
        compiled = TwiceDifferentiable(self._module, run, self._weights, self._written, generators, give_up)
        return lambda *inputs: (self._module.forward if self._is_given_up else compiled)(*inputs)

    def _unless_overlapping(self, run: Runner, examples: Sequence[Any]) -> Runner:
        """AOTAutograd compiles in how a written input overlaps the others, and nothing guards that."""
        values = [*map(fake_value, placeholders(self._module))]
        tensors = [position for position in self._others if isinstance(values[position], Tensor)]
        written = [position for position in tensors if fakes.is_written(values[position])]

        def overlap(inputs: Sequence[Any]) -> bool:
            memory = {position: id(inputs[position].untyped_storage()) for position in tensors}
            return any([*memory.values()].count(memory[position]) > 1 for position in written)

        if overlap(examples):
            raise UntraceableError("it records gradients, and writes to an input that shares memory with another")
        return (lambda *inputs: (self._module.forward if overlap(inputs) else run)(*inputs)) if written else run

    def _compile_for_training(self, graph: fx.GraphModule) -> Runner:
        """Weights change at each step, so nothing is prepared from them."""
        plan = make_plan(self._trace(graph), (), self._options, False, is_guarded=False)
        self._codes.append(plan.link(training_device))
        return self._codes[-1].bind(())

    def _trace(self, graph: fx.GraphModule) -> Traced:
        traced = graphs.trace_graph(graph, inputs_overlap=False)
        if not self._codes:  # It is no backward graph.
            self._replay = failures.replay_for(traced)
            self._need_for_python = failures.need_for_python(traced, dynamo.has_python_effects())
            if self._need_for_python and self._options.fallback and not (self._may_restart and self._replay):
                dynamo.skip_frame(str(self._need_for_python))
            self._changes_inputs = failures.changes_inputs(traced)
            self._frame.is_unchanged &= not self._changes_inputs
            self._draws_on, self._written = failures.random_devices(traced), failures.written_afterwards()
            self._frame.generators.update(self._draws_on if self._replay else ())
        return traced

    def _note_replay(self, fallback: Fallback) -> None:
        if not self._options.fallback:
            raise refuse(fallback)
        _note_failure(fallback)

    def _run_again(self, fallback: Fallback, *inputs: Any) -> Sequence[Any]:
        if self._may_restart:
            raise restarts.RestartError(partial(self._note_replay, fallback))
        results: Sequence[Any] = failures.run_eagerly(self._module, *inputs)
        self._note_replay(fallback)
        return results

    def _infer(self, *inputs: Any) -> Sequence[Any]:
        weights, others = [inputs[i] for i in self._weights], [inputs[i] for i in self._others]
        return self._codes[0].bind(weights)(*others)

    def _infer_in_order(self, *inputs: Any) -> Sequence[Any]:
        return self._overlapping.bind([inputs[i] for i in self._weights])(*[inputs[i] for i in self._others])

    @cached_property
    def _overlapping(self) -> Code:
        with dynamo.tracing_settings():
            traced = graphs.trace_graph(self._module, inputs_overlap=True)
            return make_plan(traced, self._weights, self._options, inputs_overlap=True).link()


def _is_weight(node: fx.Node, example: Any) -> bool:
    if not isinstance(fake_value(node), Tensor) or not private.is_plain(example):
        return False
    is_static = all(isinstance(size, int) for size in (*fake_value(node).shape, *fake_value(node).stride()))
    is_held = node.meta.get("is_held") or "._buffers[" in dynamo.input_name(node)
    return is_static and (is_held or isinstance(example, torch.nn.Parameter))


def _checker(weights: Sequence[Tensor]) -> Callable[..., bool]:
    return private.tensor_checker(weights, [w.shape for w in weights], [w.stride() for w in weights])
