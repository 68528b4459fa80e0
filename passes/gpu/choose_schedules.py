"""
    func.func private @kernel_0(...)      gains      {aicomp.schedule = [{kind = "rows", team = 32, width = 8, ...}]}

A schedule names a generator and gives its tile sizes, with an entry for each launch. One that is there already stays.
`aicomp.steady` lists the buffers that no kernel writes, which may be read while the kernel before still runs.
"""

from dataclasses import asdict
from itertools import product as combinations

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.context import IRError
from aicomp.dialects.types import get_attribute, set_attributes, type_of
from aicomp.passes.gpu.contraction import as_contractions
from aicomp.passes.gpu.kernel import Kernel, Step, long_axes, read_kernel
from aicomp.passes.gpu.kernels.attention import DEPTH, AttentionSchedule
from aicomp.passes.gpu.kernels.fragments import PIECE_ROWS
from aicomp.passes.gpu.kernels.maps import NO_AXIS, MapSchedule, is_unrolled
from aicomp.passes.gpu.kernels.rows import MAX_CHUNKS, Rows, RowSchedule, as_rows, runs_along_rows
from aicomp.passes.gpu.kernels.scatter import ScatterSchedule, initial_copy
from aicomp.passes.gpu.kernels.thread import ACCESS_BYTES, WARP, is_multiple
from aicomp.passes.gpu.kernels.warp_product import WarpSchedule
from aicomp.passes.gpu.kernels.warpgroup_product import WarpgroupSchedule
from aicomp.passes.gpu.product_cost import choose_product
from aicomp.passes.lower.calls import calls_in, entry_points, kernel_functions
from aicomp.passes.lower.work import work
from aicomp.passes.registry import cuda_target_of, define_pass
from aicomp.symbolic import Expr, ceil_divide, expr, product, round_up
from aicomp.target import KIB, CudaTarget

Schedule = MapSchedule | RowSchedule | WarpSchedule | WarpgroupSchedule | AttentionSchedule | ScatterSchedule
KINDS: dict[str, type[Schedule]] = {
    "map": MapSchedule,
    "rows": RowSchedule,
    "warp_product": WarpSchedule,
    "warpgroup_product": WarpgroupSchedule,
    "attention": AttentionSchedule,
    "scatter": ScatterSchedule,
}
THREADS = 128  # A warp for each of a multiprocessor's schedulers.
BUSY = 512  # Threads that keep a multiprocessor busy.
MAX_THREADS = 1024
MAX_WIDTH = 8
MAX_STENCIL = 80  # Loads in one thread: more would spill registers.


def schedules_of(function: func.FuncOp) -> list[Schedule]:
    try:
        entries = [dict(entry) for entry in get_attribute(function.operation, "schedule")]
        return [KINDS[entry.pop("kind")](**entry) for entry in entries]
    except (TypeError, KeyError, ValueError):
        raise IRError(function.operation, "needs an `aicomp.schedule` as --choose-schedules writes it") from None


def _width(kernel: Kernel, size: Expr) -> int:
    """Elements in a vector: 16 bytes of the narrowest large tensor, or fewer that divide the size."""
    largest = max(kernel.measure(buffer.tensor.size) for buffer in kernel.buffers.values())
    large = [buffer.tensor for buffer in kernel.buffers.values() if 4 * kernel.measure(buffer.tensor.size) >= largest]
    width = min(MAX_WIDTH, ACCESS_BYTES // min(tensor.dtype.bytes for tensor in large))
    while not is_multiple(size, width):
        width //= 2
    return width


def _choose_rows(kernel: Kernel, rows: Rows, target: CudaTarget) -> RowSchedule:
    width = _width(kernel, rows.length)
    vectors, count, team = kernel.measure(rows.length) // width, kernel.measure(rows.count), 1
    while team < min(vectors, MAX_THREADS):
        if team >= 8 and 2 * vectors <= team * MAX_CHUNKS and count * team >= target.threads * BUSY:
            break
        team *= 2
    return RowSchedule(width, max(team, THREADS), team)


def _choose_map(kernel: Kernel, target: CudaTarget) -> MapSchedule:
    (step,) = kernel.steps
    nest, shape = step.nest, step.nest.type.shape
    order = kernel.order(kernel.buffers[step.result].offset, shape, long_axes(shape))
    size, plenty = kernel.measure(nest.type.size), target.threads * BUSY
    length = product(nest.extents[nest.type.rank :])
    load = kernel.main_load(nest.loads)
    is_flat = not nest.reduction and all(
        kernel.offset(each) == kernel.buffers[step.result].offset for each in nest.loads
    )
    width = _width(kernel, nest.type.size if is_flat or not order else shape[order[-1]])
    if nest.reduction and not is_unrolled(length):
        slices = 1
        while slices < WARP and size // width * slices < plenty and 4 * slices < kernel.measure(length):
            slices *= 2
        return MapSchedule(width, max(THREADS, 8 * slices), slices=slices)
    while width > 2 and size // width < plenty // 2 and work(*nest.roots) * kernel.measure(length) > 8:
        width //= 2  # A small kernel ends soonest with little in each thread.
    if (
        not is_flat
        and load is not None
        and len(order) > 1
        and kernel.pitch(kernel.offset(load), nest.loops[order[-1]]) >= 8
    ):
        across = kernel.order(
            kernel.offset(load), nest.extents, [axis for axis in order if axis in nest.axes_of(load)]
        )[-1]
        if across != order[-1]:
            return MapSchedule(width, THREADS, across=across)
    most = size // width // plenty
    if not is_flat and (stencil := _choose_stencil(step, order[:-1], most)):  # A flat vector may span two rows.
        return MapSchedule(width, THREADS, *stencil)
    return MapSchedule(width, THREADS, 1 if most < 8 or nest.reduction else 4 if width < 4 else 2, NO_AXIS)


def _choose_stencil(step: Step, axes: tuple[int, ...], most: int) -> tuple[int, int] | None:
    """How many neighbours a thread takes, and along which axis, so that it loads least for each."""
    nest = step.nest
    window = [range(int(size)) for size in nest.extents[nest.type.rank :]]

    def loads(count: int, axis: int) -> int:
        found = set()
        for turn, *inner in combinations(range(count), *window):
            point = [position + turn * (number == axis) for number, position in enumerate(nest.type.index)]
            values = dict(zip(nest.loops, [*point, *map(expr, inner)], strict=True))
            found |= {(load.data.operand, *[i.substitute(values) for i in load.data.index]) for load in nest.loads}
        return len(found)

    options = [
        (needed / count, count, axis)
        for axis in axes
        for count in (2, 4, 7, 8)
        if count <= 2 * most
        and is_multiple(nest.type.shape[axis], count)
        and (needed := loads(count, axis)) <= MAX_STENCIL
    ]
    return min(options)[1:] if options and min(options)[0] <= 0.7 * loads(1, NO_AXIS) else None


def _choose_attention(kernel: Kernel, target: CudaTarget) -> AttentionSchedule:
    assert kernel.special
    query, key, value, _ = map(type_of, kernel.special.op.operands)
    widest = max(int(query.shape[3]), int(value.shape[3]))
    most_keys = 128 if widest <= 64 else 64 if widest <= 128 else 32 if target.shared_bytes > 100 * KIB else 16
    warps = min(4, 1 << (ceil_divide(kernel.measure(query.shape[2]), PIECE_ROWS) - 1).bit_length())
    if key.shape[2].is_constant and key.shape[2].constant <= most_keys:
        return AttentionSchedule(warps, round_up(key.shape[2].constant, DEPTH), 1)
    return AttentionSchedule(warps, min(most_keys, 64), 2)


def choose(kernel: Kernel, target: CudaTarget) -> list[Schedule]:
    if kernel.special and kernel.special.op.name == "attention":
        return [_choose_attention(kernel, target)]
    if kernel.special:
        return [_choose_map(initial_copy(kernel), target), ScatterSchedule(THREADS)]
    if not any(step.nest.type.size for step in kernel.steps):
        return []
    if parts := as_contractions(kernel):
        return [choose_product(kernel, parts, target)]
    if (len(kernel.steps) > 1 or runs_along_rows(kernel, kernel.steps[0])) and (rows := as_rows(kernel.steps)):
        return [_choose_rows(kernel, rows, target)]
    return [_choose_map(kernel, target)]


@define_pass
def choose_schedules(module: ir.Operation) -> None:
    """Choose a generator and its tiles for each GPU kernel."""
    target, names = cuda_target_of(module), {kind: name for name, kind in KINDS.items()}
    steady: dict[str, frozenset[int]] = {}
    for function in entry_points(module):
        calls = calls_in(function)
        written = {buffer for call in calls for buffer in call.outputs}
        for call in calls:
            own = frozenset(number for number, buffer in enumerate(call.inputs) if buffer not in written)
            steady[call.callee] = steady.get(call.callee, own) & own
    for name, function in kernel_functions(module).items():
        set_attributes(function.operation, steady=sorted(steady.get(name, ())))
        if get_attribute(function.operation, "schedule") is None:
            chosen = choose(read_kernel(function), target)
            set_attributes(
                function.operation, schedule=[{"kind": names[type(each)], **asdict(each)} for each in chosen]
            )
