"""Runs a module in the graph dialect through its target's passes.

A back end is a module with `STAGES`, the passes that lead to each named stage; `assembly`; and `describe`.
"""

import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from mlir import ir

from aicomp.dialects.function import verify_graph
from aicomp.dialects.readings import Readings
from aicomp.dialects.types import set_attributes
from aicomp.errors import CompileError
from aicomp.optimisations import check_names
from aicomp.passes.registry import Pass, configure, with_users_passes
from aicomp.runtime.program import Program
from aicomp.target import Target

Schedule = Mapping[str, Any] | None  # See passes/decisions.py.


def _back_end(target: str) -> ModuleType:
    return import_module(f"aicomp.passes.{'cpu' if target.startswith('cpu') else 'gpu'}.pipeline")


def named_pipelines(device: str = "cpu") -> dict[str, list[Pass]]:
    """`cpu-linalg` goes from the graph dialect to that stage, and `cpu-linalg-to-affine` from one stage to the next."""
    stages = _back_end(device).STAGES
    whole = itertools.accumulate(stages.values())
    steps = {f"{device}-{before}-to-{after}": stages[after] for before, after in itertools.pairwise(stages)}
    return {f"{device}-{stage}": passes for stage, passes in zip(stages, whole, strict=True)} | steps


PIPELINES = named_pipelines()


def lower_module(
    module: ir.Module, target: Target, stage: str, disable: frozenset[str] = frozenset(), schedule: Schedule = None
) -> str:
    """The text of the module at a stage."""
    back_end = _back_end(target.name)
    if stage not in (*back_end.STAGES, "asm"):
        raise CompileError(f"unknown stage {stage!r}: {target.name} has {', '.join(back_end.STAGES)} and asm")
    with module.context, ir.Location.unknown():
        if stage in run_stages(module, target, disable, schedule):
            return str(module)
        return str(back_end.assembly(module.operation))


def compile_module(
    module: ir.Module, target: Target, disable: frozenset[str] = frozenset(), schedule: Schedule = None
) -> Program:
    with module.context, ir.Location.unknown():
        for stage in run_stages(module, target, disable, schedule):
            if stage == "linalg":
                finish = _back_end(target.name).describe(module.operation)
        program: Program = finish(module.operation)
        return program


def run_stages(module: ir.Module, target: Target, disable: frozenset[str], schedule: Schedule) -> Iterator[str]:
    """Gives the name of each stage as the module reaches it. The caller must have entered its context."""
    check_names(disable)
    configure(module.operation, target, disable)
    if schedule is not None:
        set_attributes(module.operation, schedule=dict(schedule))
    return _run(module.operation, _back_end(target.name), disable)


def _run(module: ir.Operation, back_end: ModuleType, disable: frozenset[str]) -> Iterator[str]:
    folder = None
    if root := os.environ.get("AICOMP_DUMP_DIR"):
        os.makedirs(root, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="graph-", dir=root))
    numbers = itertools.count()

    def dump(name: str) -> Path | None:
        if folder is None:
            return None
        path = folder / f"{next(numbers):02}-{name}.mlir"
        path.write_text(module.get_asm(enable_debug_info=True), encoding="utf-8")
        return path

    latest, readings = dump("input"), Readings()
    verify_graph(module)
    for stage, passes in back_end.STAGES.items():
        for step in with_users_passes(stage, passes):
            if step.name in disable:
                continue
            is_ours = bool(step.summary) and step in passes
            readings = readings if is_ours else Readings()
            try:
                with readings.in_use() if is_ours else nullcontext():
                    step(module)
            except Exception as error:
                flag = f"--{step.name}" if step.summary else f"--pass-pipeline=builtin.module({step.name})"
                replay = f"replay it with: {shlex.join(['aicomp-opt', flag, str(latest)])}"
                error.add_note(
                    f"in the pass {step.name}; {replay if latest else 'set AICOMP_DUMP_DIR to keep its input'}"
                )
                raise
            latest = dump(step.name if step.summary else "upstream")
        yield stage
