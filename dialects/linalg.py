"""Nests in the IR.

A map is a `linalg.generic` into a `tensor.empty`, and a reduction is one into a `linalg.fill`. A reduction that
is marked `aicomp.in_registers` never reaches memory: it belongs to the generic that reads it, its epilogue.
What an indexing map cannot say (symbols, padding, indices from data) is a `tensor.extract` in the body.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.body import BodyReader, BodyWriter, Sources, size_value
from aicomp.dialects.context import IRError
from aicomp.dialects.function import is_unused, operations
from aicomp.dialects.nest import Nest, Reduction
from aicomp.dialects.readings import Route, name_nest, reading_of
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import (
    IndexMap,
    Tensor,
    from_attribute,
    get_attribute,
    loop_index,
    loops,
    map_text,
    parse_map,
    set_attributes,
    type_of,
)
from aicomp.dtypes import DType
from aicomp.symbolic import Expr, Shape, Variable

IN_REGISTERS = "aicomp.in_registers"


@dataclass(eq=False)
class Generic:
    """A nest with its place in the IR."""

    nest: Nest
    inputs: list[ir.Value]
    parts: list[ir.Operation]  # All its operations, in order.

    @property
    def operation(self) -> ir.Operation:
        """The one that gives the result and carries the attributes."""
        return self.parts[-1]

    @property
    def result(self) -> ir.Value:
        return self.operation.result

    @property
    def attributes(self) -> dict[str, Any]:
        attributes = self.operation.attributes
        names = [name for name in attributes if name.startswith("aicomp.")]
        return {name.removeprefix("aicomp."): from_attribute(attributes[name]) for name in names}

    @property
    def reach(self) -> Expr | None:
        """The last step of its one reduction loop that matters to each result, if the later ones may be left out."""
        if (reach := get_attribute(self.operation, "reach")) is None:
            return None
        shape, is_map = self.nest.type.shape, isinstance(reach, IndexMap) and len(reach.results) == 1
        if not (is_map and reach.rank == len(shape) == len(self.nest.extents) - 1 and reach.results[0].is_monotonic):
            raise IRError(self.operation, "has an `aicomp.reach` that does not fit its loops")
        return reach.over(shape)[0]

    def erase(self) -> None:
        """Its result must have no uses."""
        for part in reversed(self.parts):
            if is_unused(part.result):
                part.erase()

    def replace(self, nest: Nest, inputs: Sequence[ir.Value], sizes: Sequence[ir.Value], **attributes: Any) -> Generic:
        """Write another nest in its place, with its location and attributes."""
        kept = {
            name: value
            for name, value in self.attributes.items()
            if name != "reach" or nest.extents == self.nest.extents
        }
        with ir.InsertionPoint(self.operation), self.operation.location:
            written = write_nest(nest, inputs, sizes, **(kept | attributes))
        self.result.replace_all_uses_with(written.result)
        self.erase()
        return written


def write_nest(nest: Nest, inputs: Sequence[ir.Value], sizes: Sequence[ir.Value], **attributes: Any) -> Generic:
    """Build the nest at the insertion point. `sizes` are the function's run-time sizes."""
    nest, values = nest.compact(inputs)
    parts: list[ir.Operation] = []
    body, operands = nest.body, list(values)
    if reduction := nest.reduction:
        totals = Tensor(nest.type.shape, reduction.term.dtype)
        _write_generic(totals, reduction.term, reduction, operands, sizes, parts)
        if body.op != "total":
            parts[-1].attributes[IN_REGISTERS] = ir.UnitAttr.get()
            total = scalar.load(len(operands), totals.dtype, totals.index)
            body = scalar.transform(body, lambda node: total if node.op == "total" else None)
            operands.append(parts[-1].result)
    if body.op != "total":
        _write_generic(nest.type, body, None, operands, sizes, parts)
    set_attributes(parts[-1], **attributes)
    name_nest(parts[-1], nest)
    return Generic(nest, values, parts)


def read_nests(block: ir.Block) -> list[Generic]:
    return [
        read_nest(op) for op in operations(block) if op.name == "linalg.generic" and IN_REGISTERS not in op.attributes
    ]


def read_nest(op: ir.Operation) -> Generic:
    parts, reading = _parts(op), reading_of(op)
    if reading and (known := reading.recall(parts)):
        return Generic(*known, parts)
    sources: Sources = {}
    body, reduction = _read_generic(op, sources)
    nest, inputs = Nest(type_of(op.result), tuple(map(type_of, sources)), body, reduction).compact(list(sources))
    if reading and len(inputs) == len(reading.written.operands):  # Or two may have become one since.
        reading.nest, reading.routes = nest, tuple(Route.to(*sources[value][1:], parts) for value in inputs)
    return Generic(nest, inputs, parts)


def empty_tensor(type: Tensor, sizes: Sequence[ir.Value]) -> ir.Value:
    return _empty(type, sizes, [])


def _empty(type: Tensor, sizes: Sequence[ir.Value], parts: list[ir.Operation]) -> ir.Value:
    dynamic = [size_value(size, sizes) for size in type.shape if not size.is_constant]
    parts += [size.owner.operation for size in dynamic if isinstance(size, ir.OpResult)]
    parts.append(ir.Operation.create("tensor.empty", [type.to_ir()], dynamic))
    return parts[-1].result


def _always_evaluated(root: Scalar) -> Iterable[Scalar]:
    seen: dict[Scalar, None] = {}
    stack = [root]
    while stack:
        if (node := stack.pop()) not in seen:
            seen[node] = None
            stack += reversed(node.args[:1] if node.op == "guard" else node.args)
    return seen


def _whole_loop(position: Expr) -> Variable | None:
    variable = next(iter(position.variables), None)
    return variable if variable and position == variable.expr else None


def _fits_map(load: Scalar, source: Tensor) -> bool:
    """linalg takes no symbols, and holds a loop that indexes an axis alone to that axis's size."""
    return not load.args and all(
        all(variable.kind == "d" for variable in position.variables)
        and ((loop := _whole_loop(position)) is None or loop.extent == size)
        and (loop is not None or position.is_constant or (position.is_monotonic and position.constant >= 0))
        for position, size in zip(load.data.index, source.shape, strict=True)
    )


def _write_generic(
    type: Tensor,
    root: Scalar,
    reduction: Reduction | None,
    values: list[ir.Value],
    sizes: Sequence[ir.Value],
    parts: list[ir.Operation],
) -> None:
    extents = type.shape + (reduction.shape if reduction else ())
    every_loop = tuple(variable.expr for variable in loops(extents))
    mapped = [
        node
        for node in _always_evaluated(root)
        if node.op == "load" and _fits_map(node, type_of(values[node.data.operand]))
    ]
    inputs, maps = [values[load.data.operand] for load in mapped], [load.data.index for load in mapped]
    if not set(every_loop[type.rank :]) <= {position for index in maps for position in index}:
        inputs.append(_empty(Tensor(extents[type.rank :], DType.bool), sizes, parts))  # It only gives the extents.
        maps.append(every_loop[type.rank :])
    output = _empty(type, sizes, parts)
    if reduction:
        start = BodyWriter(values, sizes).stored(elementwise.identity(reduction.combiner, type.dtype), type.dtype)
        parts += [value.owner.operation for value in (*start.owner.operands, start)]
        parts.append(_structured("linalg.fill", [start], output, {}))
        with ir.InsertionPoint(block := parts[-1].regions[0].blocks[0]):
            ir.Operation.create("linalg.yield", [], [block.arguments[0]])
        output = parts[-1].result
    kinds = ["parallel"] * type.rank + ["reduction"] * (len(extents) - type.rank)
    texts = [map_text(index, len(extents)) for index in (*maps, every_loop[: type.rank])]
    attributes = {
        "indexing_maps": ir.Attribute.parse(f"[{', '.join(texts)}]"),
        "iterator_types": ir.Attribute.parse(f"[{', '.join(f'#linalg.iterator_type<{kind}>' for kind in kinds)}]"),
    }
    parts.append(_structured("linalg.generic", inputs, output, attributes))
    with ir.InsertionPoint(block := parts[-1].regions[0].blocks[0]):
        writer = BodyWriter(values, sizes)
        for load, argument in zip(mapped, block.arguments, strict=False):
            writer.bind(load, argument)
        if reduction:
            writer.bind(scalar.total(type.dtype), block.arguments[len(inputs)])
            root = elementwise.combine(reduction.combiner, scalar.total(type.dtype), root)
        ir.Operation.create("linalg.yield", [], [writer.stored(root, type.dtype)])


def _structured(name: str, inputs: list[ir.Value], output: ir.Value, attributes: dict[str, Any]) -> ir.Operation:
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1])}
    op = ir.Operation.create(name, [output.type], [*inputs, output], attributes | segments, regions=1)
    op.regions[0].blocks.append(*[getattr(value.type, "element_type", value.type) for value in (*inputs, output)])
    return op


def _scaffolding(value: ir.Value) -> list[ir.Operation]:
    """The operations that make an empty or filled tensor."""
    if not isinstance(value, ir.OpResult) or value.owner.name in ("linalg.generic", "scf.execute_region"):
        return []
    op = value.owner.operation
    return [part for operand in op.operands for part in _scaffolding(operand)] + [op]


def _parts(generic: ir.Operation) -> list[ir.Operation]:
    *inputs, output = generic.operands
    parts: list[ir.Operation] = []
    for value in inputs:
        if _is_in_registers(value):
            parts += _parts(value.owner.operation)
        elif _made_by(value, "tensor.empty"):
            parts += _scaffolding(value)
    return [*parts, *_scaffolding(output), generic]


def _is_in_registers(value: ir.Value) -> bool:
    return _made_by(value, "linalg.generic") and IN_REGISTERS in value.owner.attributes


def _made_by(value: ir.Value, name: str) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.name == name


def _read_generic(op: ir.Operation, sources: Sources) -> tuple[Scalar, Reduction | None]:
    operands, block = list(op.operands), op.regions[0].blocks[0]
    maps = [parse_map(str(attribute)) for attribute in op.attributes["indexing_maps"]]
    if len(op.results) != 1 or [getattr(_whole_loop(p), "number", None) for p in maps[-1].results] != [
        *range(type_of(op.result).rank)
    ]:
        raise IRError(op, "must have one result, which its first loops index in order")
    result = type_of(op.result)
    found = {
        loop.number: size
        for operand, index_map in zip(operands, maps, strict=True)
        if isinstance(operand.type, ir.RankedTensorType)
        for position, size in zip(index_map.results, type_of(operand).shape, strict=True)
        if (loop := _whole_loop(position))
    }
    extents: Shape = tuple(found[number] for number in range(maps[-1].rank))
    reader, reduction = BodyReader(sources, loop_index(extents)), None
    for number, (operand, argument) in enumerate(zip(operands[:-1], block.arguments, strict=False)):
        if _is_in_registers(operand):
            reader.known[argument], reduction = _read_generic(operand.owner.operation, sources)
        elif not _made_by(operand, "tensor.empty"):
            reader.known[argument] = reader.load(op, number, maps[number].over(extents))
    if len(extents) == result.rank:
        return reader.read(block), reduction
    total = reader.known[block.arguments[len(operands) - 1]] = scalar.total(result.dtype)
    combined, checks = reader.read_apart(block)
    start = reader.value(operands[-1].owner.operands[0]) if _made_by(operands[-1], "linalg.fill") else None
    for combiner in elementwise.COMBINERS:
        neutral = elementwise.identity(combiner, result.dtype)
        expected = elementwise.combine(combiner, total, total)
        if combined.op == expected.op and total in combined.args and start is not None and _same_bits(start, neutral):
            term = checks(combined.args[combined.args[0] is total]).to(result.dtype)  # `arith` forgets the sign.
            return total, Reduction(extents[result.rank :], combiner, term)
    raise IRError(op, f"must reduce by one of {', '.join(elementwise.COMBINERS)}, from a linalg.fill of its identity")


def _same_bits(first: Scalar, second: Scalar) -> bool:
    return first.op == "constant" and scalar.constant(first.data, second.dtype) is second
