"""Compiles a graph once more, and notes what each stage makes of each kernel."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlir import ir

from aicomp import pipeline
from aicomp.dialects.context import origins, parse_module
from aicomp.dialects.function import functions, input_ports, operations
from aicomp.dialects.types import get_attribute, to_size, type_of
from aicomp.frontend.launch import CompiledPart
from aicomp.passes.cpu.pipeline import assembly
from aicomp.passes.lower.calls import calls_in, entry_points
from aicomp.passes.lower.dataflow import captured_values
from aicomp.target import CpuTarget

_MARK = "#"  # An op's location becomes this and its number, which the passes carry into its kernel's location.
_FUNCTIONS = ("func.func", "llvm.func", "gpu.func")
_ASSEMBLY = re.compile(r"^_?(kernel_\w+):.*?^\s*(?:\.Lfunc_end|\.cfi_endproc)", re.MULTILINE | re.DOTALL)


@dataclass
class GraphOp:
    """An op before fusion, or an input."""

    label: str
    type: str
    text: str
    inputs: list[int]
    is_steady: bool = False  # It depends on no input but weights.


@dataclass
class Launch:
    function: str
    ops: list[int]
    inputs: list[int]  # The launches whose results it reads.


@dataclass
class Allocation:
    offset: int
    bytes: int
    first: int  # The launch that writes it,
    last: int  # and the last that uses it.


@dataclass
class Levels:
    ops: list[GraphOp] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    texts: dict[str, dict[str, str]] = field(default_factory=dict)  # For each kernel function, by stage.


def levels_of(part: CompiledPart) -> Levels:
    module, levels = parse_module(part.graph), Levels()
    with module.context, ir.Location.unknown():
        for stage in pipeline.run_stages(module, part.target, frozenset(part.disable), part.schedule or None):
            if stage == "graph":
                levels.ops = _number_ops(module.operation)
            elif stage == "linalg":
                _read_launches(module.operation, levels, part.example_sizes)
            if levels.launches:
                # A GPU's kernel has a shorter function of the same name on the host.
                _keep(levels, stage, dict(sorted(_function_texts(module.operation), key=lambda item: len(item[1]))))
        if isinstance(part.target, CpuTarget):
            found = _ASSEMBLY.finditer(assembly(module.operation))
            _keep(levels, "asm", {match[1]: match[0].rpartition("\n")[0].rstrip() for match in found})
    return levels


def _number_ops(module: ir.Operation) -> list[GraphOp]:
    state = ir.AsmState(module)
    ops: list[GraphOp] = []
    numbers: dict[ir.Value, int] = {}
    for function in functions(module):  # `@main`, and then its branches and the bodies of its loops.
        for value, port in input_ports(function):
            if not port.is_weight:
                numbers[value] = len(ops)
                ops.append(GraphOp("input", repr(port.type), "", []))
        for op in operations(function.entry_block):
            if results := [result for result in op.results if isinstance(result.type, ir.RankedTensorType)]:
                inputs = [numbers[value] for value in captured_values(op) if value in numbers]
                op.print(state, text := io.StringIO())
                is_steady = all(ops[number].is_steady for number in inputs)
                ops.append(GraphOp(_label(op), repr(type_of(results[0])), text.getvalue(), inputs, is_steady))
                numbers.update(dict.fromkeys(results, len(ops) - 1))
                op.location = ir.Location.name(f"{_MARK}{len(ops) - 1}")
    return ops


def _label(op: ir.Operation) -> str:
    named = {name: op.attributes[name].value for name in ("fn", "combiner", "callee") if name in op.attributes}
    return named.get("fn") or named.get("callee") or " ".join([op.name.partition(".")[2], *named.values()])


def _read_launches(module: ir.Operation, levels: Levels, sizes: tuple[int, ...]) -> None:
    writers: dict[ir.Value, int] = {}
    allocations: dict[ir.Value, Allocation] = {}
    for number, call in enumerate(calls_in(entry_points(module)[-1])):
        marks = [name for name, _ in origins(call.operation.location) if name.startswith(_MARK)]
        inputs = dict.fromkeys(writers[buffer] for buffer in call.inputs if buffer in writers)
        levels.launches.append(Launch(call.callee, sorted({int(mark[1:]) for mark in marks}), list(inputs)))
        writers.update(dict.fromkeys(call.outputs, number))
        for buffer in (*call.inputs, *call.outputs):
            if isinstance(buffer, ir.OpResult) and (owner := buffer.owner.operation).name == "memref.alloc":
                offset, size = (int(to_size(get_attribute(owner, key)).evaluate(sizes)) for key in ("offset", "bytes"))
                allocations.setdefault(buffer, Allocation(offset, size, number, number)).last = number
    levels.allocations = list(allocations.values())


def _function_texts(parent: ir.Operation) -> Iterator[tuple[str, str]]:
    for op in operations(parent.regions[0].blocks[0]):
        if op.name.endswith(".module"):
            yield from _function_texts(op)
        elif op.name in _FUNCTIONS and (name := op.attributes["sym_name"].value).startswith("kernel"):
            yield name, op.get_asm(use_local_scope=True, assume_verified=True)


def _keep(levels: Levels, stage: str, texts: dict[str, str]) -> None:
    """A kernel's text is followed by that of the tasks which it calls."""
    for name in {launch.function for launch in levels.launches} & texts.keys():
        mentioned = dict.fromkeys([name, *re.findall(r"kernel_\w+", texts[name])])
        levels.texts.setdefault(name, {})[stage] = "\n\n".join(texts[other] for other in mentioned if other in texts)
