"""Algebra that is exact: no rule here changes what NaN, infinity, a signed zero, overflow or a cast gives."""

import math

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import IndexMap, compose, float_bits, type_of
from aicomp.passes.graph.rewrite import has_one_use, pattern, rewrite
from aicomp.passes.registry import define_pass


def _number(value: ir.Value) -> float | None:
    return full["value"] if (full := producer(value, "full")) else None


def _is_power_of_two(value: float | None) -> bool:
    """Within a range where its reciprocal, and its product with another, are normal float32 numbers too."""
    return value is not None and abs(math.frexp(value)[0]) == 0.5 and 2**-60 <= abs(value) <= 2**60


@pattern("reshape", "cast", "concat", "reduce", "view", "pad")
def drop_identity(op: Op) -> ir.Value | None:
    if len(op.operands) > 1 or type_of(op.input) != op.type or (op.name == "pad" and any(op["low"])):
        return None
    return None if op.name == "view" and op["map"].over(op.type.shape) != op.type.index else op.input


@pattern("reshape", "transpose", "view")
def rearrange_constant(op: Op) -> ir.Value | None:
    return None if (value := _number(op.input)) is None else graph.full(value, op.type.shape, op.type.dtype)


@pattern("reshape")
def merge_reshapes(op: Op) -> ir.Value | None:
    return op.rebuild(inner.input) if (inner := producer(op.input, "reshape")) else None


@pattern("transpose")
def merge_transposes(op: Op) -> ir.Value | None:
    if inner := producer(op.input, "transpose"):
        return graph.transpose(inner.input, [inner["permutation"][axis] for axis in op["permutation"]])
    moved = [axis for axis, size in zip(op["permutation"], op.type.shape, strict=True) if size != 1]
    return graph.reshape(op.input, op.type.shape) if moved == sorted(moved) else None


@pattern("view")
def merge_views(op: Op) -> ir.Value | None:
    if inner := producer(op.input, "view"):
        index = compose(inner["map"].over(inner.type.shape), inner.type.shape, op["map"].over(op.type.shape))
        return op.rebuild(inner.input, map=IndexMap(index, op.type.rank))
    return None


@pattern("cast")
def drop_round_trip(op: Op) -> ir.Value | None:
    """Widening and narrowing again loses nothing. Narrowing first does, and stays."""
    if (inner := producer(op.input, "cast")) and type_of(inner.input) == op.type:
        wide, narrow = inner.type.dtype, op.type.dtype
        return inner.input if wide.is_float == narrow.is_float and wide.bits > narrow.bits else None
    return None


@pattern("binary")
def drop_neutral_operand(op: Op) -> ir.Value | None:
    """x * 1, x / 1, x - 0 and x + -0. Adding +0 would turn -0 into +0."""
    neutral = {"mul": 1.0, "div": 1.0, "sub": 0.0, "add": -0.0 if op.type.dtype.is_float else 0.0}.get(op["fn"])
    for kept, other in (op.operands, op.operands[::-1])[: 1 + (op["fn"] in ("add", "mul"))]:
        if neutral is not None and (value := _number(other)) is not None and float_bits(value) == float_bits(neutral):
            return graph.broadcast(kept, op.type.shape)
    return None


@pattern("binary")
def multiply_by_reciprocal(op: Op) -> ir.Value | None:
    if op["fn"] == "div" and (divisor := _number(op.operands[1])) and _is_power_of_two(divisor):
        return graph.binary(op.input, graph.full(1 / divisor, type_of(op.operands[1]).shape, op.type.dtype), "mul")
    return None


@pattern("binary")
def regroup_constants(op: Op) -> ir.Value | None:
    """(x * a) * b -> x * (a * b): integers wrap alike either way, and scaling up by powers of two is exact."""
    inner = producer(op.input, "binary")
    if not inner or inner["fn"] != op["fn"] or op["fn"] not in ("add", "mul") or inner.type != op.type:
        return None
    first, second = _number(inner.operands[1]), _number(op.operands[1])
    if first is None or second is None or type_of(inner.input) != op.type or op.type.dtype.bits == 1:
        return None
    exact = op["fn"] == "mul" and all(_is_power_of_two(factor) and abs(factor) >= 1 for factor in (first, second))
    if op.type.dtype.is_float and not exact:
        return None
    return op.rebuild(inner.input, graph.number(first * second if op["fn"] == "mul" else first + second, op.type.dtype))


@pattern("select")
def select_known(op: Op) -> ir.Value | None:
    if (condition := _number(op.input)) is None:
        return None
    return graph.broadcast(op.operands[1 if condition else 2], op.type.shape)


@pattern("conv")
def absorb_padding(op: Op) -> ir.Value | None:
    padding = producer(op.input, "pad")
    if not padding or padding["value"] != 0 or not has_one_use(op.input):
        return None
    source, low = type_of(padding.input).shape, padding["low"]
    high = [padded - size - before for padded, size, before in zip(padding.type.shape, source, low, strict=True)]
    if any((*low[:2], *high[:2])) or not all(width.is_constant and width.constant >= 0 for width in (*low, *high)):
        return None
    return op.rebuild(padding.input, op.operands[1], low=[int(a + b) for a, b in zip(low[2:], op["low"], strict=True)])


@define_pass
def simplify(module: ir.Operation) -> None:
    """Remove no-ops, merge chains of views, and regroup constants."""
    views = [rearrange_constant, merge_reshapes, merge_transposes, merge_views]
    algebra = [drop_round_trip, drop_neutral_operand, multiply_by_reciprocal, regroup_constants, select_known]
    rewrite(module, [drop_identity, *views, *algebra, absorb_padding])
