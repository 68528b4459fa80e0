"""The code of one GPU thread, written in index expressions and scalars.

Every run-time integer (the thread's number, a loop's counter) is a variable with a known extent. So bounds checks,
alignment and contiguity are decided by the algebra of `symbolic`, and only what it cannot prove is emitted.
A scalar that depends on a `lane` variable is a vector with an element for each value of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from mlir import ir
from mlir.dialects import arith, cf, llvm, scf, vector

from aicomp.dialects import scalar
from aicomp.dialects.body import arithmetic, constant_value, create
from aicomp.dialects.scalar import TRUE, Scalar
from aicomp.dialects.types import Buffer, element_type
from aicomp.dtypes import DType
from aicomp.runtime.program import Status
from aicomp.symbolic import ZERO, Atom, Expr, Quotient, Size, Variable, expr

ACCESS_BYTES = 16  # The widest load or store, and the alignment of every buffer.
WARP = 32
GLOBAL, SHARED, CLUSTER = 1, 3, 7  # Address spaces.
_GIVEN_AS_VALUE = -(2**31)  # Marks an index of llvm.getelementptr.


def lane(width: int) -> Expr:
    return Variable("l", 0, expr(width)).expr if width > 1 else ZERO


def lane_of(value: Scalar | Expr) -> Variable | None:
    return next((variable for variable in value.variables if variable.kind == "l"), None)


def width_of(value: Scalar | Expr) -> int:
    variable = lane_of(value)
    return int(variable.extent) if variable and variable.extent else 1


def at_lane(value: Expr, number: int) -> Expr:
    variable = lane_of(value)
    return value.substitute({variable: expr(number)}) if variable else value


def is_multiple(value: Expr, step: int) -> bool:
    return all(factor % step == 0 for factor in value.terms.values())


def is_run(offset: Expr, width: int) -> bool:
    """Whether the lanes are consecutive elements, from an aligned one on."""
    start = offset - lane(width)
    return lane_of(start) is None and is_multiple(start, width)


def inside(*limits: tuple[Expr, Size]) -> Scalar:
    """Whether each position is below its limit."""
    return scalar.holds(*[without_lane(limit - 1 - position) for position, limit in limits])


def is_zero(value: Expr) -> Scalar:
    """For a value that is never negative."""
    return scalar.holds(-value)


def without_lane(margin: Expr) -> Expr:
    """An expression with the same sign, which is the same in all lanes if they all have one sign."""
    if lane_of(margin) and not lane_of(coarse := margin // width_of(margin)):
        return coarse
    return margin


def pointer_type(space: int) -> ir.Type:
    return llvm.PointerType.get(space)


def integer(value: int, bits: int = 32) -> ir.Value:
    return constant_value(value, ir.IntegerType.get_signless(bits))


def value_type(dtype: DType, width: int = 1) -> ir.Type:
    return element_type(dtype) if width == 1 else ir.VectorType.get([width], element_type(dtype))


class Thread:
    """Builds the body of a kernel at the insertion point. A load's operand is a key of `buffers`."""

    def __init__(self, entry: ir.Block, buffers: Mapping[int, Buffer], is_wide: bool) -> None:
        self.buffers, self.index_type = buffers, DType.int64 if is_wide else DType.int32
        self.parameters: list[dict[str, Any]] = []  # What the runtime passes for each of the kernel's arguments.
        self._entry, self._numbers = entry, itertools.count()
        self._bound: dict[Variable | Scalar, ir.Value] = {}
        self._known: dict[Any, ir.Value] = {}

    def parameter(self, type: ir.Type, **description: Any) -> ir.Value:
        if description not in self.parameters:
            self.parameters.append(description)
            self._entry.add_argument(type, ir.Location.unknown())
        return self._entry.arguments[self.parameters.index(description)]

    def let(self, value: ir.Value, extent: Size) -> Expr:
        """A name for an integer that lies in `[0, extent)`."""
        if extent == 1:
            return ZERO
        variable = Variable("t", next(self._numbers), expr(extent))
        self._bound[variable] = value
        return variable.expr

    def name(self, value: Expr, extent: Size) -> Expr:
        """The same number as one variable, which keeps the expressions that are built on it small."""
        return value if value.is_constant else self.let(self.position(value), extent)

    def clamp(self, value: Expr, extent: Size) -> Expr:
        """The value, or the last one below the extent. Spare threads so repeat another's loads, and need no mask."""
        if (extent - 1 - value).is_nonnegative():
            return self.name(value, extent)
        return self.let(arith.minui(self.position(value), self.position(expr(extent) - 1)), extent)

    def hold(self, value: ir.Value, dtype: DType) -> Scalar:
        """A scalar, or one for each lane, that stands for a value which is already computed."""
        node = Scalar("register", dtype, (), Variable("v", next(self._numbers)).expr + lane(_count(value)))
        self._bound[node] = value
        return node

    def join(self, elements: Sequence[Scalar]) -> Scalar:
        values, dtype = [self.value(element) for element in elements], elements[0].dtype
        return self.hold(_gather(values), dtype)

    def split(self, node: Scalar, width: int, mask: Scalar = TRUE) -> list[Scalar]:
        value = self.value(node, mask)
        return [self.hold(_element(value, number), node.dtype) for number in range(width)]

    # Control flow

    @contextmanager
    def _scope(self, block: ir.Block) -> Iterator[None]:
        outer, self._known = self._known, dict(self._known)
        with ir.InsertionPoint(block):
            yield
        self._known = outer

    @contextmanager
    def branch(self, block: ir.Block) -> Iterator[None]:
        with self._scope(block):
            yield
            scf.yield_([])

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        if condition is TRUE:
            yield
        else:
            with self.branch(scf.IfOp(self.value(condition)).then_block):
                yield

    def carry(
        self, count: Size, body: Callable[..., Sequence[ir.Value]], values: Sequence[ir.Value], most: Size | None = None
    ) -> list[ir.Value]:
        """A loop of `values = body(counter, *values)`. `most` bounds a count that differs between threads."""
        if count == 1:
            return list(body(ZERO, *values))
        op = scf.ForOp(self.position(ZERO), self.position(expr(count)), self.position(expr(1)), list(values))
        with self._scope(op.body):
            scf.yield_(body(self.let(op.induction_variable, count if most is None else most), *op.inner_iter_args))
        return list(op.results)

    def repeat(self, count: Size, body: Callable[[Expr], None], most: Size | None = None) -> None:
        def step(counter: Expr) -> list[ir.Value]:
            body(counter)
            return []

        self.carry(count, step, [], most)

    def loop(
        self, count: Size, body: Callable[..., Sequence[Scalar]], nodes: Sequence[Scalar] = (), most: Size | None = None
    ) -> list[Scalar]:
        """`carry` for scalars."""

        def held(values: Sequence[ir.Value]) -> list[Scalar]:
            return [self.hold(value, node.dtype) for value, node in zip(values, nodes, strict=True)]

        def step(counter: Expr, *values: ir.Value) -> list[ir.Value]:
            results = body(counter, *held(values))
            return [self.vector(result, width_of(node)) for result, node in zip(results, nodes, strict=True)]

        return held(self.carry(count, step, [self.value(node) for node in nodes], most))

    # Index expressions

    def position(self, value: Expr, dtype: DType | None = None, indirect: Sequence[ir.Value] = ()) -> ir.Value:
        """`indirect` has the values of the variables that a load takes from its arguments."""
        dtype = dtype or self.index_type
        key = (value, dtype, *indirect)
        if key not in self._known:
            type, terms = element_type(dtype), []
            for monomial, factor in sorted(value.terms.items(), key=lambda term: not term[0]):
                factors = [self._atom(atom, dtype, indirect) for atom in monomial]
                if factor != 1 or not factors:
                    factors.append(constant_value(scalar.constant(factor, dtype).data, type))
                terms.append(reduce(arith.muli, factors))
            self._known[key] = reduce(arith.addi, terms) if terms else constant_value(0, type)
        return self._known[key]

    def word(self, value: Size) -> ir.Value:
        """An index as the 32 bits that the hardware's instructions take."""
        return _resize(self.position(expr(value)), DType.int32)

    def _atom(self, atom: Atom, dtype: DType, indirect: Sequence[ir.Value]) -> ir.Value:
        if isinstance(atom, Variable):
            if atom.kind == "s":
                return _resize(self.parameter(element_type(DType.int64), size=atom.number), dtype)
            return _resize(indirect[atom.number] if atom.kind == "i" else self._bound[atom], dtype)
        assert isinstance(atom, Quotient)
        key = (atom, dtype, *indirect)
        if key not in self._known:
            dividend, divisor = (self.position(part, dtype, indirect) for part in (atom.dividend, atom.divisor))
            if atom.dividend.is_nonnegative():
                self._known[key] = arith.divui(dividend, divisor)
            else:  # The floor of a negative quotient is ~(~dividend / divisor).
                sign = arith.shrsi(dividend, integer(dtype.bits - 1, dtype.bits))
                self._known[key] = arith.xori(arith.divui(arith.xori(dividend, sign), divisor), sign)
        return self._known[key]

    # Memory

    def advance(self, base: ir.Value, offset: Expr, dtype: DType, indirect: Sequence[ir.Value] = ()) -> ir.Value:
        """The constant part is added last, where it becomes an instruction's immediate operand."""
        stored = element_type(DType.int8 if dtype == DType.bool else dtype)
        for part in filter(None, (offset - offset.constant, expr(offset.constant))):
            key = (base, part, dtype, *indirect)
            if key not in self._known:
                index = self.position(part, None, indirect)
                self._known[key] = llvm.getelementptr(base.type, base, [index], [_GIVEN_AS_VALUE], stored, None)
            base = self._known[key]
        return base

    def address(self, slot: int, offset: Expr, indirect: Sequence[ir.Value] = ()) -> ir.Value:
        base = self.parameter(pointer_type(GLOBAL), buffer=slot)
        return self.advance(base, offset, self.buffers[slot].tensor.dtype, indirect)

    def read(self, pointer: ir.Value, dtype: DType, width: int = 1) -> Scalar:
        return self.hold(_load(pointer, dtype, width), dtype)

    def write(self, pointer: ir.Value, node: Scalar, width: int = 1) -> None:
        _store(pointer, self.vector(node, width), node.dtype, width)

    def store(self, slot: int, index: Sequence[Expr], node: Scalar, mask: Scalar = TRUE) -> None:
        """Write an element of a buffer, or one for each lane, where the mask holds."""
        offset = self.buffers[slot].at(index)
        width = width_of(offset)
        value = self.vector(node, width, mask)
        if is_run(offset, width) and not lane_of(mask):
            pointer = self.address(slot, at_lane(offset, 0))
            with self.when(mask):
                _store(pointer, value, node.dtype, width)
            return
        for number, allowed in enumerate(self.split(mask, width) if mask is not TRUE else [TRUE] * width):
            pointer = self.address(slot, at_lane(offset, number))
            with self.when(allowed):
                _store(pointer, _element(value, number), node.dtype, 1)

    def fetch(self, node: Scalar, mask: Scalar = TRUE, slots: Container[int] | None = None) -> None:
        """Start the node's loads (of these buffers) now, so that they are under way while other things happen."""

        def is_ready(part: Scalar) -> bool:
            return part.op != "total" and (part.op != "load" or slots is None or part.data.operand in slots)

        seen, stack = set(), [node]
        while stack:
            if (part := stack.pop()) not in seen:
                seen.add(part)
                if part.op in ("load", "guard") and all(map(is_ready, scalar.walk(part))):
                    self.value(part, mask)
                elif part.op != "guard":
                    stack += part.args

    # Scalars

    def vector(self, node: Scalar, width: int, mask: Scalar = TRUE) -> ir.Value:
        value = self.value(node, mask)
        if width == 1 or isinstance(value.type, ir.VectorType):
            return value
        return vector.broadcast(value_type(node.dtype, width), value)

    def value(self, node: Scalar, mask: Scalar = TRUE) -> ir.Value:
        """Where the mask fails, the result is arbitrary, but no check fails and no foreign memory is read."""
        if node.op == "register":
            return self._bound[node]
        if (known := self._known.get((node, TRUE))) is None and (known := self._known.get((node, mask))) is None:
            known = self._known[node, mask] = self._build(node, mask)
        return known

    def _build(self, node: Scalar, mask: Scalar) -> ir.Value:
        width = width_of(node)
        match node.op:
            case "constant":
                return constant_value(node.data, element_type(node.dtype))
            case "index":
                return _gather([self.position(at_lane(node.data, i), DType.int64) for i in range(width)])
            case "holds":
                margin, zero = without_lane(node.data), self.position(ZERO)
                margins = [self.position(at_lane(margin, number)) for number in range(width_of(margin))]
                return _gather([arith.cmpi(arith.CmpIPredicate.sge, value, zero) for value in margins])
            case "load":
                return self._load(node, mask)
            case "check":
                if node.data != Status.DIVISION_BY_ZERO:  # PyTorch lets that pass on a GPU.
                    passes = self.value(node.args[0] if mask is TRUE else node.args[0] | ~mask, mask)
                    lanes = [_element(passes, number) for number in range(_count(passes))]
                    cf.assert_(reduce(arith.andi, lanes), node.data.name.lower().replace("_", " "))
                return self.value(node.args[1], mask)
        masks = [mask, mask & node.args[0], mask & ~node.args[0]] if node.op == "guard" else [mask] * len(node.args)
        values = [self.value(arg, own) for arg, own in zip(node.args, masks, strict=True)]
        width = max(_count(value) for value in values)
        type = value_type(node.dtype, width)
        if node.op.startswith("llvm.nvvm."):
            columns = [[_element(value, number) for value in values] for number in range(width)]
            return _gather([llvm.call_intrinsic(value_type(node.dtype), node.op, at, [], []) for at in columns])
        values = [self.vector(arg, width, own) for arg, own in zip(node.args, masks, strict=True)]
        return create("arith.select", type, *values) if node.op == "guard" else arithmetic(node, type, values)

    def _load(self, node: Scalar, mask: Scalar) -> ir.Value:
        slot = node.data.operand
        offset = self.buffers[slot].at(node.data.index)
        indirect = [self.value(arg, mask) for arg in node.args]
        allowed = [] if mask is TRUE else [self.value(mask)]

        def load(number: int, width: int) -> ir.Value:
            pointer = self.address(slot, at_lane(offset, number), [_element(value, number) for value in indirect])
            for value in allowed:  # Reading the buffer's start instead needs no branch.
                pointer = arith.select(_element(value, number), pointer, self.address(slot, ZERO))
            return _load(pointer, node.dtype, width)

        width = max([1, *[_count(value) for value in (*indirect, *allowed)]])
        if width == 1 and is_run(offset, width_of(offset)):
            return load(0, width_of(offset))
        return _gather([load(number, 1) for number in range(max(width, width_of(offset)))])


def _count(value: ir.Value) -> int:
    return int(value.type.shape[0]) if isinstance(value.type, ir.VectorType) else 1


def _element(value: ir.Value, number: int) -> ir.Value:
    return vector.extract(value, [], [number]) if isinstance(value.type, ir.VectorType) else value


def _gather(values: Sequence[ir.Value]) -> ir.Value:
    return (
        values[0]
        if len(values) == 1
        else vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
    )


def pin(value: ir.Value) -> ir.Value:
    """The same value, through an empty instruction that LLVM cannot move, nor look through."""
    element = getattr(value.type, "element_type", value.type)
    words, bits = max(_count(value) * element.width // 32, 1), min(_count(value) * element.width, 32)
    if isinstance(value.type, ir.F32Type):
        return llvm.inline_asm(value.type, [value], "", "=f,0", has_side_effects=True)
    if element.width < 16:
        return value
    word = DType.int32 if bits == 32 else DType.int16
    whole, constraints = llvm.bitcast(value_type(word, words), value), "=r,0" if bits == 32 else "=h,0"
    parts = [_element(whole, number) for number in range(words)]
    pinned = [llvm.inline_asm(part.type, [part], "", constraints, has_side_effects=True) for part in parts]
    return llvm.bitcast(value.type, _gather(pinned))


def _resize(value: ir.Value, dtype: DType) -> ir.Value:
    if value.type.width == dtype.bits:
        return value
    return (arith.extsi if value.type.width < dtype.bits else arith.trunci)(element_type(dtype), value)


def _load(pointer: ir.Value, dtype: DType, width: int) -> ir.Value:
    stored = DType.int8 if dtype == DType.bool else dtype
    value = llvm.load(value_type(stored, width), pointer, alignment=min(ACCESS_BYTES, width * dtype.bytes))
    return value if stored == dtype else arith.trunci(value_type(dtype, width), value)


def _store(pointer: ir.Value, value: ir.Value, dtype: DType, width: int) -> None:
    if dtype == DType.bool:
        value = arith.extui(value_type(DType.int8, width), value)
    llvm.store(value, pointer, alignment=min(ACCESS_BYTES, width * dtype.bytes))
