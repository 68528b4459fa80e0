"""
    @main(%w: tensor<64x32xbf16> {aicomp.weight}) { %words = pack(%w) : tensor<64x16xi32> }

becomes

    @main(%words: tensor<64x16xi32> {aicomp.weight})

An argument is only an address, so a weight whose words already lie in memory needs no second copy. A map that reads it
too, as a tied embedding does, takes its elements out of their words.
"""

from dataclasses import replace

from mlir import ir

from aicomp.dialects.function import Port, input_ports
from aicomp.dialects.linalg import Generic, read_nest
from aicomp.dialects.nest import copy_nest
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import type_of
from aicomp.passes.cpu.words import field_of, in_words, port_in_words
from aicomp.passes.lower.calls import entry_points
from aicomp.passes.lower.dataflow import Dataflow
from aicomp.passes.registry import define_pass


def _can_read_fields(reader: Generic, weight: ir.Value, axis: int) -> bool:
    loads = [load for load in reader.nest.loads if reader.inputs[load.data.operand] == weight]
    from_data = any(variable.kind == "i" for load in loads for variable in load.data.index[axis].variables)
    is_factor = reader.nest.factors and any(load in reader.nest.term_loads for load in loads)
    return not is_factor and not from_data


def _read_fields(reader: Generic, weight: ir.Value, axis: int, flow: Dataflow) -> Generic:
    """The weight has its new type already."""

    def change(node: Scalar) -> Scalar | None:
        return field_of(node, axis) if node.op == "load" and reader.inputs[node.data.operand] == weight else None

    nest = replace(reader.nest.transform(change), operands=tuple(map(type_of, reader.inputs)))
    return reader.replace(nest, reader.inputs, flow.sizes)


def _retype(weight: ir.Value, port: Port, flow: Dataflow) -> None:
    function, attributes = flow.function, list(flow.function.arg_attrs)
    weight.set_type(port.type.to_ir())
    attributes[weight.arg_number] = port.attributes
    function.arg_attrs = attributes
    signature = ir.FunctionType.get([argument.type for argument in function.arguments], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


@define_pass
def read_words_in_place(module: ir.Operation) -> None:
    """Give a narrow weight the type of its words, where packing them would only copy it."""
    for function in entry_points(module):  # A branch's arguments have the types that its caller gives them.
        weights = [(value, port) for value, port in input_ports(function) if port.is_weight]
        narrow = [(value, port) for value, port in weights if port.type.dtype.bytes < 4]
        if not narrow:
            continue
        flow = Dataflow(function)
        operations = {generic: generic.operation for generic in flow.generics}
        for weight, port in narrow:
            for axis in range(port.type.rank) if weight not in flow.escaping else ():
                packing = in_words(copy_nest(port.type), axis)
                copies = [reader for reader in flow.consumers[weight] if reader.nest == packing]
                others = [reader for reader in flow.consumers[weight] if reader not in copies]
                words = port_in_words(port, axis)
                if not (copies and words and all(_can_read_fields(other, weight, axis) for other in others)):
                    continue
                current = {other: read_nest(operations[other]) for other in others}  # Earlier rewrites may show in it.
                _retype(weight, words, flow)
                for other, reader in reversed(current.items()):  # A later one may read an earlier one's result.
                    operations[other] = _read_fields(reader, weight, axis, flow).operation
                for copy in copies:
                    copy.result.replace_all_uses_with(weight)
                    copy.erase()
                break
