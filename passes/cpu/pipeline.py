"""The pipeline for CPUs, by stage, and the program that comes out of it."""

from collections.abc import Callable
from functools import partial

from mlir import ir

from aicomp.dialects.linalg import Generic
from aicomp.dialects.types import get_attribute, to_size
from aicomp.passes.cpu import machine_code
from aicomp.passes.cpu.assign_layouts import assign_layouts
from aicomp.passes.cpu.build_entry import build_entry
from aicomp.passes.cpu.choose_lanes import choose_lanes
from aicomp.passes.cpu.densify_external_calls import densify_external_calls
from aicomp.passes.cpu.fence_masks import fence_masks
from aicomp.passes.cpu.find_updates import find_updates
from aicomp.passes.cpu.flatten_pixels import flatten_pixels
from aicomp.passes.cpu.fuse_kernels import fuse_kernels
from aicomp.passes.cpu.order_updates import order_updates
from aicomp.passes.cpu.pack_factors import pack_factors
from aicomp.passes.cpu.place_barriers import place_barriers
from aicomp.passes.cpu.read_words_in_place import read_words_in_place
from aicomp.passes.cpu.share_tasks import share_tasks
from aicomp.passes.cpu.shrink_fills import shrink_fills
from aicomp.passes.cpu.skip_zeros import skip_zeros
from aicomp.passes.cpu.split_groups import split_groups
from aicomp.passes.cpu.split_reductions import split_reductions
from aicomp.passes.cpu.tile_and_vectorize import tile_and_vectorize
from aicomp.passes.cpu.update_in_place import update_in_place
from aicomp.passes.cpu.winograd import winograd
from aicomp.passes.graph.decompose_attention import decompose_attention
from aicomp.passes.graph.pipeline import BEFORE_FUSION, CLEAN_UP
from aicomp.passes.lower.calls import entry_points, kernel_functions, program_fields
from aicomp.passes.lower.fuse_elementwise import fuse_elementwise
from aicomp.passes.lower.graph_to_linalg import graph_to_linalg
from aicomp.passes.lower.inline_branches import inline_branches
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.lower.merge_siblings import merge_siblings
from aicomp.passes.lower.outline_kernels import outline_kernels
from aicomp.passes.lower.plan_memory import plan_memory
from aicomp.passes.lower.split_prepare import split_prepare
from aicomp.passes.registry import Pass, cpu_target_of, is_enabled, upstream
from aicomp.runtime.program import Program

# The passes that lead up to each stage.
STAGES: dict[str, list[Pass]] = {
    "graph": CLEAN_UP,
    "fused": [
        find_updates,
        decompose_attention,
        skip_zeros,
        *BEFORE_FUSION,
        shrink_fills,
        winograd,
        graph_to_linalg,
        fuse_elementwise,
        flatten_pixels,
        pack_factors,
        read_words_in_place,
        split_groups,
        split_reductions,
        densify_external_calls,
        choose_lanes,
        assign_layouts,
        fuse_kernels,
        share_tasks,
        merge_siblings,
        inline_branches,
    ],
    "linalg": [outline_kernels, split_prepare, order_updates, place_barriers, update_in_place, plan_memory],
    "affine": [tile_and_vectorize],
    "llvm": [
        fence_masks,
        build_entry,
        upstream("lower-affine,convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm,arith-expand"),
        upstream("convert-to-llvm,reconcile-unrealized-casts"),
    ],
}


def assembly(module: ir.Operation) -> str:
    return machine_code.assembly(module, cpu_target_of(module))


def describe(module: ir.Operation) -> Callable[[ir.Operation], Program]:
    """Reads a module at the "linalg" stage, and gives what makes its program once it is at the last."""
    main = next(function for function in entry_points(module) if function.name.value == "main")
    summaries = {name: _summarise(KernelBody(kernel)) for name, kernel in kernel_functions(module).items()}
    program = partial(
        Program,
        target=cpu_target_of(module).name,
        is_parallel=get_attribute(main.operation, "parallel"),
        in_place=get_attribute(module, "in_place", ()),
        **program_fields(module, summaries),
    )

    def finish(lowered: ir.Operation) -> Program:
        shared, own = map(to_size, get_attribute(lowered, "main_bytes"))
        target = cpu_target_of(lowered)
        threads = target.threads if is_enabled(lowered, "parallel-llvm") else 1
        code, *more = machine_code.object_files(lowered, target, threads)
        return program(code=code, more_code=tuple(more), shared_bytes=shared, thread_bytes=own)

    return finish


def _summarise(kernel: KernelBody) -> tuple[str, str]:
    """Its results with their layouts, and its tiles."""

    def sizes(tile: tuple[int, ...]) -> str:
        return "x".join(str(size or "*") for size in tile) or "1"

    def tiles(stages: list[Generic]) -> str:
        registers = " ".join(sizes(stage.attributes["tile"]) for stage in stages)
        return f"task {sizes(stages[-1].attributes['task'])}, registers {registers}"

    def layout(root: Generic) -> str:
        if not (arrangement := root.attributes.get("arrangement")):
            return "as the caller wants"
        block = f" in blocks along {arrangement['minor']}" * (arrangement["minor"] >= 0)
        return f"axes {list(arrangement['order'])}{block}"

    parts = [stages for stages in map(kernel.stages, kernel.results) if stages]
    results = "; ".join(f"{stages[-1].nest.type} {layout(stages[-1])}" for stages in parts)
    return results, "; ".join(map(tiles, parts))
