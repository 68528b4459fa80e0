"""Runs a backward graph in pieces, so that saved tensors are freed before the later gradients are allocated."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.views import is_view
from aicomp.frontend.plan import Runner
from aicomp.frontend.training.graphs import bytes_of, extract
from aicomp.frontend.training.layouts import Layouts

# A piece may hold this much more than running the operators one by one would. Each cut costs fusion, and a call.
_SLACK, _SLACK_BYTES = 0.05, 4 << 20


def _is_remade(node: fx.Node) -> bool:
    """Whether each piece that needs it makes it for itself."""
    if node.op != "call_function":
        return node.op == "get_attr"
    is_size = isinstance(node.meta.get("val"), fakes.SYMBOLIC)
    return is_size or is_view(node.target) or (node.target is operator.getitem and _is_remade(node.all_input_nodes[0]))


def _needs(nodes: Sequence[fx.Node]) -> dict[fx.Node, None]:
    """The nodes, and what those that are remade come from."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        found |= (_needs(node.all_input_nodes) if _is_remade(node) else {}) | {node: None}
    return found


def _names(nodes: Iterable[fx.Node]) -> list[str]:
    return [node.name for node in nodes]


def _cuts(graph: fx.Graph, work: list[fx.Node]) -> list[int]:
    """Where in `work` each piece ends: as late as memory allows, and where little is passed on."""
    births, deaths = {node: number + 1 for number, node in enumerate(work)}, dict[fx.Node, int]()
    for number, node in enumerate(work):
        deaths |= dict.fromkeys(_needs(node.all_input_nodes), number + 1)
    results = _needs(graph.output_node().all_input_nodes)
    # What is alive before each operator, as differences.
    saved, passed, made, tuples = changes = [[0] * (len(work) + 2) for _ in range(4)]
    for node in graph.nodes:
        if _is_remade(node) or node.name.startswith("primals"):  # The caller holds those anyway.
            continue
        value, birth = node.meta.get("val"), births.get(node, 0)
        kind = tuples if isinstance(value, tuple | list) else made if node in results else passed if birth else saved
        size = 1 if kind is tuples else bytes_of(value)
        kind[birth] += size
        kind[-1 if kind is made else max(deaths.get(node, 0), birth)] -= size
    saved, passed, made, tuples = (list(itertools.accumulate(steps)) for steps in changes)
    budget = max(map(sum, zip(saved, passed, made, strict=True))) * (1 + _SLACK) + _SLACK_BYTES

    cuts = [0]
    while cuts[-1] < len(work):
        start, ends, workspace = cuts[-1], list[int](), 0
        for end in range(start + 1, len(work) + 1):
            workspace = max(workspace, passed[end])
            if ends and saved[start] + passed[start] + made[end] + workspace > budget:
                break
            ends += [end] * (not tuples[end])
        latest = ends[len(ends) // 2 :][::-1]
        cuts.append(ends[-1] if ends[-1] == len(work) else min(latest, key=passed.__getitem__))
    return cuts


def in_pieces(
    module: fx.GraphModule, layouts: Layouts, compile_graph: Callable[[fx.GraphModule], Runner]
) -> Callable[[list[Any]], Sequence[Any]]:
    """A function of a list of the inputs, which it empties."""
    graph = module.graph
    work = [node for node in graph.nodes if node.op == "call_function" and not _is_remade(node)]
    groups = [work[start:end] for start, end in itertools.pairwise(_cuts(graph, work))] or [[]]
    inputs = list(graph.find_nodes(op="placeholder"))
    sizes = [node for node in inputs if not isinstance(node.meta.get("val"), Tensor)]
    wanted = graph.output_node().all_input_nodes
    later: dict[fx.Node, None] = {}
    steps: list[tuple[fx.GraphModule, list[str], list[str], list[str]]] = []
    for group in reversed(groups):
        needed = _needs([operand for node in group for operand in node.all_input_nodes] + wanted * (not steps))
        own = {*group, *filter(_is_remade, needed)}
        reads = list(dict.fromkeys([*sizes, *(node for node in needed if node not in own)]))
        writes = [node for node in group if node in later] if steps else wanted
        piece = extract(module, reads, [node for node in graph.nodes if node in own], writes)
        steps.insert(0, (piece, _names(reads), _names(writes), _names(node for node in reads if node not in later)))
        later |= dict.fromkeys(reads)
    private = set(_names(work)).difference(_names(_needs(wanted)))
    for piece, *_ in steps:
        layouts.read(piece)
        layouts.write(piece, private)
    calls = [(compile_graph(piece), reads, writes, last_reads) for piece, reads, writes, last_reads in steps]
    outputs: Any = graph.output_node().args[0]
    input_names, output_names = _names(inputs), [node and node.name for node in outputs]

    def run(arguments: list[Any]) -> Sequence[Any]:
        values = dict(zip(input_names, arguments, strict=True))
        arguments.clear()
        for runner, reads, writes, last_reads in calls:
            made = runner(*[values[name] for name in reads])
            for name in last_reads:
                del values[name]
            values.update(zip(writes, made, strict=True))
        return [name and values[name] for name in output_names]

    return run
