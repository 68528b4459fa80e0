"""Compiles a call that is one graph."""

import dis
import pickle
from collections.abc import Sequence
from typing import Any

from aicomp.frontend import devices, pruning
from aicomp.frontend.capture import dynamo, failures, frozen_quantisers, graphs, steps, training, translate
from aicomp.frontend.capture.planner import make_plan
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.guards import LOCALS
from aicomp.frontend.options import Options
from aicomp.frontend.report import PYTHON, Fallback, user_line
from aicomp.frontend.variant import NotWholeError, Recipe

_TRUSTED_PACKAGES = ("aicomp", "torch", "_operator", "operator", "math", "builtins")


def capture(frame: Sequence[Any], histories: Sequence[bytes] = ()) -> dynamo.Captured:
    try:
        with frozen_quantisers.traced_as_operators():
            return dynamo.capture(
                dict(zip(LOCALS, frame, strict=True)), [*map(pickle.loads, histories)], steps.is_weight
            )
    except dynamo.CaptureError as error:
        fallback = Fallback(PYTHON, user_line(error.stack_trace), str(error))
        raise NotWholeError(fallback, error.may_be_users) from error.__cause__


def compile_call(
    frame: Sequence[Any], histories: Sequence[bytes], options: Options, inputs_overlap: bool, may_defer: bool
) -> tuple[Recipe, bool]:
    """The recipe, and whether another process can use it. Unless `may_defer`, gradients are expected."""
    with dynamo.tracing_settings():
        captured = capture(frame, histories)
        try:
            return _compile(captured, frame, options, inputs_overlap, may_defer)
        except (UntraceableError, steps.UnguardableError) as error:
            line = user_line(getattr(error, "stack_trace", None))
            raise NotWholeError(Fallback("the call as one graph", line, str(error))) from error
        finally:
            captured.release()


def _compile(
    captured: dynamo.Captured, frame: Sequence[Any], options: Options, inputs_overlap: bool, may_defer: bool
) -> tuple[Recipe, bool]:
    translator, graph, positions = translate.Translator(captured, frame), captured.graph, list(captured.weights)
    translator.add_guards()
    weights = tuple(map(translator.steps.locate, captured.weights.values()))
    used = {item.argval for item in dis.get_instructions(captured.bytecode) if item.opname == "LOAD_GLOBAL"}
    names = sorted(used.intersection(captured.scope) - {captured.graph_name})
    scope = {name: translator.steps.locate_value(captured.scope[name]) for name in names}

    plan, deferred, replay, inputs, is_portable = None, None, None, "", False
    if graph is not None:
        if graphs.needs_gradients(graph):
            if not (may_defer and translator.is_in_eval_mode):
                raise NotWholeError(None)
            deferred = training.defer(graph, positions)
        traced = graphs.trace_graph(graph, inputs_overlap)
        if deferred and not graphs.can_run_again(traced):
            raise NotWholeError(None)
        replay = failures.replay_for(traced)
        needs_python = options.fallback and not replay
        if needs_python and (need := failures.need_for_python(traced, captured.has_python_effects)):
            raise NotWholeError(need)
        plan = make_plan(traced, positions, options, inputs_overlap, examples=captured.examples)
        inputs = graphs.describe_inputs(graph, positions)
        is_portable = plan.is_portable and _calls_only_pytorch(graph) and not (deferred and deferred.owner)
        if any(part.device.type != "cpu" for part in plan.parts):
            translator.add_setting(devices.precision_settings)

    guards, history = translator.finish(), pickle.dumps(captured.history)
    densities = [pruning.densities(captured.examples[position]) for position in positions]
    recipe = Recipe(
        guards,
        captured.bytecode,
        captured.graph_name,
        scope,
        weights,
        plan,
        inputs,
        history,
        deferred,
        replay,
        densities,
    )
    return recipe, is_portable and translator.is_portable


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
        and (package[1:2] != ["_ops"] or package[2:3] in ([], ["aten"], ["higher_order"], ["quantized_decomposed"]))
        for package in packages
    )
