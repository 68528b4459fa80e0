"""Turns scalars and index expressions into `arith`, `vector` and `affine` operations.

A value is a vector if it depends on the variable `lane`, and is broadcast only where it meets one. Everything is
built once in each scope, which is what shares loads across a register tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import affine, scf

from aicomp.dialects import scalar
from aicomp.dialects.body import arithmetic, constant_value, create, number_attribute
from aicomp.dialects.nest import loads_in
from aicomp.dialects.scalar import FALSE, TRUE, Scalar
from aicomp.dialects.types import element_type, to_attribute
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.approximations import storage_dtype
from aicomp.passes.cpu.codegen.dot_products import accumulate
from aicomp.passes.cpu.costs.vectors import lane_pattern
from aicomp.symbolic import ZERO, Atom, Expr, Quotient, Size, Variable, expr
from aicomp.target import DotProduct

# LLVM has instructions for these; the other math ops are calls to the C library.
NATIVE = {f"math.{name}" for name in ("absf", "fma", "sqrt", "floor", "ceil", "trunc", "roundeven", "copysign")}
LIBRARY_NAMES = {"powf": "pow"}
Build = Callable[[], ir.Value]


def memory_element(dtype: DType) -> ir.Type:
    return element_type(DType.int8 if dtype == DType.bool else storage_dtype(dtype))


def flat_memref(dtype: DType) -> ir.Type:
    return ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], memory_element(dtype))


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def _shuffle(first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    type = ir.VectorType.get([len(lanes)], first.type.element_type)
    return create("vector.shuffle", type, first, second, mask=ir.DenseI64ArrayAttr.get(lanes))


class Mask(NamedTuple):
    """Where an expression may touch memory."""

    guard: Scalar = TRUE
    tail: Scalar = TRUE  # The lanes inside the tensor, which always include the first.
    is_far: bool = False  # Where the guard fails, the address may be far outside the tensor, as in a concatenation.

    @property
    def both(self) -> Scalar:
        return self.guard & self.tail


class Emitter:
    def __init__(self, lanes: int, sizes: Sequence[ir.Value], status: ir.Value | None = None) -> None:
        self.lanes, self.status = lanes, status
        self.lane = Variable("v", 0, expr(lanes))
        self.memories: Sequence[ir.Value] = ()  # What the loads' operands are. Their indices are flat offsets.
        self.ahead: tuple[ir.Value, ir.Value] | None = None  # The next weight, and whether this task is the last.
        self.library: dict[str, ir.Type] = {}  # The functions that have been called.
        self.index = ir.IndexType.get()
        self.known: dict[Any, ir.Value] = {Variable("s", number): size for number, size in enumerate(sizes)}
        self._numbers = itertools.count()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is built within is forgotten afterwards."""
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        with self.scope(), ir.InsertionPoint(block):
            yield

    def define(self, value: ir.Value, extent: Expr | None = None) -> Expr:
        """A variable for an index that only exists at run time."""
        variable = Variable("l", next(self._numbers), extent)
        self.known[variable] = value
        return variable.expr

    def as_index(self, number: Scalar, extent: Expr | None = None) -> Expr:
        """A variable for an integer that comes from data."""
        return self.define(create("arith.index_cast", self.index, self.value(number)), extent)

    def loop(
        self, trips: Expr, body: Callable[[Expr, list[ir.Value]], Sequence[ir.Value]], carried: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """`body(counter, carried)` gives the values to carry on. The trips must have been built outside all loops."""
        if trips in (0, 1):
            return list(body(ZERO, list(carried)) if trips else carried)
        op = affine.AffineForOp(0, trips.constant if trips.is_constant else self.position(trips), 1, list(carried))
        with self.inside(op.body):
            most = trips.extreme(upper=True)
            counter = ZERO if most == 1 else self.define(op.induction_variable, most)
            affine.yield_(list(body(counter, list(op.inner_iter_args))))
        return list(op.results)

    def repeat(
        self, bounds: Sequence[Size], body: Callable[..., Sequence[ir.Value] | None], carried: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """Unlike `loop`, its bounds may come from anywhere. They are as for `range`, and `body(counter, *carried)`
        gives the values to carry on."""
        start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        op = scf.ForOp(*map(self.position, (start, end, step)), list(carried))
        with self.inside(op.body):
            counter = self.define(op.induction_variable, expr(end) if len(bounds) == 1 else None)
            scf.YieldOp(list(body(counter, *op.inner_iter_args) or ()))
        return list(op.results)

    def view(self, memory: ir.Value, dtype: DType, start: Size, length: Size) -> ir.Value:
        """That many elements of a memref of bytes, from byte `start` on."""
        return create("memref.view", flat_memref(dtype), memory, self.position(start), self.position(length))

    def vector(self, element: ir.Type) -> ir.Type:
        return ir.VectorType.get([self.lanes], element)

    def widen(self, value: ir.Value) -> ir.Value:
        if is_vector(value):
            return value
        if value not in self.known:
            self.known[value] = create("vector.broadcast", self.vector(value.type), value)
        return self.known[value]

    def _alike(self, values: Sequence[ir.Value], element: ir.Type) -> tuple[ir.Type, Sequence[ir.Value]]:
        if any(map(is_vector, values)):
            return self.vector(element), [self.widen(value) for value in values]
        return element, values

    def integer(self, name: str, *operands: ir.Value) -> ir.Value:
        type, values = self._alike(operands, self.index)
        return create(f"arith.{name}", type, *values)

    def position(self, size: Size) -> ir.Value:
        """An index. Terms are added from the outermost variable in, so that partial sums leave the loops."""
        value = expr(size)
        if (result := self.known.get(value)) is not None:
            return result
        if value.is_constant:
            result = constant_value(value.constant, self.index)
        elif len(value.terms) > 1:
            last = () if value.constant else max(value.terms, key=self._depth)
            term = Expr({last: value.terms[last]})
            result = self.integer("addi", self.position(value - term), self.position(term))
        else:
            ((monomial, factor),) = value.terms.items()
            result = self._atom(monomial[0])
            if factor != 1 or len(monomial) > 1:
                result = self.integer("muli", result, self.position(Expr({monomial[1:]: factor})))
        self.known[value] = result
        return result

    def _depth(self, monomial: tuple[Atom, ...]) -> tuple[bool, int]:
        variables = [variable for atom in monomial for variable in atom.variables]
        return self.lane in variables, max((v.number for v in variables if v.kind == "l"), default=-1)

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self.known:
            if isinstance(atom, Quotient):
                name = "divui" if atom.dividend.is_nonnegative() else "floordivsi"
                self.known[atom] = self.integer(name, self.position(atom.dividend), self.position(atom.divisor))
            else:
                assert atom == self.lane, f"{atom} is used outside its loop"
                self.known[atom] = create("vector.step", self.vector(self.index))
        return self.known[atom]

    def value(self, node: Scalar, mask: Mask = Mask()) -> ir.Value:  # noqa: B008
        if node.op in ("constant", "total", "index", "holds"):
            key: Any = node
        else:
            key = (node, mask.guard, mask.tail if self.lane in node.variables else TRUE)
        if (result := self.known.get(key)) is None:
            result = self.known[key] = self._build(node, mask)
        return result

    def bind(self, value: ir.Value, dtype: DType) -> Scalar:
        """A node for a value that has been built."""
        node = Scalar("total", dtype, (), self.lane.expr * is_vector(value) + next(self._numbers))
        self.known[node] = value
        return node

    def _build(self, node: Scalar, mask: Mask) -> ir.Value:
        element = element_type(node.dtype)
        match node.op:
            case "constant":
                return constant_value(node.data, element)
            case "index":
                type, operands = self._alike([self.position(node.data)], element)
                return create("arith.index_cast", type, *operands)
            case "holds":
                type, operands = self._alike([self.position(node.data), self.position(0)], element)
                return create("arith.cmpi", type, *operands, predicate=to_attribute(scalar.SIGNED_PREDICATES["ge"]))
            case "load":
                return self._load(node, mask)
            case "word":
                return self.value(self._word(node), mask)
            case "dot":  # Its third argument is the total so far.
                return accumulate(DotProduct(node.data), *[self.widen(self.value(arg, mask)) for arg in node.args])
            case "check":
                with self._when(mask.both & ~node.args[0], mask):
                    code = constant_value(int(node.data), element_type(DType.int32))
                    ir.Operation.create("memref.store", [], [code, self.status, self.position(0)])
                return self.value(node.args[1], mask)
            case "guard":
                return self._guard(node, mask)
            case "seldom":  # A select whose first choice is costly.
                self.value(node.args[2], mask)
                arms = [partial(self.value, arm, mask) for arm in (scalar.select(*node.args), node.args[2])]
                return self._branch(node, self.any(node.args[0], mask), *arms)
        type, operands = self._alike([self.value(arg, mask) for arg in node.args], element)
        if node.op == "arith.bitcast" and operands[0].type == type:
            return operands[0]
        if node.op in ("arith.maximumf", "arith.minimumf"):  # NaN wins, but zeros tie, as they do in PyTorch.
            return create(node.op, type, *operands, fastmath=ir.Attribute.parse("#arith.fastmath<nsz>"))
        if node.op.startswith("math.") and node.op not in NATIVE:
            return self._call(node, element, operands)
        return arithmetic(node, type, operands)

    def _guard(self, node: Scalar, mask: Mask) -> ir.Value:
        """A concatenation branches to the part that a vector lies in. Only one that spans several masks its loads."""
        condition, *arms = node.args
        is_joint = all(map(loads_in, arms))
        masks = [Mask(mask.guard & taken, mask.tail, mask.is_far or is_joint) for taken in (condition, ~condition)]

        def blend(first: Build, second: Build) -> ir.Value:
            type, operands = self._alike([self.value(condition, mask), first(), second()], element_type(node.dtype))
            return create("arith.select", type, *operands)

        masked = [partial(self.value, *pair) for pair in zip(arms, masks, strict=True)]
        if not is_joint or condition.op != "holds" or not (margins := self._least_and_most(condition.data)):
            return blend(*masked)
        always, ever = (self.value(scalar.holds(margin)) for margin in margins)
        first, second = (partial(self.value, arm, mask) for arm in arms)
        if margins[0] // self.lanes == margins[1] // self.lanes:
            return self._branch(node, always, first, second)
        if self.lane not in mask.guard.variables:
            return self._branch(node, always, first, partial(self._branch, node, ever, partial(blend, *masked), second))
        zero = partial(self.value, scalar.constant(0, node.dtype))
        return blend(*[partial(self._branch, node, *it) for it in ((ever, masked[0], zero), (always, zero, masked[1]))])

    def _least_and_most(self, value: Expr) -> tuple[Expr, Expr] | None:
        """Among the lanes, if it is linear in them."""
        if (stride := value.stride(self.lane)) is None or not stride.is_constant:
            return None
        first, last = (value.substitute({self.lane: expr(lane)}) for lane in (0, self.lanes - 1))
        return (first, last) if stride.constant >= 0 else (last, first)

    def _branch(self, node: Scalar, condition: ir.Value, *arms: Build) -> ir.Value:
        """The node's value, from whichever of two ways to build it the condition picks."""
        element, has_lanes = element_type(node.dtype), self.lane in node.variables
        branch = ir.Operation.create("scf.if", [self.vector(element) if has_lanes else element], [condition], regions=2)
        for region, arm in zip(branch.regions, arms, strict=True):
            with self.inside(region.blocks.append()):
                ir.Operation.create("scf.yield", [], [self.widen(arm()) if has_lanes else arm()])
        return branch.result

    def _word(self, node: Scalar) -> Scalar:
        """One load, if that is where the fields lie."""
        first, count, bits = node.args[0], len(node.args), 32 // len(node.args)
        if first.op == "load" and not first.args:
            (offset,), operand = first.data.index, first.data.operand
            adjacent = tuple(scalar.load(operand, first.dtype, [offset + number]) for number in range(count))
            if node.args == adjacent and not offset % count:
                return scalar.load(operand, DType.int32, [offset // count])
        fields = [field.to(DType.int32) & (1 << bits) - 1 for field in node.args]
        return reduce(or_, [field << number * bits for number, field in enumerate(fields)])

    def any(self, condition: Scalar, mask: Mask) -> ir.Value:
        value = self.value(condition, mask)
        return self.across_lanes(value, "or") if is_vector(value) else value

    @contextmanager
    def _when(self, condition: Scalar, mask: Mask) -> Iterator[None]:
        branch = ir.Operation.create("scf.if", [], [self.any(condition, mask)], regions=2)
        with self.inside(branch.regions[0].blocks.append()):
            yield
            ir.Operation.create("scf.yield")

    def across_lanes(self, value: ir.Value, kind: str) -> ir.Value:
        attributes = {"kind": f"#vector.kind<{kind}>", "fastmath": "#arith.fastmath<reassoc,nsz>"}
        parsed = {name: ir.Attribute.parse(text) for name, text in attributes.items()}
        return create("vector.reduction", value.type.element_type, value, **parsed)

    def _call(self, node: Scalar, element: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        name = node.op.removeprefix("math.")
        name = LIBRARY_NAMES.get(name, name) + "f" * (node.dtype == DType.float32)
        self.library[name] = ir.FunctionType.get([element] * len(operands), [element])
        callee = ir.FlatSymbolRefAttr.get(name)
        if not is_vector(operands[0]):
            return create("func.call", element, *operands, callee=callee)
        dynamic = ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()])

        def call_on_lane(lane: Expr, carried: list[ir.Value]) -> list[ir.Value]:
            at = self.position(lane)
            arguments = [
                create("vector.extract", element, operand, at, static_position=dynamic) for operand in operands
            ]
            result = create("func.call", element, *arguments, callee=callee)
            return [create("vector.insert", carried[0].type, result, carried[0], at, static_position=dynamic)]

        return self.loop(expr(self.lanes), call_on_lane, operands[:1])[0]

    def zeros(self, element: ir.Type, count: int | None = None) -> ir.Value:
        zero = number_attribute(0.0 if isinstance(element, ir.FloatType) else 0, element)
        type = ir.VectorType.get([count or self.lanes], element)
        return create("arith.constant", type, value=ir.DenseElementsAttr.get_splat(type, zero))

    def _address(self, offset: Expr) -> tuple[ir.Value, ir.Value | None]:
        """The offset of the first lane; or, unless the lanes are contiguous, 0 and the offset of each."""
        if offset.stride(self.lane) == 1 and not is_vector(first := self.position(offset - self.lane.expr)):
            return first, None
        position = self.position(offset)
        return (self.position(0), position) if is_vector(position) else (position, None)

    def _load(self, node: Scalar, mask: Mask) -> ir.Value:
        memory, (offset,) = self.memories[node.data.operand], node.data.index
        for number, arg in enumerate(node.args):
            type, operands = self._alike([self.value(arg, mask)], self.index)
            offset = offset.substitute(
                {Variable("i", number): self.define(create("arith.index_cast", type, *operands))}
            )
        element, (start, scattered) = memory_element(node.dtype), self._address(offset)
        if memory.type.element_type != element:  # A word of narrow elements.
            memory = create("builtin.unrealized_conversion_cast", flat_memref(node.dtype), memory)
        if scattered is None and self.lane not in offset.variables:
            start = self._unless_idle(start, mask)
            value = create("memref.load", element, memory, start)
        elif (pattern := lane_pattern(offset, self.lane, self.lanes)) and self._can_shuffle(offset, pattern, mask):
            value = self._load_and_shuffle(memory, offset, pattern, mask)
        elif scattered is None and mask.both is TRUE:
            value = create("vector.load", self.vector(element), memory, start)
        else:
            start = self._unless_idle(start, mask) if mask.is_far and scattered is None else start
            name, where = ("maskedload", [start]) if scattered is None else ("gather", [start, scattered])
            active = self.widen(self.value(mask.both))
            value = create(f"vector.{name}", self.vector(element), memory, *where, active, self.zeros(element))
        if node.dtype != DType.bool:
            return value
        return self.value(self.bind(value, DType.int8).differs(0))

    def _unless_idle(self, start: ir.Value, mask: Mask) -> ir.Value:
        """Or else 0, which is always there to be read in vain. Even a masked load stalls on a page that is not."""
        if mask.guard is TRUE:
            return start
        is_needed = self.any(mask.both if self.lane in mask.guard.variables else mask.guard, Mask())
        return create("arith.select", self.index, is_needed, start, self.position(0))

    def _can_shuffle(self, offset: Expr, pattern: tuple[int, ...], mask: Mask) -> bool:
        """An element that several lanes take has only one bit in the mask."""
        is_exact = len(set(pattern)) == self.lanes or self.lane not in mask.guard.variables
        is_gather = is_vector(self.position(offset.substitute({self.lane: ZERO})))  # Each lane has an index from data.
        return is_exact and not is_gather and pattern != tuple(range(self.lanes))

    def _load_and_shuffle(self, memory: ir.Value, offset: Expr, pattern: tuple[int, ...], mask: Mask) -> ir.Value:
        """Lanes that lie close together, at `pattern` from the first."""
        element, least = memory.type.element_type, min(pattern)
        places = [place - least for place in pattern]
        width = max(self.lanes, 1 << max(places).bit_length())
        if mask.both is TRUE:  # What lies between two elements of a tensor is there to be read.
            takers = [0 if place <= max(places) else self.lanes for place in range(width)]
        else:
            takers = [places.index(place) if place in places else self.lanes for place in range(width)]
        active = _shuffle(self.widen(self.value(mask.both)), self.widen(self.value(FALSE)), takers)
        start, type = self.position(offset.substitute({self.lane: ZERO}) + least), ir.VectorType.get([width], element)
        start = self._unless_idle(start, mask) if mask.is_far else start
        loaded = create("vector.maskedload", type, memory, start, active, self.zeros(element, width))
        return _shuffle(loaded, loaded, places)

    def store(self, node: Scalar, memory: ir.Value, offset: Expr, tail: Scalar = TRUE) -> None:
        value = self.value(node.to(DType.int8) if node.dtype == DType.bool else node, Mask(TRUE, tail))
        start, scattered = self._address(offset)
        if self.lane not in offset.variables and scattered is None:
            if is_vector(value):  # The buffer has room for one lane, so only one is real.
                value = create("vector.extract", value.type.element_type, value, static_position=to_attribute([0]))
            ir.Operation.create("memref.store", [], [value, memory, start])
        elif scattered is None and tail is TRUE:
            ir.Operation.create("vector.store", [], [self.widen(value), memory, start])
        else:
            name, where = ("maskedstore", [start]) if scattered is None else ("scatter", [start, scattered])
            ir.Operation.create(f"vector.{name}", [], [memory, *where, self.widen(self.value(tail)), self.widen(value)])

    def prefetch(self, memory: ir.Value, offset: Expr, is_near: bool = False) -> None:
        """Into the L2 cache, or the L1 if its use `is_near`. The address need not be valid."""
        level = ir.IntegerAttr.get(element_type(DType.int32), 2 + is_near)
        attributes = {"isWrite": to_attribute(False), "localityHint": level, "isDataCache": to_attribute(True)}
        ir.Operation.create("memref.prefetch", [], [memory, self.position(offset)], attributes)

    def interleave(self, rows: Sequence[ir.Value]) -> list[ir.Value]:
        """The first element of each row, then the second of each, and so on, in as many vectors."""
        results = []
        for start in range(0, len(rows) * self.lanes, self.lanes):
            sources = [divmod(start + lane, len(rows)) for lane in range(self.lanes)]
            result = rows[0]
            for number, row in enumerate(rows):
                lanes = [self.lanes + at if source == number else lane for lane, (at, source) in enumerate(sources)]
                result = _shuffle(result, row, lanes)
            results.append(result)
        return results

    def transpose(self, rows: Sequence[ir.Value]) -> list[ir.Value]:
        """Interleaving the two halves of a square, once for each bit of its side, transposes it."""
        half = self.lanes // 2
        masks = [[first + i + self.lanes * side for i in range(half) for side in (0, 1)] for first in (0, half)]
        for _ in range(half.bit_length()):
            rows = [_shuffle(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        return list(rows)
