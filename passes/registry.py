"""What a pass is, and how the passes are found."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.passmanager import PassManager

import aicomp.passes
from aicomp import extensions
from aicomp.dialects.types import get_attribute, set_attributes
from aicomp.errors import CompileError
from aicomp.target import CpuTarget, CudaTarget, Target, parse_target


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[ir.Operation], None]  # Changes a module in place.

    def __call__(self, module: ir.Operation) -> None:
        with module.context, ir.Location.unknown():
            self.run(module)


def define_pass(run: Callable[[ir.Operation], None]) -> Pass:
    """The function's name is the pass's flag, and the first line of its docstring is its help."""
    return Pass(run.__name__.replace("_", "-"), (run.__doc__ or "").partition("\n")[0], run)


def upstream(pipeline: str) -> Pass:
    """MLIR's own passes, in the syntax of `mlir-opt --pass-pipeline` inside `builtin.module(...)`."""
    return Pass(pipeline, "", lambda module: PassManager.parse(f"builtin.module({pipeline})").run(module))


def all_passes() -> dict[str, Pass]:
    files = pkgutil.walk_packages(aicomp.passes.__path__, "aicomp.passes.")
    values = [value for file in files for value in vars(importlib.import_module(file.name)).values()]
    return {value.name: value for value in values if isinstance(value, Pass) and value.summary}


def with_users_passes(stage: str, passes: Sequence[Pass]) -> Iterator[Pass]:
    """The passes that lead to a stage, with those from `aicomp.register_pass` in their places."""

    def beside(anchor: str, is_before: bool) -> list[Pass]:
        return [added.step for added in extensions.PASSES if (added.anchor, added.is_before) == (anchor, is_before)]

    yield from beside(stage, True)
    for step in passes:
        yield from (*beside(step.name, True), step, *beside(step.name, False))
    yield from beside(stage, False)


def configure(module: ir.Operation, target: Target, disabled: frozenset[str] = frozenset()) -> None:
    """Write the settings into the module, so that its text is all that a pass needs."""
    with module.context:
        set_attributes(module, target=target.name, threads=target.threads)
        if isinstance(target, CudaTarget) and target.tf32:
            set_attributes(module, tf32=target.tf32)
        if disabled:
            set_attributes(module, disabled=sorted(disabled))


def target_of(module: ir.Operation) -> Target:
    return parse_target(get_attribute(module, "target", "cpu"), get_attribute(module, "threads"))


def cpu_target_of(module: ir.Operation) -> CpuTarget:
    if not isinstance(target := target_of(module), CpuTarget):
        raise CompileError(f"this pass is for CPUs, and the module's target is {target.name}")
    return target


def cuda_target_of(module: ir.Operation) -> CudaTarget:
    if not isinstance(target := target_of(module), CudaTarget):
        raise CompileError(f"this pass is for GPUs, and the module's target is {target.name}")
    return CudaTarget(target.chip, target.threads, get_attribute(module, "tf32", ()))


def module_of(op: ir.Operation) -> ir.Operation:
    return op if op.name == "builtin.module" else module_of(op.parent)


def is_enabled(module: ir.Operation, optimisation: str) -> bool:
    return optimisation not in get_attribute(module, "disabled", ())
