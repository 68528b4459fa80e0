from mlir import ir

from aicomp.dialects import graph
from aicomp.dialects.graph import Op, binary, number, unary
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("normalize")
def split_normalize(op: Op) -> ir.Value:
    """The mean is taken out before squaring, so that a large mean does not cancel the spread."""
    axes = op["axes"]
    spread = binary(op.input, graph.mean(op.input, axes), "sub") if op["centered"] else op.input
    variance = graph.mean(binary(spread, spread, "mul"), axes)
    return binary(spread, unary(binary(variance, number(op["epsilon"], op.type.dtype), "add"), "rsqrt"), "mul")


@pattern("softmax")
def split_softmax(op: Op) -> ir.Value:
    axes = [op["axis"]]
    powers = unary(binary(op.input, graph.reduce(op.input, "max", axes), "sub"), "exp")
    return binary(powers, binary(number(1, op.type.dtype), graph.reduce(powers, "add", axes), "div"), "mul")


@define_pass
def decompose(module: ir.Operation) -> None:
    """Write softmax and normalisation as reductions and elementwise ops, for fusion to put together again."""
    rewrite(module, [split_normalize, split_softmax])
