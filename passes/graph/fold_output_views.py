"""
    return transpose(%x : 4x8)      becomes      return %x {aicomp.strides = [1, 4]}

The caller sees the same memory, and the kernel that computes %x writes it there directly.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.function import Port, output_ports, set_results
from aicomp.dialects.types import loops, type_of
from aicomp.passes.graph.rewrite import has_one_use
from aicomp.passes.lower.calls import entry_points
from aicomp.passes.registry import define_pass
from aicomp.symbolic import dense_strides, dot, unflatten


def _source_port(view: graph.Op, port: Port) -> Port | None:
    source = type_of(view.input)
    if view.name == "transpose":
        index = tuple(source.index[axis] for axis in view["permutation"])
    else:
        index = unflatten(dot(source.index, dense_strides(source.shape)), view.type.shape)
    offset = port.buffer.at(index)
    strides = [offset.stride(variable) for variable in loops(source.shape)]
    known = tuple(stride for stride in strides if stride is not None)
    return Port(source, known) if len(known) == source.rank and dot(source.index, known) == offset else None


@define_pass
def fold_output_views(module: ir.Operation) -> None:
    """Turn a reshape or transpose of a result into the result's strides."""
    for function in entry_points(module):
        results = output_ports(function)
        for number, (value, port) in enumerate(results):
            while (view := graph.producer(value, "reshape", "transpose")) and has_one_use(value):
                if not has_one_use(view.input) or not (source := _source_port(view, port)):
                    break
                value, port = results[number] = view.input, source
                set_results(function, results)
                view.operation.erase()
