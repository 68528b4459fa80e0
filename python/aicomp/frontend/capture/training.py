"""Graphs that run as inference although their gradients may be asked for."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from aicomp.frontend import rerun
from aicomp.frontend.capture import fakes, lineage
from aicomp.frontend.capture.retrace import fake_value, placeholders
from aicomp.frontend.deferred import Deferred, Sources


def defer(module: fx.GraphModule, weights: Sequence[int]) -> Deferred:
    """What is needed to find the graph's gradients later."""
    outputs: Any = module.graph.output_node().args[0]
    inputs = [*map(lineage.step_of, placeholders(module))]
    steps = {place: lineage.step_of(node) for place, node in enumerate(outputs) if isinstance(node, fx.Node)}
    steps = {place: step for place, step in steps.items() if step and fakes.is_recorded(fake_value(outputs[place]))}
    sources = []
    for place in sorted(steps, key=lambda place: steps[place]._sequence_nr()):
        behind = set(lineage.steps_behind(steps[place], set(steps.values())))
        earlier = tuple(other for other, step in steps.items() if step in behind and step is not steps[place])
        sources.append(Sources(place, tuple(step in behind for step in inputs), earlier))

    casts = rerun.current_casts()
    code = _with_stand_ins(module.graph, {place for source in sources for place in source.results}).python_code("self")
    has_parts = any(node.op in ("get_attr", "call_module") for node in module.graph.nodes)
    return Deferred(code.src, code.globals, module if has_parts else None, tuple(weights), tuple(sources), casts)


def _with_stand_ins(graph: fx.Graph, places: set[int]) -> fx.Graph:
    """A copy that first takes a dictionary. Where that has a tensor for a result, what follows reads it instead."""
    graph = copy.deepcopy(graph)
    with graph.inserting_before():
        stand_ins = graph.placeholder("stand_ins")
    outputs: Any = graph.output_node().args[0]
    for place in sorted(places):
        names = [node for node in graph.nodes if fake_value(node) is fake_value(outputs[place])]  # Writes give more.
        with graph.inserting_after(names[-1]):
            chosen = graph.call_method("get", (stand_ins, place, names[-1]))
        for name in names:
            for user in [user for user in name.users if user > chosen]:
                user.replace_input_with(name, chosen)
    return graph
