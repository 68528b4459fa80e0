import math

from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, binary, number, select
from aicomp.dialects.types import IndexMap, compose, loop_index, set_attributes, type_of
from aicomp.dtypes import DType
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.graph.views import read
from aicomp.passes.registry import define_pass, is_enabled, module_of


def _repeats(value: ir.Value, count: int) -> bool:
    """Whether each run of that many heads is a view of the same elements."""
    reading = read(value)
    batch, head, *others = loop_index(reading.shape)
    return compose(reading.at, reading.shape, (batch, head // count * count, *others)) == reading.at


@pattern("attention")
def share_keys(op: Op) -> ir.Value | None:
    """Undoes the repeating of keys and values for each head of a group."""
    query, key, value, mask = op.operands
    heads = type_of(key).shape[1]
    counts = [count for count in range(heads.constant, 1, -1) if heads.is_constant and heads.constant % count == 0]
    if not (count := next((count for count in counts if _repeats(key, count) and _repeats(value, count)), 0)):
        return None

    def firsts(tensor: ir.Value) -> ir.Value:
        batch, _, *others = type_of(tensor).shape
        return graph.reindex(tensor, (batch, heads // count, *others), lambda b, h, k, f: (b, h * count, k, f))

    return op.rebuild(query, firsts(key), firsts(value), mask)


@pattern("attention")
def stack_heads(op: Op) -> ir.Value | None:
    """With one query for each head, a group's heads become the rows of one product, which reads its keys once."""
    query, key, value, mask = op.operands
    (batch, heads, queries, features), shared = type_of(query).shape, type_of(key).shape[1]
    if queries != 1 or heads == shared or op["causal"]:
        return None
    rows = (shared, heads // shared)
    if (shape := type_of(mask).shape)[-3:-2] == (heads,):
        mask = graph.reshape(mask, (*shape[:-3], *rows, shape[-1]))
    return graph.reshape(op.rebuild(graph.reshape(query, (batch, *rows, features)), key, value, mask), op.type.shape)


def _over_keys(op: Op, total: ir.Value) -> ir.Value:
    """Marks a reduction that need not look at the keys after its query."""
    if op["causal"] and is_enabled(module_of(op.operation), "skip-masked"):
        set_attributes(total.owner.operation, reach=IndexMap((loop_index(type_of(total).shape)[2],), 4))
    return total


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
    greatest = _over_keys(op, graph.reduce(scores, "max", [3]))
    powers = graph.unary(binary(scores, select(binary(greatest, hidden, "eq"), zero, greatest), "sub"), "exp")
    total = _over_keys(op, graph.reduce(powers, "add", [3]))
    scale = select(binary(total, zero, "eq"), zero, binary(number(1, dtype), total, "div"))
    return binary(_over_keys(op, graph.matmul(powers, graph.cast(value, dtype))), scale, "mul")


@define_pass
def decompose_attention(module: ir.Operation) -> None:
    """Write attention as two matmuls around a softmax whose division comes last."""
    rewrite(module, [share_keys, stack_heads, split_attention])
