"""Scalars to and from the operations in the body of a `linalg.generic`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from aicomp.dialects import scalar
from aicomp.dialects.context import IRError
from aicomp.dialects.nest import indirect
from aicomp.dialects.scalar import Scalar
from aicomp.dialects.types import element_type, map_text, parse_map, symbol_count, to_attribute, type_of
from aicomp.dtypes import DType
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Expr, Shape, Variable, expr, symbol

Sources = dict[ir.Value, tuple[int, ir.Operation, int]]  # A tensor's number, and one use as an operand.


def create(name: str, type: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type], list(operands), attributes).result


def number_attribute(value: float, type: ir.Type) -> ir.Attribute:
    return ir.FloatAttr.get(type, value) if isinstance(value, float) else ir.IntegerAttr.get(type, value)


def constant_value(value: float, type: ir.Type) -> ir.Value:
    return create("arith.constant", type, value=number_attribute(value, type))


def arithmetic(node: Scalar, type: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    """The `arith` or `math` op of a node, on scalars or vectors."""
    attributes = {} if node.data is None else {"predicate": to_attribute(node.data)}
    return create(node.op, type, *operands, **attributes)


def size_value(size: Expr, sizes: Sequence[ir.Value]) -> ir.Value:
    return BodyWriter([], sizes).position(size)


class BodyWriter:
    """Builds each node once, at the insertion point."""

    def __init__(self, tensors: Sequence[ir.Value], sizes: Sequence[ir.Value]) -> None:
        self.tensors, self.sizes = tensors, sizes
        self.known: dict[Scalar | Expr, ir.Value] = {}

    def bind(self, node: Scalar, element: ir.Value) -> ir.Value:
        """Let a tensor's element stand for the node."""
        self.known[node] = _convert(element, element_type(node.dtype))
        return self.known[node]

    def stored(self, node: Scalar, dtype: DType) -> ir.Value:
        return _convert(self.value(node), ir.Type.parse(dtype.value))

    def value(self, node: Scalar) -> ir.Value:
        if node not in self.known:
            self.known[node] = self._build(node, element_type(node.dtype))
        return self.known[node]

    def position(self, value: Expr, indirects: Sequence[Scalar] = ()) -> ir.Value:
        index = ir.IndexType.get()
        variables = sorted(variable for variable in value.variables if variable.kind != "s")
        if value in self.known:
            return self.known[value]
        if value.is_constant:
            result = constant_value(value.constant, index)
        elif len(value.variables) == 1 and value == (variable := next(iter(value.variables))).expr:
            if variable.kind == "i":
                return create("arith.index_cast", index, self.value(indirects[variable.number]))
            is_size = variable.kind == "s"
            result = (
                self.sizes[variable.number]
                if is_size
                else create("linalg.index", index, dim=to_attribute(variable.number))
            )
        else:
            renamed = value.substitute({old: Variable("u", number).expr for number, old in enumerate(variables)})
            operands = [self.position(variable.expr, indirects) for variable in variables]
            affine_map = ir.Attribute.parse(map_text((renamed,), len(variables)))
            result = create("affine.apply", index, *operands, *self.sizes[: symbol_count([renamed])], map=affine_map)
        if all(variable.kind != "i" for variable in variables):
            self.known[value] = result
        return result

    def _build(self, node: Scalar, type: ir.Type) -> ir.Value:
        match node.op:
            case "constant":
                return constant_value(node.data, type)
            case "index":
                return create("arith.index_cast", type, self.position(node.data))
            case "holds":
                predicate = to_attribute(scalar.SIGNED_PREDICATES["ge"])
                return create("arith.cmpi", type, self.position(node.data), self.position(ZERO), predicate=predicate)
            case "load":
                source = self.tensors[node.data.operand]
                for arg in node.args:  # Its check counts even where a broadcast ignores the index.
                    self.value(arg)
                positions = [self.position(position, node.args) for position in node.data.index]
                return self.bind(node, create("tensor.extract", source.type.element_type, source, *positions))
            case "check":
                ir.Operation.create("cf.assert", [], [self.value(node.args[0])], {"msg": to_attribute(node.data.name)})
                return self.value(node.args[1])
            case "guard":
                for variable in sorted(node.variables):  # A `linalg.index` may not be inside the branch.
                    if variable.kind == "d":
                        self.position(variable.expr)
                branch = ir.Operation.create("scf.if", [type], [self.value(node.args[0])], regions=2)
                outer = self.known
                for region, arm in zip(branch.regions, node.args[1:], strict=True):
                    self.known = dict(outer)
                    with ir.InsertionPoint(region.blocks.append()):
                        ir.Operation.create("scf.yield", [], [self.value(arm)])
                self.known = outer
                return branch.result
            case "word":
                fields = [self.value(arg) for arg in node.args]
                vector = create("vector.from_elements", ir.VectorType.get([len(fields)], fields[0].type), *fields)
                words = create("vector.bitcast", ir.VectorType.get([1], type), vector)
                return create("vector.extract", type, words, static_position=to_attribute([0]))
            case "dot":
                factors = [
                    _fields(self.value(arg), dtype, type) for arg, dtype in zip(node.args, node.data, strict=True)
                ]
                products = create("arith.mulf" if node.dtype.is_float else "arith.muli", factors[0].type, *factors)
                return create("vector.reduction", type, products, kind=ir.Attribute.parse("#vector.kind<add>"))
        return arithmetic(node, type, [self.value(arg) for arg in node.args])


def _fields(word: ir.Value, dtype: DType, wide: ir.Type) -> ir.Value:
    """A vector of the word's fields, widened."""
    words, shape = create("vector.broadcast", ir.VectorType.get([1], word.type), word), [4 // dtype.bytes]
    fields = create("vector.bitcast", ir.VectorType.get(shape, element_type(dtype)), words)
    extension = "extf" if dtype.is_float else "extsi" if dtype.is_signed else "extui"
    return create(f"arith.{extension}", ir.VectorType.get(shape, wide), fields)


def _follow(op: ir.Operation, value: ir.Value, *names: str) -> ir.Operation:
    """The last of a chain of ops, each of which gives the first operand of the one before."""
    for name in names:
        if not isinstance(value, ir.OpResult) or not value.owner.name.startswith(name):
            raise IRError(op, "uses vectors, and is neither a word nor the dot product of two")
        found = value.owner.operation
        value = found.operands[0]
    return found


def _convert(value: ir.Value, type: ir.Type) -> ir.Value:
    """`arith` has no unsigned types, but tensors do."""
    return value if value.type == type else create("builtin.unrealized_conversion_cast", type, value)


class BodyReader:
    """Gives the nodes that operations stand for, and notes in `sources` the tensors that they load from."""

    def __init__(self, sources: Sources, index: Shape) -> None:
        self.sources, self.index = sources, index
        self.known: dict[ir.Value, Scalar] = {}

    def load(self, op: ir.Operation, operand: int, at: Shape, *indirects: Scalar) -> Scalar:
        number, _, _ = self.sources.setdefault(source := op.operands[operand], (len(self.sources), op, operand))
        return scalar.load(number, type_of(source).dtype, at, *indirects)

    def read(self, block: ir.Block) -> Scalar:
        result, checks = self.read_apart(block)
        return checks(result)

    def read_apart(self, block: ir.Block) -> tuple[Scalar, Callable[[Scalar], Scalar]]:
        """What the block yields, and a function that puts its assertions around a node."""
        *body, terminator = block
        assertions = [op for op in body if op.name == "cf.assert"]

        def checked(node: Scalar) -> Scalar:
            for op in assertions:
                if op.attributes["msg"].value not in Status.__members__:
                    raise IRError(op, f"needs one of {', '.join(Status.__members__)} as its message")
                node = scalar.check(self.value(op.operands[0]), node, Status[op.attributes["msg"].value])
            return node

        return self.value(terminator.operands[0]), checked

    def value(self, value: ir.Value) -> Scalar:
        if (node := self.known.get(value)) is None:
            if not isinstance(value, ir.OpResult):
                raise IRError(value.owner.owner.operation, "has an argument that a nest cannot read")
            node = self.known[value] = self._read(value.owner.operation)
        return node

    def _position(self, value: ir.Value, indirects: list[Scalar] | None) -> Expr:
        if not isinstance(value, ir.OpResult):
            return symbol(value.arg_number)
        op = value.owner.operation
        if op.name == "arith.constant":
            return expr(op.attributes["value"].value)
        if op.name == "linalg.index":
            return self.index[op.attributes["dim"].value]
        if op.name == "affine.apply":
            index_map = parse_map(str(op.attributes["map"]))
            operands = [self._position(operand, indirects) for operand in op.operands]
            (result,) = index_map.results
            return result.substitute(
                {v: operands[v.number + index_map.rank * (v.kind == "s")] for v in result.variables}
            )
        if op.name == "arith.index_cast" and indirects is not None:
            if (node := self.value(op.operands[0])) not in indirects:
                indirects.append(node)
            return indirect(indirects.index(node))
        raise IRError(op, "is not an index expression")

    def _read_dot(self, op: ir.Operation) -> Scalar:
        words, dtypes = [], []
        for factor in _follow(op, op.operands[0], "arith.mul").operands:
            words.append(self.value(_follow(op, factor, "arith.ext", "vector.bitcast", "vector.broadcast").operands[0]))
            sign = "u" * (factor.owner.name == "arith.extui")
            dtypes.append(DType(f"{sign}{factor.owner.operands[0].type.element_type}"))
        return scalar.dot(words[0], words[1], tuple(dtypes))

    def _read(self, op: ir.Operation) -> Scalar:
        name, operands = op.name, list(op.operands)
        if name == "builtin.unrealized_conversion_cast":
            return self.value(operands[0])
        if name == "tensor.extract":
            indirects: list[Scalar] = []
            at = tuple(self._position(operand, indirects) for operand in operands[1:])
            return self.load(op, 0, at, *indirects)
        if name == "scf.if":
            return scalar.guard(self.value(operands[0]), *[self.read(region.blocks[0]) for region in op.regions])
        if name == "vector.extract":
            fields = _follow(op, operands[0], "vector.bitcast", "vector.from_elements").operands
            return scalar.word(*map(self.value, fields))
        if name == "vector.reduction":
            return self._read_dot(op)
        if str(op.result.type) not in DType._value2member_map_ or not name.startswith(("arith.", "math.")):
            raise IRError(op, "cannot be in the body of a nest")
        dtype = DType(str(op.result.type))
        if name == "arith.constant":
            return scalar.constant(op.attributes["value"].value, dtype)
        if name == "arith.index_cast":
            return scalar.index(self._position(operands[0], None)).to(dtype)
        data = op.attributes["predicate"].value if name.startswith("arith.cmp") else None
        if isinstance(operands[0].type, ir.IndexType):
            if data != scalar.SIGNED_PREDICATES["ge"]:
                raise IRError(op, "cannot compare indices except by 'sge'")
            return scalar.holds(self._position(operands[0], None) - self._position(operands[1], None))
        return scalar.rebuild(name, dtype, tuple([self.value(operand) for operand in operands]), data)
