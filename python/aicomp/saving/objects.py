"""A model as an object file that holds its code, its weights and a way to start threads."""

import uuid
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from aicomp import pipeline
from aicomp.dialects.context import parse_module
from aicomp.files import replacing
from aicomp.passes.cpu import machine_code
from aicomp.runtime.cpu import ENTRY_POINTS
from aicomp.runtime.saved_file import ALIGNMENT
from aicomp.runtime.threads import PLAIN_THREADS
from aicomp.saving.headers import Compiled, header_for, identifier
from aicomp.saving.signatures import refusal
from aicomp.saving.tracing import Entry, TracedModel
from aicomp.saving.versions import Version
from aicomp.target import CpuTarget

_MOST_WEIGHT_BYTES = 2_000_000_000  # A linker keeps a program's data within reach of 32-bit offsets.


def write_object(path: Path, traced: TracedModel, versions: list[list[Version]], target: CpuTarget) -> None:
    """The header goes beside it, and every name in both starts with the file's own."""
    prefix, offsets, end = identifier(path.stem), {}, ALIGNMENT
    for name, weight in traced.weights.items():
        offsets[name], end = end, end + weight.nbytes + -weight.nbytes % ALIGNMENT
    if end > _MOST_WEIGHT_BYTES:
        raise refusal(f"a linker cannot place its {end:,} bytes of weights; a file for aicomp.load has no such limit")

    # LLVM would read the weights slowly as text. It is given zeros behind a mark, which are filled in afterwards.
    mark, context = uuid.uuid4().hex, llvm.create_context()
    zeros = f"[{end - len(mark)} x i8]"
    layout, value = f"<{{[{len(mark)} x i8], {zeros}}}>", f'<{{[{len(mark)} x i8] c"{mark}", {zeros} zeroinitializer}}>'
    has_state = any(n >= len(it.signature["inputs"]) for it in traced.entries for _, n in it.signature["updates"])
    kind = "global" if has_state else "constant"
    whole = llvm.parse_assembly(f"{PLAIN_THREADS}\n@weights = {kind} {layout} {value}, align {ALIGNMENT}", context)
    whole.get_function("parallel").name = f"{prefix}_parallel"
    whole.get_global_variable("weights").name = f"{prefix}_weights"
    machine = machine_code.machine_for(target)
    whole.triple, whole.data_layout = target.triple, str(machine.target_data)

    programs: list[list[Compiled]] = []
    for entry, choices in zip(traced.entries, versions, strict=True):
        programs.append([])
        for version in choices:
            number = sum(map(len, programs))
            code, compiled = _compile(entry, target, version, prefix, number)
            whole.link_in(llvm.parse_bitcode(code.as_bitcode(), context))
            programs[-1].append(compiled)
    header = header_for(prefix, traced.entries, programs, offsets, target)

    data = bytearray(machine.emit_object(whole))
    memory = torch.frombuffer(data, dtype=torch.uint8)[data.index(mark.encode()) :]
    memory[: len(mark)] = 0
    for name, weight in traced.weights.items():
        memory[offsets[name] :][: weight.nbytes] = weight.reshape(-1).view(torch.uint8)
    with replacing(path) as object_file, replacing(path.with_suffix(".h")) as header_file:
        object_file.write(data)
        header_file.write(header.encode())


def _compile(entry: Entry, target: CpuTarget, version: Version, prefix: str, number: int) -> tuple[Any, Compiled]:
    module = parse_module(entry.graph)
    program = pipeline.compile_module(module, target, frozenset(version.disable), version.schedule)
    code = machine_code.optimised(module.operation, target)
    for function in code.functions:
        if function.name in ENTRY_POINTS:
            function.name = f"{prefix}_{function.name}{number}"
        elif function.name in entry.signature["functions"]:
            function.name = entry.signature["functions"][function.name]
    return code, Compiled(number, program.prepared_bytes, program.in_place)
