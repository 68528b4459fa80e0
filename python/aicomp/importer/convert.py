"""Walks an fx graph and calls each node's converter."""

import operator
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from mlir import ir
from torch import Tensor, fx

from aicomp.dialects import control, types
from aicomp.dialects.array import Array, full
from aicomp.dialects.context import new_context, source_location
from aicomp.dialects.function import Port, build_module
from aicomp.dtypes import DType
from aicomp.errors import CompileError
from aicomp.frontend.report import user_line
from aicomp.importer import ops  # noqa: F401 (it fills the table)
from aicomp.importer.checks import add_checks, may_fail
from aicomp.importer.registry import CONVERTERS, Call, dtype_of, has_kernels, require
from aicomp.importer.sizes import Sizes
from aicomp.symbolic import Shape

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# For each trace, the answers so far: a model repeats its layers. They may rest on guards, so they end with the trace.
_VERDICTS: WeakKeyDictionary[Any, dict[Any, str | None]] = WeakKeyDictionary()


def import_graph(graph: fx.Graph, weights: Collection[int] = ()) -> tuple[ir.Module, list[Any]]:
    """The module, and the SymPy expression for each of its run-time sizes.

    Each node has a fake tensor in `meta["val"]`, whose sizes and strides the inputs and outputs keep.
    `weights` are the positions of the placeholders that seldom change.
    """
    sizes = Sizes()
    placeholders = enumerate(graph.find_nodes(op="placeholder"))
    inputs = {node: position in weights for position, node in placeholders if isinstance(node.meta["val"], Tensor)}
    # The function's signature needs the number of symbols before its body is built.
    strides = {node: _strides(sizes, node.meta["val"]) for node in (*inputs, *_outputs(graph))}
    _declare_all(sizes, graph)

    def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
        results = zip(_convert_all(graph, sizes, arguments), _outputs(graph), strict=True)
        return _with_checks(graph, [(it.value, Port(types.type_of(it.value), strides[node])) for it, node in results])

    ports = [Port(_type(sizes, node.meta["val"]), strides[node], is_weight) for node, is_weight in inputs.items()]
    with new_context(), ir.Location.unknown():
        module = build_module(ports, body, hints := sizes.hints([port.type.shape for port in ports]))
        if hints != sizes.examples:
            types.set_attributes(module.operation, examples=sizes.examples)
        return module, sizes.sources


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and not isinstance(_example(node), _SYMBOLIC)]


def _outputs(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _branches(node: fx.Node) -> list[fx.Graph]:
    """A node that `is_control` has them among its arguments: see `frontend/capture/control.py`."""
    arguments: Any = node.args if node.meta.get("is_control") else ()
    return [argument.graph for argument in arguments if hasattr(argument, "inputs")]


def _declare_all(sizes: Sizes, graph: fx.Graph) -> None:
    for node in _calls(graph):
        fx.node.map_aggregate((node.args, tuple(node.kwargs.values()), node.meta["val"]), partial(_declare, sizes))
        for branch in _branches(node):
            _declare_all(sizes, branch)


def _convert_all(graph: fx.Graph, sizes: Sizes, arguments: list[ir.Value]) -> list[Array]:
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta["val"], Tensor)]
    values: dict[fx.Node, Any] = dict(zip(inputs, map(Array, arguments), strict=True))
    for node in _calls(graph):
        if node.target is operator.getitem:
            (source,) = node.all_input_nodes
            with _location(source):
                values[node] = values[source][node.args[1]]() if node.users else None
        else:
            with _location(node):
                values[node] = (_convert_control if node.meta.get("is_control") else _convert)(node, sizes, values)
    return [values[node] for node in _outputs(graph)]


def _with_checks(graph: fx.Graph, results: list[tuple[ir.Value, Port]]) -> list[tuple[ir.Value, Port]]:
    suspects = [_location(node) for node in _calls(graph) if may_fail(node)]
    checks = add_checks(ir.InsertionPoint.current.block, [value for value, _ in results], suspects)
    return [*results, *[(check, Port(types.type_of(check), is_discarded=True)) for check in checks]]


def _convert_control(node: fx.Node, sizes: Sizes, values: dict[fx.Node, Any]) -> list[Callable[[], Array]]:
    shapes = [sizes.shape(example.shape) for example in _results(node)]

    def tensors(nodes: Any) -> list[ir.Value]:
        return [values[item].value for item in nodes if isinstance(item, fx.Node) and item in values]

    def fitted(results: list[Array]) -> list[Array]:
        return [result.fit(shape) for result, shape in zip(results, shapes, strict=True)]

    def truth(results: list[Array]) -> list[Array]:
        return [results[0].reshape(()).to(DType.bool)]

    def region(number: int, finish: Callable[[list[Array]], list[Array]]) -> tuple[control.Body, list[ir.Value]]:
        branch, constants = _branches(node)[number], cast(Any, node.kwargs["constants"])[number]

        def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, Port]]:
            results = finish(_convert_all(branch, sizes, arguments))
            return _with_checks(branch, [(result.value, Port(types.type_of(result.value))) for result in results])

        return body, [*tensors(node.args[-1]), *tensors(constants)]

    if isinstance(condition := node.args[0], fx.Node):
        results = control.branch(truth([values[condition]])[0].value, [region(0, fitted), region(1, fitted)])
    else:
        carried = [it.value for it in fitted([*map(Array, tensors(node.args[2]))])]
        results = control.loop(carried, region(0, truth), region(1, fitted))
    return [partial(Array, result) for result in results]


def why_unsupported(node: fx.Node) -> str | None:
    """Finds out by converting the node on its own. That may add guards on symbolic sizes."""
    if node.target is operator.getitem:
        return None
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.name() not in CONVERTERS:
        return "there is no kernel for this operator"
    results = _results(node)
    if (first := next((result for result in results if isinstance(result, Tensor)), None)) is None:
        return "it gives no tensor"
    verdicts = _VERDICTS.setdefault(getattr(first, "fake_mode", node.graph), {})
    ignored = _ignored(node)
    key = node.target, ignored, _describe((node.args, tuple(node.kwargs.items()), results))
    if key not in verdicts:
        try:
            _try_converting(node, ignored)
            verdicts[key] = None
        except CompileError as error:
            verdicts[key] = str(error)
    return verdicts[key]


@cache
def _scratch_context() -> ir.Context:
    return new_context()


def _ignored(node: fx.Node) -> frozenset[int]:
    """The results that nothing reads and no kernel could give, such as the state of attention's random generator."""
    if any(user.target is not operator.getitem for user in node.users):
        return frozenset()
    foreign = {n for n, each in enumerate(_results(node)) if isinstance(each, Tensor) and not has_kernels(each.dtype)}
    return frozenset(foreign - {user.args[1] for user in node.users if user.users})


def _try_converting(node: fx.Node, ignored: frozenset[int]) -> None:
    sizes = Sizes()
    operands = [operand for operand in node.all_input_nodes if isinstance(operand.meta["val"], Tensor)]

    def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, Shape]]:
        results = _convert(node, sizes, dict(zip(operands, map(Array, arguments), strict=True)))
        for number, result in enumerate(results if isinstance(results, list) else ()):
            if number not in ignored:
                result()
        return []

    with _scratch_context(), ir.Location.unknown():
        build_module([Port(_type(sizes, operand.meta["val"])) for operand in operands], body)


def _convert(node: fx.Node, sizes: Sizes, values: dict[fx.Node, Any]) -> Array | list[Callable[[], Array | None]]:
    """The node's value, or a function for each of its values."""

    def translate(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [translate(item) for item in argument]
        if isinstance(argument, fx.Node):
            return values[argument] if argument in values else translate(argument.meta["val"])
        require(not isinstance(argument, complex), "there are no kernels for complex numbers")
        if isinstance(argument, torch.SymInt):
            size = sizes.integer(argument)
            return int(size) if size.is_constant else size
        if isinstance(argument, torch.SymFloat):
            return float(argument) if argument.node.expr.is_number else sizes.real(argument)()
        return bool(argument) if isinstance(argument, torch.SymBool) else argument

    target: Any = node.target
    arguments, examples = _arguments(node), _results(node)
    call = Call(sizes, fx.node.map_arg(arguments, _example), examples)
    is_single = isinstance(node.meta["val"], Tensor)

    @cache
    def convert() -> Any:
        results = CONVERTERS[target.name()](call, *translate(arguments))
        return [results] if is_single else results

    def finish(position: int) -> Array | None:
        if not isinstance(examples[position], Tensor):
            return None
        expected = _type(sizes, examples[position])
        if not expected.size:
            return full(0, expected.shape, expected.dtype)
        result = convert()[position]
        result = (result if isinstance(result, Array) else result()).to(expected.dtype)
        # A reduction keeps its axes, and the result of an elementwise op on a number has yet to be broadcast.
        return result.fit(expected.shape) if result.rank == expected.rank else result.reshape(expected.shape)

    finishers: Any = [partial(finish, position) for position in range(len(examples))]
    return finishers[0]() if is_single else finishers  # type: ignore[no-any-return]


def _arguments(node: fx.Node) -> list[Any]:
    target: Any = node.target
    others = target._schema.arguments[len(node.args) :]
    return [*node.args, *[node.kwargs.get(argument.name, argument.default_value) for argument in others]]


def _example(node: fx.Node) -> Any:
    return node.meta["val"]


def _results(node: fx.Node) -> list[Any]:
    return list(value) if isinstance(value := node.meta["val"], list | tuple) and value else [value]


def _type(sizes: Sizes, example: Tensor) -> types.Tensor:
    return types.Tensor(sizes.shape(example.shape), dtype_of(example.dtype))


def _strides(sizes: Sizes, example: Tensor) -> Shape:
    pairs = zip(sizes.shape(example.shape), example.stride(), strict=True)
    return tuple(sizes.integer(0 if size in (0, 1) else stride) for size, stride in pairs)


def _declare(sizes: Sizes, value: Any) -> None:
    value = value.meta["val"] if isinstance(value, fx.Node) else value
    if isinstance(value, Tensor):
        sizes.shape(value.shape)
    elif isinstance(value, torch.SymInt):
        sizes.integer(value)
    elif isinstance(value, torch.SymFloat):
        sizes.real(value)


def _describe(value: Any) -> Any:
    """A key for all that a converter can see of a value."""
    if isinstance(value, fx.Node):
        value = value.meta["val"]
    if isinstance(value, Tensor):
        return value.dtype, value.device, _describe((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, list | tuple):
        return tuple([_describe(item) for item in value])
    return value.node.expr if isinstance(value, _SYMBOLIC) else (type(value), value)


def _location(node: fx.Node) -> ir.Location:
    target = node.meta.get("original_aten", node.target)
    file, _, line = user_line(node.meta.get("stack_trace")).rpartition(":")
    name = f"torch.{target.__name__}" if node.meta.get("is_control") else str(target.overloadpacket)
    return source_location(name, *((file, int(line)) if line.isdigit() else ()))
