"""Compiles the parts of a traced graph, and writes the Python function that runs them."""

import json
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from aicomp import importer
from aicomp.errors import CompileError, UnsupportedError
from aicomp.frontend import codegen, devices, private
from aicomp.frontend.capture import fakes, masks, precision, trials
from aicomp.frontend.capture.partition import Part, owner, partition
from aicomp.frontend.capture.recorder import BOOKKEEPING, UntraceableError
from aicomp.frontend.capture.retrace import Traced
from aicomp.frontend.capture.stacks import is_piece
from aicomp.frontend.capture.usual_sizes import hint_usual_sizes
from aicomp.frontend.capture.views import is_view
from aicomp.frontend.capture.write_backs import mark_updates, span_of, write_backs
from aicomp.frontend.in_place import ApartCheck, recover_aside
from aicomp.frontend.launch import CompiledPart
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Plan
from aicomp.frontend.report import Fallback, FallbackWarning, refuse, user_line
from aicomp.frontend.samples import Sample
from aicomp.target import CpuTarget, Target


def make_plan(
    traced: Traced,
    weights: Sequence[int],
    options: Options,
    inputs_overlap: bool,
    is_guarded: bool = True,
    examples: Sequence[Any] = (),
) -> Plan:
    """`weights` are the inputs that seldom change. The runner takes them apart from the others.
    Unless `is_guarded`, inputs may arrive with other strides than they were traced with. Tuning runs on `examples`."""
    masks.return_masked_weights_apart(traced, weights)
    planner = _Planner(options, dict(zip(traced.inputs, examples, strict=False)))
    writer = _Writer(planner, traced, weights)
    for node in () if is_guarded else traced.inputs:
        writer.conform(node)
    if traced.written and inputs_overlap:
        writer.weights.clear()  # A write to another input may change them in the middle of a call.
    elif traced.written:
        writer.require_apart()
    run = writer.finish()
    planner.functions.append(_function("bind", ["weights"], [*writer.bindings, *run.splitlines(), "return run"]))
    source, constants = "\n\n".join(planner.functions), tuple(planner.constants)
    return Plan(source, constants, tuple(planner.parts), tuple(planner.fallbacks), planner.is_portable)


def fallback_for(node: fx.Node, reason: str) -> Fallback:
    operands = ", ".join(describe(operand.meta["val"]) for operand in node.all_input_nodes)
    return Fallback(f"{node.target}({operands})", user_line(node.meta.get("stack_trace")), reason)


def describe(value: Any) -> str:
    """As in float32[s0, 8]."""
    if not isinstance(value, Tensor):
        return str(value)
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"


def import_part(
    part: Part, weights: Collection[fx.Node], copies: Mapping[fx.Node, fx.Node] | None = None
) -> tuple[Any, list[Any]]:
    """The part in the graph dialect, and the expressions for its run-time sizes. `copies` are from `write_backs`."""
    positions = [position for position, node in enumerate(part.inputs) if node in weights]
    module, sizes = importer.import_graph(part.extract(), positions)
    if copies:
        mark_updates(module, part, copies)
    return module, sizes


class _Planner:
    """What the functions of one plan share."""

    def __init__(self, options: Options, examples: dict[fx.Node, Any]) -> None:
        self.options, self.examples = options, examples
        self.functions: list[str] = []
        self.constants: list[Any] = []
        self.parts: list[CompiledPart] = []
        self.fallbacks: list[Fallback] = []
        self.is_portable = True

    def constant(self, value: Any) -> str:
        for number, known in enumerate(self.constants):
            if known is value:
                return f"c{number}"
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def fall_back(self, fallback: Fallback) -> None:
        if not self.options.fallback:
            raise refuse(fallback)
        self.fallbacks.append(fallback)


class _Writer:
    """Writes the function for one graph. Values from the model reach it as constants, never as text."""

    def __init__(self, planner: _Planner, traced: Traced, weights: Sequence[int]) -> None:
        self.planner, self.traced = planner, traced
        self.lines: list[str] = []
        self.bindings: list[str] = []  # Lines that need run only when the weights change.
        self.names = {node: f"v{position}" for position, node in enumerate(traced.inputs)}
        self.parameters = [self.names[node] for position, node in enumerate(traced.inputs) if position not in weights]
        self.weights = {traced.inputs[position] for position in weights if position not in traced.written}
        self.symbols: set[Any] = set()
        self.inputs_are_apart = False
        if weights:
            self.bindings.append(f"{_items(f'v{position}' for position in weights)}= weights")
        for node in traced.graph.find_nodes(op="placeholder"):
            if "constant" in node.meta:
                self.names[node] = planner.constant(node.meta["constant"])
                planner.is_portable &= node.meta.get("is_literal", False)

    def finish(self) -> str:
        steps = partition(self.traced.graph)
        for step in steps:  # Before any time goes into compiling.
            if isinstance(step, fx.Node) and step.meta.get("host", BOOKKEEPING) != BOOKKEEPING:
                self.planner.fall_back(fallback_for(step, step.meta["host"]))
        for number, step in enumerate(steps):
            if isinstance(step, Part):
                copies = write_backs(step, steps[number + 1 :]) if self.inputs_are_apart else {}
                self.launch(step, self.planner.options.tune / sum(isinstance(other, Part) for other in steps), copies)
            elif step not in self.names:
                self.call(step)
        self.lines.append(f"return {self.render(self.traced.graph.output_node().args[0])}")
        return _function("run", self.parameters, self.lines)

    def new_name(self, node: fx.Node) -> str:
        self.names[node] = f"v{len(self.names)}"
        return self.names[node]

    def render(self, value: Any) -> str:
        """Python for an argument."""
        if isinstance(value, fx.Node):
            if is_piece(value):
                return f"{self.render(value.args[0])}[{value.args[2]}]"
            if value not in self.names:
                self.call(value)  # A view, which is made when it is first needed.
            return self.names[value]
        if isinstance(value, (tuple, list)):
            items = "".join(f"{self.render(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, fakes.SYMBOLIC):
            return self.expression(value.node.expr)
        if isinstance(value, Traced):
            return self.branch(value)
        return repr(value) if value is None or type(value) in (int, bool) else self.planner.constant(value)

    def expression(self, expression: Any) -> str:
        expression = sympy.sympify(expression)
        for symbol in sorted(expression.free_symbols - self.symbols, key=str):
            self.lines.append(f"{symbol} = {self.find(symbol)}")
            self.symbols.add(symbol)
        return f"({fakes.python_source(expression)})"

    def find(self, symbol: Any) -> str:
        """Where the inputs hold a symbol's value."""
        for node in self.traced.inputs:
            name, value = self.names[node], node.meta["val"]
            places = {name: value}
            if isinstance(value, Tensor):
                places = {f"{name}.size({axis})": size for axis, size in enumerate(value.shape)}
                places |= {f"{name}.stride({axis})": stride for axis, stride in enumerate(value.stride())}
            for place, size in places.items():
                if isinstance(size, fakes.SYMBOLIC) and size.node.expr == symbol:
                    return place
        raise UntraceableError(f"no input gives the size {symbol}")

    def layout(self, value: Tensor) -> str:
        return f"{self.render(tuple(value.shape))}, {self.render(value.stride())}, {self.render(value.dtype)}"

    def conform(self, node: fx.Node) -> None:
        value, name = node.meta["val"], self.names[node]
        if isinstance(value, Tensor) and value.layout == torch.strided and node.users:
            self.lines.append(f"{name} = conform({name}, {self.layout(value)})")

    def require_apart(self) -> None:
        """Checks that the inputs which are written share no memory with any other."""
        tensors = [node for node in self.traced.inputs if isinstance(node.meta["val"], Tensor)]
        written = [self.traced.inputs[position] for position in self.traced.written]
        others = [node for node in tensors if node not in written and node not in self.weights]
        weights = self.render(tuple(node for node in tensors if node in self.weights))
        spans = self.render(tuple(span_of(node.meta["val"]) for node in written))
        self.bindings.append(f"require_apart = {self.render(ApartCheck)}({weights})")
        self.lines.append(f"require_apart({self.render(tuple(written))}, {spans}, {self.render(tuple(others))})")
        self.inputs_are_apart = True

    def branch(self, traced: Traced) -> str:
        writer = _Writer(self.planner, traced, ())
        for node in traced.inputs:
            writer.conform(node)
        source = writer.finish()
        name = f"branch{len(self.planner.functions)}"
        self.planner.functions.append(source.replace("run", name, 1))
        return name

    def call(self, node: fx.Node) -> None:
        """Has PyTorch compute a node."""
        arguments = [*map(self.render, node.args)]
        if node.target is torch.ops.aten.copy_.default and owner(node.all_input_nodes[0]).meta.get("keeps_version"):
            arguments[0] += ".data"
        if node.kwargs:
            arguments.append(f"**{{{', '.join(f'{key!r}: {self.render(item)}' for key, item in node.kwargs.items())}}}")
        line = f"{self.new_name(node)} = {self.render(node.target)}({', '.join(arguments)})"
        is_bookkeeping = is_view(node.target) or node.target is operator.getitem
        if isinstance(node.target, private.Operator) and not is_bookkeeping:
            if node.target.namespace in ("aten", "prims"):
                line = f"with autocast_disabled(): {line}"  # The graph has autocast's casts in it already.
            else:
                self.planner.is_portable = False  # Its fake implementation may change.
        if torch.is_grad_enabled() and not is_bookkeeping:
            self.lines += ["with torch.no_grad():", f"    {line}"]
        else:
            self.lines.append(line)
        if not is_view(node.target):
            self.conform(node)

    def launch(self, part: Part, seconds: float, copies: dict[fx.Node, fx.Node]) -> None:
        """`copies` are the steps that copy a result to an input. Those that the program does itself get a name."""
        try:
            target = devices.target_for(part.device, self.planner.options.target)
        except UnsupportedError as error:
            self.give_up(part, error)
            return
        options = self.planner.options
        if not isinstance(target, CpuTarget) and (options.tune or options.schedule):
            raise CompileError("tune and schedule work only on the CPU")
        self.weights -= {node for node in part.inputs if node.meta["val"].device != part.device}
        part.inputs = dict.fromkeys(sorted(part.inputs, key=self.weights.__contains__))
        try:
            module, sizes = import_part(part, self.weights, copies)
            precision.annotate(module, options, part, self.planner.examples)
            compiled = self.compile(part, module, sizes, target, seconds)
        except Exception as error:
            self.give_up(part, error)
            return
        number, program = len(self.planner.parts), compiled.program
        self.planner.parts.append(compiled)

        size_list = _items(map(self.expression, sizes))
        inputs = [self.moved(node, part.device) for node in part.inputs]
        overwritten = {
            node: copies[node].all_input_nodes[0] for n, node in enumerate(part.outputs) if n in program.in_place
        }
        for node in part.outputs:
            if node in overwritten:
                self.names[node] = self.names[copies[node]] = self.render(overwritten[node])
                continue
            layout = self.layout(node.meta["val"])
            size = node.meta["val"].numel() * node.meta["val"].element_size()
            large, small = f"allocate_large{number}", f"allocate{number}"
            if isinstance(size, int):
                allocate = large if size >= devices.LARGE_BYTES else small
            else:
                allocate = f"({large} if {self.render(size)} >= {devices.LARGE_BYTES} else {small})"
            self.lines.append(f"{self.new_name(node)} = {allocate}({layout})")
        outputs = [self.names[node] for node in part.outputs]
        known = self.addresses_for_writing(overwritten.values())
        pointers = [
            known.get(node, f"address({name})") if position in program.read_by_main else "0"
            for position, (node, name) in enumerate(zip(part.inputs, inputs, strict=True))
        ]
        if count := len(self.weights.intersection(part.inputs)):
            self.bindings.append(f"addresses{number} = ({_items(pointers[-count:])})")
            pointers[-count:] = [f"*addresses{number}"]
        pointers += [known[overwritten[n]] if n in overwritten else f"{self.names[n]}.data_ptr()" for n in part.outputs]
        if compiled.sample:
            sample, taken = self.render(compiled.sample), f"({_items(inputs[:-count])}), ({_items(inputs[-count:])})"
            self.lines.append(f"if {sample}.is_wanted: {sample}.take(({size_list}), {taken})")
        entry = f"run{number}"
        if program.prepared_from:
            prepared = _items(inputs[position] for position in program.prepared_from)
            self.bindings.insert(1, f"{entry} = part{number}.entry(({prepared}))")  # First, as it may move them.
        recover = f"part{number}.recover"
        if overwritten:
            recover = f"{self.render(recover_aside)}({recover}, {program.in_place})"
        self.lines += [
            f"if status := {entry}(context{number}(), {size_list}{_items(pointers)}):",
            f"    {recover}(status, ({size_list}), ({_items(inputs)}), ({_items(outputs)}))",
        ]
        wholes = dict.fromkeys(map(owner, overwritten.values()))
        if changed := tuple(whole for whole in wholes if not whole.meta.get("keeps_version")):
            self.lines.append(f"{self.render(torch.autograd.graph.increment_version)}({self.render(changed)})")

    def addresses_for_writing(self, inputs: Collection[fx.Node]) -> dict[fx.Node, str]:
        """Asking with `data_ptr` ends any sharing by copy-on-write."""
        addresses = {}
        for whole in dict.fromkeys(map(owner, inputs)):
            addresses[whole] = f"{self.names[whole]}_at"
            self.lines.append(f"{addresses[whole]} = {self.names[whole]}.data_ptr()")
            if pieces := [*filter(is_piece, whole.users)]:
                step, value = f"{self.names[whole]}_step", whole.meta["val"]
                self.lines.append(f"{step} = {self.render(value.stride(0) * value.element_size())}")
                addresses |= {piece: f"{addresses[whole]} + {piece.args[2]} * {step}" for piece in pieces}
        return addresses

    def compile(self, part: Part, module: Any, sizes: list[Any], target: Target, seconds: float) -> CompiledPart:
        hint_usual_sizes(module, sizes, self.planner.examples)
        options, text, tuned = self.planner.options, codegen.text_of(module), None
        disable = options.disabled_on(target)
        hints = tuple(fakes.example_value(size, (node.meta["val"] for node in self.traced.inputs)) for size in sizes)
        if seconds and isinstance(target, CpuTarget):
            tuned = trials.search(part, text, hints, target, disable, seconds, self.planner.examples)
        replayed = json.loads(options.schedule or "null")
        program, schedule = tuned or (codegen.generate(text, target, disable, module, replayed), replayed or {})
        is_measured = options.quantisation and isinstance(target, CpuTarget) and self.weights.intersection(part.inputs)
        sample = Sample() if is_measured else None
        trust = options.trust_addresses
        return CompiledPart(program, part.device, hints, text, target, disable, schedule, sample, trust)

    def moved(self, node: fx.Node, device: torch.device) -> str:
        name = self.render(node)
        if node.meta["val"].device == device:
            return name
        self.lines.append(f"{name}_moved = {name}.to({self.render(device)})")
        return f"{name}_moved"

    def give_up(self, part: Part, error: Exception) -> None:
        """A fault in the compiler need not stop the model."""
        if not self.planner.options.fallback:
            raise error
        reason = str(error) if isinstance(error, UnsupportedError) else f"compiling failed with {error!r}"
        nodes = [node for node in part.nodes if not is_view(node.target)]
        self.planner.fall_back(Fallback(f"{len(nodes)} operators", user_line(nodes[0].stack_trace), reason))
        self.planner.is_portable = False
        warnings.warn(f"aicomp runs {self.planner.fallbacks[-1]}", FallbackWarning, stacklevel=1)
        for node in nodes:
            self.call(node)


def _function(name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])


def _items(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
