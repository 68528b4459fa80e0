"""Two more algorithms for a convolution, both of which take its pixels for one long row.

    direct      y[f, h, w] = sum(x[c, h + i, w + j] * k[f, c, i, j])
    indirect    y[f, p]    = sum(x[c, p // W + i, p % W + j] * k[f, c, i, j])
    im2col      y[f, p]    = sum(columns[i, j, c, p // W, p % W] * k[f, c, i, j])

Indirect convolution fills its register tiles however narrow the image is, since each row of a tile has an address of
its own. im2col fills its vectors however few the filters are. Its columns are `aicomp.stage`: each task packs just the
part that it needs, in its scratch memory.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.nest import Nest, Reduction, loads_in
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, loop_index, symbol_count
from aicomp.passes.cpu.choose_lanes import TRANSPOSE
from aicomp.passes.cpu.costs.register_tiles import Vectorised, best_tiles
from aicomp.passes.cpu.costs.vectors import lane_count
from aicomp.passes.decisions import Decisions, name_of
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.lower.fuse_elementwise import fuse_elementwise
from aicomp.passes.registry import cpu_target_of, define_pass
from aicomp.symbolic import CACHE_SIZE, Shape, dense_strides, dot, product, unflatten
from aicomp.target import CpuTarget

UNALIGNED = 2.5  # The rows of the columns are not whole vectors, so each store touches two lines.
GAIN = 1.15  # Either must win by this much, since it fuses less well with its neighbours.


class Algorithm(NamedTuple):
    nest: Nest
    lanes: int
    columns: Nest | None = None  # They are the nest's last operand.


def _flatten(nest: Nest, image: Shape) -> Nest:
    """The last axes of the result as one."""
    assert nest.reduction
    type = Tensor((*nest.type.shape[: -len(image)], product(image)), nest.type.dtype)
    index = list(loop_index(type.shape + nest.reduction.shape))
    index[type.rank - 1 : type.rank] = unflatten(index[type.rank - 1], image)
    term, body = (scalar.substitute(root, dict(zip(nest.loops, index, strict=True))) for root in nest.roots)
    return Nest(type, nest.operands, body, Reduction(nest.reduction.shape, "add", term))


def _with_columns(nest: Nest, pixel: Scalar) -> tuple[Nest, Nest]:
    """The contraction on a copy of each window, and that copy."""
    rank = nest.type.rank
    axes = sorted(nest.axes_of(pixel), key=lambda axis: axis < rank)
    type = Tensor(tuple(nest.extents[axis] for axis in axes), pixel.dtype)
    body = scalar.substitute(pixel, {nest.loops[axis]: at for axis, at in zip(axes, type.index, strict=True)})
    column = scalar.load(len(nest.operands), pixel.dtype, [nest.index[axis] for axis in axes])
    assert nest.reduction
    term = scalar.transform(nest.reduction.term, {pixel: column}.get)
    contraction = Nest(nest.type, (*nest.operands, type), nest.body, replace(nest.reduction, term=term))
    return contraction, Nest(type, nest.operands, body)


@lru_cache(CACHE_SIZE)
def _algorithms(nest: Nest, target: CpuTarget, hints: tuple[int, ...]) -> dict[str, Algorithm | None]:
    """By name, the cheapest first."""

    def cycles(nest: Nest, lanes: int) -> float:
        return best_tiles(Vectorised(nest, lanes, target), tuple(size.evaluate(hints) for size in nest.extents))[1]

    pixels, filters = sorted(nest.factors, key=lambda factor: nest.type.rank - 1 not in nest.axes_of(factor))
    image, loads = nest.type.shape[2:], loads_in(pixels)
    is_convolution = {*range(2, nest.type.rank)} <= nest.axes_of(pixels) - nest.axes_of(filters)
    is_image = not symbol_count(image) and sum(size != 1 for size in image) > 1
    if not is_image or len(loads) != 1 or loads[0].args or not is_convolution or 1 in nest.axes_of(pixels):
        return {"direct": None}
    contraction, columns = _with_columns(nest, loads[0])
    options: dict[str, Algorithm | None] = {"direct": None}
    # Images come with their channels or their rows contiguous, and any other lanes need them transposed.
    elements = (nest.type.size + nest.operands[loads[0].data.operand].size).evaluate(hints)
    transposing, usual = TRANSPOSE * elements / lane_count(target), (1, nest.type.rank - 1, len(nest.extents) - 1)
    loops = [axis for axis, extent in enumerate(nest.extents) if extent != 1]
    costs = {"direct": min(cycles(nest, axis) + transposing * (axis not in usual) for axis in loops)}
    options["indirect"] = Algorithm(flat := _flatten(nest, image), 1)
    costs["indirect"] = GAIN * cycles(flat, 1) if nest.type.shape[1] != 1 else math.inf
    options["im2col"] = Algorithm(flat := _flatten(contraction, image), 2, columns)
    costs["im2col"] = GAIN * (cycles(flat, 2) + UNALIGNED * cycles(columns, columns.type.rank - 1))
    return {name: options[name] for name in sorted(costs, key=costs.__getitem__) if costs[name] < math.inf}


def _rewrite(generic: Generic, algorithm: Algorithm, flow: Dataflow) -> None:
    type, inputs = generic.nest.type, list(generic.inputs)
    with ir.InsertionPoint(generic.parts[0]), generic.operation.location:
        if columns := algorithm.columns:
            inputs.append(write_nest(columns, inputs, flow.sizes, lanes=columns.type.rank - 1, stage=True).result)
        flat = write_nest(algorithm.nest, inputs, flow.sizes, lanes=algorithm.lanes).result
    pixel = dot(type.index[2:], dense_strides(type.shape[2:]))
    view = Nest(type, (algorithm.nest.type,), scalar.load(0, type.dtype, (*type.index[:2], pixel)))
    generic.replace(view, [flat], flow.sizes)


def _key(nest: Nest) -> str:
    return f"algorithm {name_of([nest])}"


@define_pass
def flatten_pixels(module: ir.Operation) -> None:
    """Use indirect convolution or im2col where an image's rows would leave tiles or vectors part empty."""
    target, decisions, has_views = cpu_target_of(module), Decisions(module), False
    for function in functions(module):
        flow = Dataflow(function)
        for generic in reversed(flow.generics):
            if generic.nest.factors and generic.nest.type.rank > 3 and generic.result not in flow.constants:
                algorithms = _algorithms(generic.nest, target, flow.hints)
                if algorithm := algorithms[decisions.choose(partial(_key, generic.nest), list(algorithms))]:
                    _rewrite(generic, algorithm, flow)
                    has_views = True
    decisions.save()
    if has_views:
        fuse_elementwise(module)
