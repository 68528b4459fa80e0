"""Compiles a call that is one graph."""

import dis
import pickle
from collections.abc import Sequence
from typing import Any

from aicomp.frontend.capture import dynamo, graphs, translate
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.guards import LOCALS
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Code
from aicomp.frontend.report import Fallback, Journal, Report, refuse, user_line
from aicomp.frontend.variant import Recipe

_TRUSTED_PACKAGES = ("torch", "_operator", "operator", "math", "builtins")


class NotWholeError(Exception):
    """The call is not one graph that our guards can stand for."""

    def __init__(self, fallback: Fallback, may_be_users: bool = False) -> None:
        super().__init__(str(fallback))
        self.fallback, self.may_be_users = fallback, may_be_users


def capture(frame: Sequence[Any], histories: Sequence[bytes] = ()) -> dynamo.Captured:
    try:
        return dynamo.capture(
            dict(zip(LOCALS, frame, strict=True)), [*map(pickle.loads, histories)], translate.is_weight
        )
    except dynamo.CaptureError as error:
        fallback = Fallback("Python code", user_line(error.stack_trace), str(error))
        raise NotWholeError(fallback, error.may_be_users) from error.__cause__


def compile_call(
    frame: Sequence[Any], histories: Sequence[bytes], options: Options, inputs_overlap: bool, journal: Journal
) -> tuple[Recipe, Code, bool]:
    """The recipe, its code, and whether another process can use it."""
    with dynamo.tracing_settings():
        captured = capture(frame, histories)
        try:
            return _compile(captured, frame, options, inputs_overlap, journal)
        except (UntraceableError, translate.UnguardableError) as error:
            line = user_line(getattr(error, "stack_trace", None))
            raise NotWholeError(Fallback("the call as one graph", line, str(error))) from error


def _compile(
    captured: dynamo.Captured, frame: Sequence[Any], options: Options, inputs_overlap: bool, journal: Journal
) -> tuple[Recipe, Code, bool]:
    translator, graph, positions = translate.Translator(captured, frame), captured.graph, list(captured.weights)
    translator.add_guards()
    weights = tuple(map(translator.locate, captured.weights.values()))
    used = {item.argval for item in dis.get_instructions(captured.bytecode) if item.opname == "LOAD_GLOBAL"}
    names = sorted(used.intersection(captured.scope) - {captured.graph_name})
    scope = {name: translator.locate_value(captured.scope[name]) for name in names}

    plan = None
    if graph is None:
        code = Code(lambda _: tuple, Report)
    elif graphs.needs_gradients(graph):
        fallback = graphs.gradient_fallback(graph)
        if not options.fallback:
            raise refuse(fallback)
        journal.notify(fallback)
        code = graphs.in_pytorch(graph, positions, fallback)
    else:
        plan = graphs.plan_graph(graph, positions, options, inputs_overlap)
        code = plan.link()

    guards = translator.finish()  # Only now are all the conditions on sizes known.
    inputs = graphs.describe_inputs(graph, positions) if graph else ""
    history = pickle.dumps(captured.history)
    recipe = Recipe(guards, captured.bytecode, captured.graph_name, scope, weights, plan, inputs, history)
    return recipe, code, bool(plan and plan.is_portable and translator.is_portable and _calls_only_pytorch(graph))


def _calls_only_pytorch(graph: Any) -> bool:
    """No guard covers the body of a function that Dynamo put in the graph without tracing it."""
    targets = [
        node.target
        for module in graph.modules()
        if hasattr(module, "graph")
        for node in module.graph.nodes
        if node.op == "call_function"
    ]
    packages = [(getattr(target, "__module__", None) or "torch").split(".") for target in targets]
    return all(
        package[0] in _TRUSTED_PACKAGES
        and (package[1:2] != ["_ops"] or package[2:3] in ([], ["aten"], ["higher_order"]))
        for package in packages
    )
