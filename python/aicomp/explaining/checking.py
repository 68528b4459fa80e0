"""Compares a call with eager PyTorch and, if they differ, finds the first kernel that does.

The call is traced again, with what each kernel hands on to later ones as further results. That graph runs compiled,
and then operator by operator in PyTorch.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from aicomp.differences import relative_error, tensors_in
from aicomp.errors import MismatchError
from aicomp.frontend.capture import dynamo, fakes, whole
from aicomp.frontend.capture.partition import owner
from aicomp.frontend.capture.planner import describe, make_plan
from aicomp.frontend.capture.recorder import BOOKKEEPING, UntraceableError
from aicomp.frontend.capture.retrace import Traced, retrace
from aicomp.frontend.dispatch import Dispatcher, Frame
from aicomp.frontend.module import dispatcher_of
from aicomp.frontend.report import user_line
from aicomp.frontend.variant import NotWholeError
from aicomp.runtime.program import Kernel

# Relative errors that rounding seldom reaches, even through a deep model.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_MARK = "node"  # The file of each node's source line, whose number is the node's.


def check(compiled: Callable[..., Any], /, *args: Any, tolerance: float | None = None, **kwargs: Any) -> Any:
    """Calls the model and returns its result, but raises `MismatchError` if eager PyTorch gives another.

    Eager runs first, on copies of the arguments, and its random numbers and writes to buffers are taken back.
    `tolerance` is the greatest norm of a result's error over its own norm. By default it depends on the type.
    """
    if (dispatcher := dispatcher_of(compiled)) is None:
        raise TypeError(f"aicomp.check takes what aicomp.compile returned, not a plain {type(compiled).__name__}")
    convert = getattr(type(compiled), "model_arguments", None)  # An ONNX model takes NumPy arrays too.
    given = convert(compiled, args, kwargs) if convert else (args, kwargs)
    model, (eager_args, eager_kwargs), spare = dispatcher.model, _copied(given), _copied(given)
    with _taken_back(model), torch.no_grad():
        expected = model(*eager_args, **eager_kwargs)
    result = compiled(*args, **kwargs)

    groups = {"result": (result, expected), "argument": (given, (eager_args, eager_kwargs))}
    for noun, (ours, theirs) in groups.items():
        for number, pair in enumerate(zip(tensors_in(ours), tensors_in(theirs), strict=True)):
            if fault := _fault(*pair, tolerance):
                with _taken_back(model), torch.no_grad(), dynamo.tracing_settings():
                    place, kernel = _locate(dispatcher, (model, spare[0], spare[1]), tolerance)
                raise MismatchError(f"{noun} {number}, {describe(pair[1])}, {fault}.\n{place}", kernel)
    return result


def _copied(arguments: Any) -> Any:
    """`deepcopy` refuses the tensors that autograd has recorded."""
    recorded = {id(tensor): tensor.detach().clone() for tensor in tensors_in(arguments) if tensor.grad_fn}
    return copy.deepcopy(arguments, recorded)


@contextmanager
def _taken_back(model: Any) -> Iterator[None]:
    holder = getattr(model, "__self__", model)
    buffers = [(buffer, buffer.clone()) for buffer in holder.buffers()] if isinstance(holder, nn.Module) else []
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def _fault(actual: Tensor, expected: Tensor, tolerance: float | None) -> str | None:
    limit = _TOLERANCES.get(expected.dtype.to_real(), 0.0) if tolerance is None else tolerance
    if (error := relative_error(actual, expected)) <= limit:
        return None
    if error == torch.inf:
        return "differs from eager's in its shape, or in where it has NaN or infinity"
    return f"differs from eager's by {error:.1e} of its norm, and the tolerance is {limit:.0e}"


def _locate(dispatcher: Dispatcher, frame: Frame, tolerance: float | None) -> tuple[str, Kernel | None]:
    """A sentence on the first kernel that differs, and that kernel."""
    actual = dispatcher.journal.report()
    is_symbolic = any(part.program.size_count for part in actual.parts)
    try:
        captured = whole.capture(frame, [recipe.history for recipe in dispatcher.recipes] * is_symbolic)
        if captured.graph is None:
            raise UntraceableError("it computes no tensor")
        traced = retrace(captured.graph)
    except (NotWholeError, UntraceableError) as error:
        return f"The kernel can be found only in a call that is one graph, and this is not: {error}", None
    options = dataclasses.replace(dispatcher.options, tune=0)
    nodes, weights = list(traced.graph.nodes), list(captured.weights)
    inputs = [fakes.example_number(it) if isinstance(it, torch.SymInt) else it for it in captured.examples]
    lines = [user_line(node.meta.get("stack_trace")) for node in nodes]
    for number, node in enumerate(nodes):
        node.meta["stack_trace"] = f'File "{_MARK}", line {number}'

    def plan() -> Any:
        return make_plan(traced, weights, options, False, examples=inputs)

    def run() -> Sequence[Any]:
        own: list[Any] = list(inputs)
        for position in traced.written:
            own[position] = own[position].clone()
        with _taken_back(None):
            runner = plan().link().bind([own[position] for position in weights])
            return runner(*[value for position, value in enumerate(own) if position not in weights])

    kernels = [kernel for part in plan().parts for kernel in part.program.kernels]
    handed_on = _handed_on(traced, nodes, kernels)
    traced.graph.output_node().args = (tuple(handed_on),)
    results = run()
    for node in nodes:
        if node.op == "call_function":
            node.meta["host"] = BOOKKEEPING
    for (node, number), ours, theirs in zip(handed_on.items(), results, run(), strict=True):
        if fault := _fault(ours, theirs, tolerance):
            kernel = (actual.kernels if len(actual.kernels) == len(kernels) else kernels)[number]
            return (
                f"The first kernel that differs is number {number + 1}, {kernel.name} ({', '.join(kernel.operations)})."
                f"\nIts result of {node.meta.get('original_aten', node.target)} at {lines[nodes.index(node)]} {fault}."
            ), kernel
    return "No kernel differs when each result between kernels is kept, so the fault lies in how they are joined.", None


def _handed_on(traced: Traced, nodes: Sequence[fx.Node], kernels: Sequence[Kernel]) -> dict[fx.Node, int]:
    """The nodes that are needed after the last kernel that computes them, with its number, in the kernels' order."""
    homes = {
        nodes[int(source.partition(":")[2])]: number
        for number, kernel in enumerate(kernels)
        for source in kernel.sources
        if source.startswith(f"{_MARK}:")
    }
    for node in nodes:  # Views, the items of tuples and what was simplified away go with their operands.
        known = [homes[operand] for operand in node.all_input_nodes if operand in homes]
        if known and node.op == "call_function" and (owner(node) is not node or node not in homes):
            homes[node] = max(known)
    leaving = [
        node
        for node, number in homes.items()
        if isinstance(node.meta["val"], Tensor) and "host" not in node.meta and owner(node) not in traced.inputs
        if any(homes.get(user) != number or "host" in user.meta for user in node.users)
    ]
    return {node: homes[node] for node in sorted(leaving, key=homes.__getitem__)}
