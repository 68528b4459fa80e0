import math

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, binary, number, select
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("attention")
def split_attention(op: Op) -> ir.Value:
    query, key, value, mask = op.operands
    dtype, (batch, heads, queries, _) = op.type.dtype, op.type.shape
    _, shared_heads, keys, features = type_of(key).shape
    group = heads // shared_heads
    key = graph.reindex(key, (batch, heads, features, keys), lambda b, h, f, k: (b, h // group, k, f))
    value = graph.reindex(value, (batch, heads, keys, op.type.shape[3]), lambda b, h, k, f: (b, h // group, k, f))
    zero, hidden = number(0, dtype), number(-math.inf, dtype)

    scores = binary(graph.matmul(query, key), number(op["scale"], dtype), "mul")
    if not ((constant := graph.producer(mask, "full")) and constant["value"] == 0):
        scores = binary(scores, mask, "add")
    if op["causal"]:
        behind = graph.indices((queries, keys), lambda q, k: q - k)
        scores = select(binary(behind, number(0, DType.int64), "ge"), scores, hidden)
    greatest = graph.reduce(scores, "max", [3])
    powers = graph.unary(binary(scores, select(binary(greatest, hidden, "eq"), zero, greatest), "sub"), "exp")
    total = graph.reduce(powers, "add", [3])
    scale = select(binary(total, zero, "eq"), zero, binary(number(1, dtype), total, "div"))
    return binary(graph.matmul(powers, graph.cast(value, dtype)), scale, "mul")


@define_pass
def decompose_attention(module: ir.Operation) -> None:
    """Write attention as two matmuls around a softmax whose division comes last."""
    rewrite(module, [split_attention])
