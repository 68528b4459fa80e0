"""Has `aicomp.compile` build CUDA kernels for tensors on the CPU, and run them in the emulator."""

import contextlib
import ctypes
import dataclasses
import shutil
import subprocess
import tempfile
from unittest import mock

import numpy as np
from mlir import ir

from aicomp import pipeline
from aicomp.dialects.context import parse_module
from aicomp.frontend import codegen, devices
from aicomp.frontend.options import Options
from aicomp.passes.gpu import pipeline as gpu_pipeline
from aicomp.runtime.cuda_launches import bind, evaluate
from gpu.emulator import interpreter
from gpu.emulator.memory import Memory

GAP = 1024  # Unmapped bytes around each buffer.


def assemble(code, chip):
    """What ptxas says of the code, or None where there is no ptxas."""
    if not shutil.which("ptxas"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        command = ["ptxas", "-v", f"-arch={chip}", "-o", f"{folder}/code.cubin", "-"]
        result = subprocess.run(command, input=code, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return result.stderr.decode()


def _host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Executable:
    def __init__(self, program, borrow=None):
        self.program, self.prepared = program, np.zeros(program.prepared_bytes, np.uint8)

    def latest_ticks(self):
        return None

    def prepare(self, _, *values):
        if "prepare" in self.program.launch:
            self._call("prepare", values)

    def run(self, _, *values):
        self._call("main", values)
        return 0

    def _call(self, name, values):
        program, entry = self.program, self.program.launch[name]
        sizes, given = values[: program.size_count], values[program.size_count :]
        spans = [evaluate(span, sizes) for span in (*entry["spans"], entry["workspace_bytes"], program.prepared_bytes)]
        ends = np.cumsum([GAP, *[(span // GAP + 2) * GAP for span in spans]]).tolist()
        memory, parts = Memory(ends[-1]), [slice(start, start + span) for start, span in zip(ends, spans, strict=False)]
        for number, part in enumerate(parts):
            memory.is_mapped[part] = True
            if number < program.input_count and spans[number]:
                memory.data[part] = _host(given[number], spans[number])
        memory.data[parts[-1]] = self.prepared
        for record in entry["launches"]:
            launch = bind(program.launch["functions"], record, sizes, ends[:-1])
            interpreter.run(program.launch["operations"][launch.function], launch, memory)
        self.prepared = memory.data[parts[-1]].copy()
        for number in range(program.input_count, len(given)):
            if spans[number]:
                _host(given[number], spans[number])[:] = memory.data[parts[number]]


@contextlib.contextmanager
def emulated(target):
    """Gives a list, which gains each program that is compiled."""
    programs, disabled_on = [], Options.disabled_on

    def generate(text, _, disable, *unused):
        operations = {}

        def read(module):
            with ir.Location.unknown():
                module.verify()
                functions = gpu_pipeline.generated_functions(module)
                operations.update({name: interpreter.Op(function, {}) for name, function in functions.items()})

        stages = gpu_pipeline.STAGES
        with mock.patch.dict(stages, gpu=[*stages["gpu"], dataclasses.replace(stages["gpu"][0], run=read)]):
            program = pipeline.compile_module(parse_module(text), target, frozenset(disable))
        programs.append(program)
        return dataclasses.replace(program, launch=program.launch | {"operations": operations})

    devices.device_for.cache_clear()
    with (
        mock.patch.object(codegen, "generate", generate),
        mock.patch.object(Options, "disabled_on", lambda options, _: disabled_on(options, target)),
        mock.patch.object(devices, "Executable", Executable),
        mock.patch("aicomp.frontend.cache.read", return_value=[]),
        mock.patch("aicomp.frontend.cache.write"),
    ):
        try:
            yield programs
        finally:
            devices.device_for.cache_clear()
