"""The pipeline for CUDA, by stage, and the program that comes out of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlir import ir
from mlir.dialects import func, gpu

from aicomp.dialects.function import operations
from aicomp.dialects.types import IndexMap, from_attribute, get_attribute, to_size
from aicomp.passes.gpu.choose_schedules import choose_schedules
from aicomp.passes.gpu.decompose_wide_attention import decompose_wide_attention
from aicomp.passes.gpu.generate_kernels import generate_kernels
from aicomp.passes.gpu.group_kernels import group_kernels
from aicomp.passes.gpu.hoist_shortcuts import hoist_shortcuts
from aicomp.passes.gpu.kernel import Kernel, long_axes, read_kernel
from aicomp.passes.gpu.kernels.maps import NO_AXIS
from aicomp.passes.gpu.lay_out_tensors import lay_out_tensors
from aicomp.passes.gpu.narrow_intermediates import narrow_intermediates
from aicomp.passes.gpu.overlap_launches import overlap_launches
from aicomp.passes.gpu.reduce_in_levels import reduce_in_levels
from aicomp.passes.gpu.sort_by_ranks import sort_by_ranks
from aicomp.passes.gpu.unroll_recurrences import unroll_recurrences
from aicomp.passes.graph.decompose import decompose
from aicomp.passes.graph.fold_output_views import fold_output_views
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.hoist_elementwise import hoist_elementwise
from aicomp.passes.graph.pipeline import QUANTIZE
from aicomp.passes.graph.remove_empty import remove_empty
from aicomp.passes.graph.simplify import simplify
from aicomp.passes.lower.calls import arguments, calls_in, entry_points, kernel_functions, program_fields
from aicomp.passes.lower.fuse_elementwise import fuse_elementwise
from aicomp.passes.lower.graph_to_linalg import graph_to_linalg
from aicomp.passes.lower.outline_kernels import outline_kernels
from aicomp.passes.lower.plan_memory import plan_memory
from aicomp.passes.lower.split_prepare import split_prepare
from aicomp.passes.registry import Pass, cuda_target_of, upstream
from aicomp.runtime.cuda_launches import Base
from aicomp.runtime.program import Program
from aicomp.symbolic import ZERO

# The passes that lead up to each stage.
STAGES: dict[str, list[Pass]] = {
    "graph": [graph_dce, remove_empty, simplify, graph_cse],
    "fused": [
        *(
            *QUANTIZE,
            unroll_recurrences,
            decompose_wide_attention,
            decompose,
            sort_by_ranks,
            reduce_in_levels,
            simplify,
            graph_cse,
            hoist_elementwise,
            simplify,
        ),
        *(
            graph_cse,
            graph_dce,
            fold_output_views,
            hoist_shortcuts,
            graph_to_linalg,
            fuse_elementwise,
            narrow_intermediates,
        ),
        *(lay_out_tensors, group_kernels),
    ],
    "linalg": [outline_kernels, split_prepare, choose_schedules, overlap_launches, plan_memory],
    "gpu": [generate_kernels],
    # convert-gpu-to-nvvm also lowers arith, cf and vector, and makes math ops calls to libdevice, which MLIR embeds.
    "llvm": [
        upstream(
            "gpu.module(convert-scf-to-cf,convert-nvvm-to-llvm,convert-gpu-to-nvvm,convert-math-to-llvm,reconcile-unrealized-casts)"
        )
    ],
}
_PTX_VERSIONS = {100: 86, 120: 87}  # The first that knows the chip. 8.0 has all that the kernels use.


def assembly(module: ir.Operation) -> str:
    target = cuda_target_of(module)
    options = f"chip={target.chip} features=+ptx{_PTX_VERSIONS.get(target.capability, 80)} O=2"
    upstream(f"nvvm-attach-target{{{options}}},gpu-module-to-binary{{format=isa}}")(module)
    binary = next(op for op in operations(module.regions[0].blocks[0]) if op.name == "gpu.binary")
    return str(gpu.ObjectAttr(binary.attributes["objects"][0]).object.decode())


def describe(module: ir.Operation) -> Callable[[ir.Operation], Program]:
    """Reads a module at the "linalg" stage, and gives what makes its program once it is at the last."""
    entries = {function.name.value: function for function in entry_points(module)}
    main, functions = entries["main"], kernel_functions(module)
    kernels = {name: read_kernel(function) for name, function in functions.items()}
    schedules = {name: get_attribute(function.operation, "schedule") for name, function in functions.items()}
    summaries = {name: (_results(kernel), _tiles(schedules[name])) for name, kernel in kernels.items()}
    entry_records = {name: _entry_record(function, kernels, schedules) for name, function in entries.items()}
    program = partial(
        Program,
        target=cuda_target_of(module).name,
        shared_bytes=to_size(get_attribute(main.operation, "workspace_bytes")),
        thread_bytes=ZERO,
        is_parallel=True,
        **program_fields(module, summaries),
    )

    def finish(lowered: ir.Operation) -> Program:
        launches = {name: _to_json(get_attribute(op, "launch")) for name, op in generated_functions(lowered).items()}
        return program(code=assembly(lowered).encode(), launch={"functions": launches, **entry_records})

    return finish


def generated_functions(module: ir.Operation) -> dict[str, ir.Operation]:
    holder = next(op for op in operations(module.regions[0].blocks[0]) if op.name == "gpu.module")
    ops = operations(holder.regions[0].blocks[0])
    return {op.attributes["sym_name"].value: op for op in ops if "aicomp.launch" in op.attributes}


def _entry_record(function: func.FuncOp, kernels: dict[str, Kernel], schedules: dict[str, Any]) -> dict[str, Any]:
    """See `runtime.cuda_launches`."""
    given = arguments(function, "input", "weight", "output")
    places: dict[ir.Value, list[Any]] = {value: [number, 0] for number, value in enumerate(given)}
    marks = from_attribute(function.arg_attrs) if len(function.arguments) else ()
    places |= {v: [Base.PREPARED, marks[v.arg_number]["aicomp.prepared"]] for v in arguments(function, "prepared")}
    launches, spans, latest_wave = [], [0] * len(given), None
    for call in calls_in(function):
        buffers, wave = [*call.inputs, *call.outputs], get_attribute(call.operation, "wave")
        for number, buffer in enumerate(buffers):
            if buffer not in places:
                places[buffer] = [Base.WORKSPACE, _to_json(get_attribute(buffer.owner.operation, "offset"))]
            elif places[buffer][0] >= 0:
                spans[places[buffer][0]] = kernels[call.callee].buffers[number].bytes.to_json()
        for number in range(len(schedules[call.callee])):
            waits, latest_wave = wave is None or wave != latest_wave or number > 0, wave
            launches.append(
                {"function": f"{call.callee}_{number}", "buffers": [places[b] for b in buffers], "waits": waits}
            )
    workspace = _to_json(get_attribute(function.operation, "workspace_bytes"))
    return {"launches": launches, "spans": spans, "workspace_bytes": workspace}


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_json(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    return to_size(value).to_json() if isinstance(value, IndexMap) else value


def _results(kernel: Kernel) -> str:
    def layout(number: int) -> str:
        buffer = kernel.buffers[number]
        order = kernel.order(buffer.offset, buffer.tensor.shape, long_axes(buffer.tensor.shape))
        return f"{buffer.tensor} axes {list(order)}"

    return "; ".join(map(layout, kernel.results))


def _tiles(schedule: tuple[dict[str, Any], ...]) -> str:
    def unused(name: str) -> int:
        return NO_AXIS if name in ("repeat_axis", "across") else 0

    def sizes(entry: dict[str, Any]) -> str:
        return " ".join(f"{name}={value}" for name, value in entry.items() if name != "kind" and value != unused(name))

    return "; ".join(f"{entry['kind']} {sizes(entry)}" for entry in schedule)
