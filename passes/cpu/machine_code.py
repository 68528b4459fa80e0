"""From the LLVM dialect to object files or assembly, through llvmlite, which can choose the processor."""

import ctypes
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from aicomp.passes.cpu.pieces import cut_into_pieces
from aicomp.runtime.cpu import ENTRY_POINTS
from aicomp.target import CpuTarget

PIECES_PER_THREAD = 4  # A piece's size says only roughly how long it will take.
# llvmlite lets one thread at a time into LLVM, since its users may share a context. None of our modules does.
_run_passes = ffi.lib.LLVMPY_RunNewModulePassManager._cfn
_emit_to_memory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn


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
    return _optimise(translate_module_to_llvmir(module), (), target)


def _optimise(text: str, exported: Collection[str], target: CpuTarget) -> Any:
    machine, code = machine_for(target), llvm.parse_assembly(text, llvm.create_context())
    code.triple, code.data_layout = target.triple, str(machine.target_data)
    for function in code.functions:
        if not function.is_declaration and function.name not in ENTRY_POINTS:
            function.add_function_attribute("noinline")
            if function.name not in exported:
                function.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The loops are tiled, unrolled and vectorised already.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    _run_passes(builder.getModulePassManager(), code, builder)
    return code


def assembly(module: ir.Operation, target: CpuTarget) -> str:
    return str(machine_for(target).emit_assembly(optimised(module, target)))


def object_files(module: ir.Operation, target: CpuTarget, threads: int) -> list[bytes]:
    """With more than one thread there may be several, to be linked together. The first has the entry points."""
    pieces, exported = cut_into_pieces(module, PIECES_PER_THREAD * threads if threads > 1 else 1)
    if len(pieces) == 1:
        return [_object_file(translate_module_to_llvmir(module), exported, target)]
    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(_object_file, translate_module_to_llvmir(piece), exported, target) for piece in pieces]
        return [job.result() for job in jobs]


def _object_file(text: str, exported: Collection[str], target: CpuTarget) -> bytes:
    with ffi.OutputString() as error:
        if not (buffer := _emit_to_memory(machine_for(target), _optimise(text, exported, target), True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
