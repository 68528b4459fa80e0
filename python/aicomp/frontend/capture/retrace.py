"""Runs one of Dynamo's graphs on fake tensors, to find the ATen operators that it comes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from aicomp.frontend import private
from aicomp.frontend.capture import control, fakes, lookups, recurrences
from aicomp.frontend.capture.recorder import Recorder, UntraceableError
from aicomp.frontend.capture.stacks import Stacks


@dataclass(frozen=True)
class Traced:
    """A graph of ATen operators, as `Recorder` makes it."""

    graph: fx.Graph
    inputs: list[fx.Node]
    written: tuple[int, ...]  # The inputs that it writes to.


def fake_value(node: fx.Node) -> Any:
    """What Dynamo or AOTAutograd found the node to give."""
    return node.meta.get("example_value", node.meta.get("val"))


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def stack_of(node: fx.Node) -> str:
    """Dynamo leaves out the frames of `torch.nn`, which are all that a model made only of its layers has."""
    layers = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
    code = getattr(getattr(layers[-1], "forward", None), "__code__", None) if layers else None
    if code is None or not code.co_filename.startswith(private.FOLDER):
        return node.stack_trace or ""
    return f'{node.stack_trace}\nFile "{code.co_filename}", line {code.co_firstlineno}'


def retrace(module: fx.GraphModule, inputs_overlap: bool = False) -> Traced:
    values = [fake_value(node) for node in module.graph.nodes]
    mode = next((leaf.fake_mode for leaf in fakes.tree_leaves(values) if isinstance(leaf, fakes.FakeTensor)), None)
    if mode is None:
        raise UntraceableError("it computes no tensor")
    examples = [fake_value(node) for node in placeholders(module)]
    for example in examples:
        if not isinstance(example, (fakes.FakeTensor, int, *fakes.SYMBOLIC)) or getattr(example, "is_sparse", False):
            raise UntraceableError(f"one of its inputs is a {type(example).__name__}")
    with fakes.running_in(mode), recurrences.redefined():
        settings = private.global_settings()
        try:
            traced = _trace(module, examples, inputs_overlap)
        except UntraceableError:
            raise
        except Exception as error:
            raise UntraceableError(f"tracing its operators failed with {type(error).__name__}: {error}") from error
        if private.global_settings() != settings:
            raise UntraceableError("it changes a global setting, such as gradient mode, and does not restore it")
    return traced


def _trace(module: fx.GraphModule, examples: Sequence[Any], inputs_overlap: bool, may_split: bool = True) -> Traced:
    recorder = Recorder(inputs_overlap)
    values = [example.detach() if isinstance(example, Tensor) else example for example in examples]
    keep_versions = map(fakes.keeps_version, placeholders(module))
    inputs = [recorder.add_input(it, keeps_version=keeps) for it, keeps in zip(values, keep_versions, strict=True)]
    stacks = Stacks(
        recorder, zip(placeholders(module), inputs, strict=True) if may_split and not inputs_overlap else ()
    )
    outputs = _Interpreter(module, recorder).run(*values, initial_env=dict(stacks.results))
    graph = recorder.finish(outputs if isinstance(outputs, (tuple, list)) else [outputs])
    if not stacks.are_written():
        return _trace(module, examples, inputs_overlap, may_split=False)
    written = stacks.rejoin()
    return Traced(graph, inputs, tuple(index for index, node in enumerate(inputs) if node in written))


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._recorder = recorder

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.origin = {"stack_trace": stack_of(n)}
        if fakes.depends_on_data(fake_value(n)):
            raise UntraceableError(f"{n.name} gives a size or a number that depends on data", n.stack_trace)
        if n.target in control.OPERATORS:
            args = self.fetch_args_kwargs_from_env(n)[0]
            if isinstance(args[0], torch.SymBool):  # A condition on sizes becomes a guard.
                return _Interpreter(args[1 if args[0] else 2], self._recorder).run(*args[3])
            return control.record(self._recorder, n, args, fake_value(n), partial(_trace, inputs_overlap=True))
        with self._recorder:
            return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(lookups.STAND_INS.get(target, target), args, kwargs)
