"""
    (cast(bytes) - cast(zero)) * scale                        becomes      dequantize(bytes, scale, zero)
    cast(min(max(round(x) + zero, least), greatest))          becomes      quantize(x, 1, zero)

ONNX's QuantizeLinear and DequantizeLinear arrive as such arithmetic, and so do int8 weights that a model keeps itself.
"""

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.array import Array, number, where
from aicomp.dialects.function import functions, operations
from aicomp.dialects.graph import Op, producer
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.graph.views import known_number, read, with_source
from aicomp.passes.registry import define_pass

BYTES = (DType.uint8, DType.int8)


def _function(value: ir.Value, name: str) -> Op | None:
    op = producer(value, "unary", "binary")
    return op if op and op["fn"] == name else None


def _widened_bytes(value: ir.Value) -> ir.Value | None:
    """The bytes, if the value only holds them in a wider type."""
    source = read(value).source
    while (cast := producer(source, "cast")) and cast.type.dtype.bits > 8:
        source = cast.input
    return with_source(value, source) if type_of(source).dtype in BYTES else None


def _zero_point(value: ir.Value, dtype: DType) -> ir.Value | None:
    """The value, if it is sure to be one that such a byte can hold."""
    if (known := known_number(value)) is not None:
        return value if known % 1 == 0 and dtype.limits[0] <= known <= dtype.limits[1] else None
    narrow = _widened_bytes(value)
    return narrow if narrow is not None and type_of(narrow).dtype == dtype else None


def _centred_bytes(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Bytes and their zero point, if the value is their difference."""
    if type_of(value).dtype.bits <= 8:
        return None
    while (cast := producer(value, "cast")) and min(cast.type.dtype.bits, type_of(cast.input).dtype.bits) > 8:
        value = cast.input
    difference = _function(value, "sub")
    values = _widened_bytes(difference.input if difference else value)
    if values is None or type_of(values).shape != type_of(value).shape:
        return None
    if not difference:
        return values, number(0, DType.float32).value
    zero = _zero_point(difference.operands[1], type_of(values).dtype)
    return None if zero is None else (values, zero)


@pattern("binary")
def find_dequantize(op: Op) -> ir.Value | None:
    for steps, scale in (op.operands, op.operands[::-1]) if op["fn"] == "mul" else ():
        is_shared = type_of(read(scale).source).size != op.type.size  # Else the bytes are more likely a mask.
        is_scaling = is_shared and type_of(steps) == op.type and op.type.dtype == DType.float32
        if is_scaling and (found := _centred_bytes(steps)):
            return graph.dequantize(found[0], scale, found[1], op.type.dtype)
    return None


@pattern("matmul", "conv")
def find_byte_factors(op: Op) -> ir.Value | None:
    def spelled(operand: ir.Value) -> ir.Value:
        if not (found := _centred_bytes(source := read(operand).source)):
            return operand
        one = number(1, DType.float32).value
        return with_source(operand, graph.dequantize(found[0], one, found[1], type_of(source).dtype))

    operands = [*map(spelled, op.operands)]
    return None if operands == op.operands else op.rebuild(*operands)


@pattern("cast")
def find_quantize(op: Op) -> ir.Value | None:
    upper = _function(op.input, "min") if op.type.dtype in BYTES else None
    lower = upper and _function(upper.input, "max")
    if not upper or not lower or lower.type.dtype != DType.float32:
        return None
    shifted, limits = _function(lower.input, "add"), op.type.dtype.limits
    rounded = _function(shifted.input if shifted else lower.input, "round")
    if not rounded or (known_number(lower.operands[1]), known_number(upper.operands[1])) != limits:
        return None
    values, zero = Array(rounded.input), Array(shifted.operands[1]) if shifted else number(0, DType.float32)
    if _zero_point(zero.value, op.type.dtype) is None:
        return None
    if op.type.dtype.is_signed:  # The cast makes a NaN 0.
        values = where(values.apply("is_nan"), -zero, values)
    steps = graph.quantize(values.value, zero.like(1).value, zero.value, *limits, op.type.dtype)
    return graph.broadcast(steps, op.type.shape)


@define_pass
def find_quantized(module: ir.Operation) -> None:
    """Recognise quantize and dequantize where a model spells them out."""
    casts = [op for it in functions(module) for op in operations(it.entry_block) if op.name == "graph.cast"]
    if any(type_of(cast.operands[0]).dtype in BYTES for cast in casts):
        rewrite(module, [find_dequantize, find_byte_factors, find_quantize], revisit=False)
        graph_dce(module)
