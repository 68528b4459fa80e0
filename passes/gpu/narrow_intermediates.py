"""
    t : f32 = extf(truncf(sum)); y = g(t)      becomes      t : bf16 = truncf(sum); y = g(extf(t))

Fusion may cut a model of 16-bit floats where its values are wide. If a tensor was just widened, or all its readers
narrow it at once, it goes through memory at half the size. No value changes.
"""

from dataclasses import replace

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.function import functions
from aicomp.dialects.linalg import Generic, write_nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import Tensor, type_of
from aicomp.dtypes import DType
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import define_pass


def _narrow_type(flow: Dataflow, generic: Generic) -> DType | None:
    if generic.nest.type.dtype != DType.float32 or generic.result in flow.escaping:
        return None
    if generic.nest.body.op == "arith.extf":
        return generic.nest.body.args[0].dtype
    wanted = set()
    for reader in flow.consumers[generic.result]:
        loads = {load for load in reader.nest.loads if reader.inputs[load.data.operand] == generic.result}
        users = [node for node in scalar.walk(*reader.nest.roots) if not loads.isdisjoint(node.args)]
        if not loads.isdisjoint(reader.nest.roots) or any(node.op != "arith.truncf" for node in users):
            return None
        wanted |= {node.dtype for node in users}
    return wanted.pop() if len(wanted) == 1 else None


def _rewritten(flow: Dataflow, generic: Generic, inputs: list[ir.Value], dtype: DType) -> ir.Value:
    types = tuple(map(type_of, inputs))

    def change(node: Scalar) -> Scalar | None:
        if node.op == "load" and (stored := types[node.data.operand].dtype) != node.dtype:
            return scalar.load(node.data.operand, stored, node.data.index, *node.args).to(node.dtype)
        if node.op == "arith.truncf" and node.args[0].op == "arith.extf" and node.args[0].args[0].dtype == node.dtype:
            return node.args[0].args[0]
        return None

    nest = replace(
        generic.nest, type=Tensor(generic.nest.type.shape, dtype), operands=types, body=generic.nest.body.to(dtype)
    )
    with ir.InsertionPoint(generic.parts[0]), generic.operation.location:
        return write_nest(nest.transform(change), inputs, flow.sizes, **generic.attributes).result


@define_pass
def narrow_intermediates(module: ir.Operation) -> None:
    """Store in 16 bits the float32 tensors that hold no more."""
    for function in functions(module):
        flow = Dataflow(function)
        renamed: dict[ir.Value, ir.Value] = {}
        for generic in flow.generics:
            inputs, dtype = [renamed.get(value, value) for value in generic.inputs], _narrow_type(flow, generic)
            if dtype or tuple(map(type_of, inputs)) != generic.nest.operands:
                renamed[generic.result] = _rewritten(flow, generic, inputs, dtype or generic.nest.type.dtype)
        for generic in reversed(flow.generics):
            if generic.result in renamed:
                generic.result.replace_all_uses_with(renamed[generic.result])
                generic.erase()
