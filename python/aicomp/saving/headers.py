"""The C header of a model's object file. It chooses among the kinds of call, as `runtime/saved.py` does."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from aicomp.runtime.formulas import Formula
from aicomp.runtime.program import Status
from aicomp.saving.signatures import refusal
from aicomp.saving.tracing import Entry
from aicomp.target import CpuTarget

_TYPES = {"bool": "bool", "float16": "uint16_t", "float32": "float", "float64": "double"}
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "And": "&&", "Or": "||", "Equality": "==", "Unequality": "!="},
    **{"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"},
}
_FUNCTIONS = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "aicomp_floor_divide({}, {})"),
    **dict.fromkeys(["Mod", "PythonMod"], "aicomp_modulo({}, {})"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "((double){} / {})"),
    **dict.fromkeys(["Pow", "PowByNatural"], "(int64_t)pow({}, {})"),
    **{"Max": "({0} > {1} ? {0} : {1})", "Min": "({0} < {1} ? {0} : {1})", "Abs": "({0} < 0 ? -{0} : {0})"},
    **{"RoundToInt": "(int64_t)rint({})", "FloorToInt": "(int64_t)floor({})", "CeilToInt": "(int64_t)ceil({})"},
    **{"Not": "!{}", "ToFloat": "(double){}", "TruncToInt": "(int64_t){}"},
    **{"FloatPow": "pow({}, {})", "OpaqueUnaryFn_sqrt": "sqrt({})"},
}


@dataclass(frozen=True)
class Compiled:
    """One program in the object file."""

    number: int
    prepared_bytes: int
    in_place: tuple[int, ...]


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def header_for(
    prefix: str,
    entries: Sequence[Entry],
    programs: Sequence[Sequence[Compiled]],
    offsets: Mapping[str, int],
    target: CpuTarget,
) -> str:
    signatures = [entry.signature for entry in entries]
    if len({repr(_outline(signature)) for signature in signatures}) > 1:
        calls = " and ".join(signature["signature"] for signature in signatures)
        raise refusal(f"one C function cannot take calls that differ in more than their sizes: {calls}")
    tensors = [name for name, argument in signatures[0]["arguments"].items() if "shape" in argument]
    inputs = dict(zip(tensors, _distinct(f"in_{identifier(name)}" for name in tensors), strict=True))

    sizes, shapes = _size_parameters(signatures, inputs)
    cases = [
        _case(signature, shapes, inputs, offsets, listed)
        for signature, listed in zip(signatures, programs, strict=True)
    ]
    arguments, written = signatures[0]["arguments"], {name for case in cases for name in case["written"]}
    types = {name: "const " * (inputs[name] not in written) + _type(arguments[name]) for name in tensors}
    template = Path(__file__).with_name("header.h.jinja").read_text(encoding="utf-8")
    return jinja2.Template(template, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True).render(
        prefix=prefix,
        target=target,
        statuses=list(Status),
        sizes=sizes,
        inputs=[(types[name], inputs[name], shapes[name]) for name in tensors],
        outputs=[_type(output) for output in _returned(signatures[0])],
        cases=cases,
    )


def _size_parameters(
    signatures: Sequence[Mapping[str, Any]], inputs: Mapping[str, str]
) -> tuple[list[str], dict[str, list[str]]]:
    """The parameters, and each input's shape in terms of them.

    An axis has one unless it is always one number. Axes share it if they were given one name, or are always equal.
    """
    parameters: dict[tuple[Any, ...], str] = {}
    shapes: dict[str, list[str]] = {name: [] for name in inputs}
    for name, parameter in inputs.items():
        ports = [signature["arguments"][name] for signature in signatures]
        for axis, column in enumerate(zip(*(port["shape"] for port in ports), strict=True)):
            if isinstance(column[0], int) and all(size == column[0] for size in column):
                shapes[name].append(str(column[0]))
                continue
            declared = ports[0].get("names", {}).get(str(axis))
            wanted = f"n_{identifier(declared)}" if declared else f"{parameter}_size{axis}"
            wanted += f"_{len(parameters)}" * (wanted in parameters.values())
            shapes[name].append(parameters.setdefault((declared, not declared and repr(column)), wanted))
    return list(parameters.values()), shapes


def _case(
    signature: Mapping[str, Any],
    shapes: Mapping[str, list[str]],
    inputs: Mapping[str, str],
    offsets: Mapping[str, int],
    programs: Sequence[Compiled],
) -> dict[str, Any]:
    """One kind of call, in terms of the C function's parameters."""
    axes = [pair for name in shapes for pair in zip(signature["arguments"][name]["shape"], shapes[name], strict=True)]
    symbols = {formula: parameter for formula, parameter in axes if isinstance(formula, str)}
    tests = [_expression(condition, symbols) for condition in signature["conditions"]]
    tests += [f"{size} == {wanted}" for formula, size in axes if (wanted := _expression(formula, symbols)) != size]
    addresses = [inputs[name] for name in signature["inputs"]]
    addresses += [f"(weights+{offsets[name]})" if name else "0" for name in signature["weights"]]
    updates, numbers = dict(signature["updates"]), itertools.count()
    results, copies = [], []  # A new value that the kernels cannot write in place is copied there afterwards.
    for number, output in enumerate(signature["outputs"]):
        if number not in updates:
            results.append(f"out{next(numbers)}")
        elif all(number in program.in_place for program in programs):
            results.append(addresses[updates[number]])
        else:
            size = _expression(["Mul", f"(int64_t)sizeof({_type(output)})", *output["shape"]], symbols)
            results.append(f"new{number}")
            copies.append((results[-1], addresses[updates[number]], size))
    return {
        "test": " && ".join(dict.fromkeys(tests)) or "true",
        "sizes": [_expression(size, symbols) for size in signature["sizes"]],
        "programs": programs,
        "copies": copies,
        "addresses": [*addresses, *results],
        "written": [addresses[input] for input in updates.values()],
        "shapes": [[_expression(size, symbols) for size in output["shape"]] for output in _returned(signature)],
    }


def _returned(signature: Mapping[str, Any]) -> list[Any]:
    """The outputs that are not new values of inputs."""
    return [output for number, output in enumerate(signature["outputs"]) if number not in dict(signature["updates"])]


def _outline(signature: Mapping[str, Any]) -> list[Any]:
    ports = [*signature["arguments"].items(), *enumerate(_returned(signature))]
    return [(name, port["dtype"], len(port["shape"])) if "shape" in port else (name, port) for name, port in ports]


def _distinct(names: Iterable[str]) -> list[str]:
    listed = list(names)
    return listed if len(set(listed)) == len(listed) else [f"{name}_{number}" for number, name in enumerate(listed)]


def _type(port: Mapping[str, Any]) -> str:
    return _TYPES.get(port["dtype"], f"{port['dtype']}_t")


def _expression(formula: Formula, symbols: Mapping[str, str]) -> str:
    if not isinstance(formula, list):
        return (
            symbols.get(formula, formula)
            if isinstance(formula, str)
            else f"({formula})"
            if formula < 0
            else str(formula)
        )
    function, *operands = formula[0], *[_expression(operand, symbols) for operand in formula[1:]]
    if function in _OPERATORS:
        return f"({f' {_OPERATORS[function]} '.join(operands)})"
    while len(operands) > 2:  # Max and Min take any number.
        operands[:2] = [_FUNCTIONS[function].format(*operands[:2])]
    return _FUNCTIONS[function].format(*operands)
