"""From the LLVM dialect to an object file or assembly, through llvmlite, which can choose the processor."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from aicomp.runtime.cpu import ENTRY_POINTS
from aicomp.target import CpuTarget


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def machine_for(target: CpuTarget) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, target.features, opt=2, reloc="pic", codemodel="small"
    )


def optimised(module: ir.Operation, target: CpuTarget) -> Any:
    """An LLVM module that exports the entry points."""
    machine = machine_for(target)
    code = llvm.parse_assembly(translate_module_to_llvmir(module), llvm.create_context())
    code.triple, code.data_layout = target.triple, str(machine.target_data)
    for function in code.functions:
        if not function.is_declaration and function.name not in ENTRY_POINTS:
            function.linkage = "internal"
            function.add_function_attribute("noinline")
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The loops are tiled, unrolled and vectorised already.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(code, builder)
    return code


def emit(module: ir.Operation, target: CpuTarget, assembly: bool = False) -> bytes:
    machine, code = machine_for(target), optimised(module, target)
    return machine.emit_assembly(code).encode() if assembly else machine.emit_object(code)
