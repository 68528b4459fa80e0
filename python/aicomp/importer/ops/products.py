"""Matrix products."""

from typing import Any

from aicomp.dialects import graph
from aicomp.dialects.array import Array, Operand, number
from aicomp.importer.registry import Call, converts, require


@converts("mm bmm mv dot vdot")
def multiply(call: Call, x: Array, y: Array) -> Array:
    if y.rank > 1:
        return x @ y
    rows = x if x.rank > 1 else x.reshape((1, x.size))
    return (rows @ y.reshape((y.size, 1))).reshape(x.shape[:-1])


@converts("addmm baddbmm addmv")
def multiply_and_add(call: Call, bias: Array, x: Array, y: Array, beta: Operand, alpha: Operand) -> Array:
    return _combine(bias, multiply(call, x, y), beta, alpha)


@converts("addbmm")
def sum_of_products(call: Call, bias: Array, x: Array, y: Array, beta: Operand, alpha: Operand) -> Array:
    return _combine(bias, (x @ y).reduce("add", [0]).reshape(call.shape), beta, alpha)


def _combine(bias: Array, product: Array, beta: Operand, alpha: Operand) -> Array:
    beta, alpha = (number(factor, product.dtype) if isinstance(factor, Array) else factor for factor in (beta, alpha))
    # A factor of 0 drops its term, with any NaN in it.
    product = product.like(0).fit(product.shape) if alpha == 0 else product.scaled(alpha)
    return product if beta == 0 else product + bias.to(product.dtype).scaled(beta)


@converts("_trilinear")
def trilinear(call: Call, *arguments: Any) -> Array:
    """Only as `nn.Bilinear` uses it."""
    x, weight, y, *axes = arguments
    require(axes[:4] == [[1, 3], [0], [1, 2], [2, 3]] and weight.size, "it is not a bilinear layer")
    halfway = x @ weight.swap(0, 1).reshape((weight.shape[1], weight.count([0, 2])))
    return (halfway.reshape((*call.shape, y.shape[1])) * y.reshape((y.shape[0], 1, y.shape[1]))).reduce("add", [2])


@converts("_grouped_mm transformers::grouped_mm_fallback")
def multiply_in_groups(call: Call, x: Array, weights: Array, ends: Array | None, bias: Any = None, *_: Any) -> Array:
    """The experts of a mixture. Eager PyTorch may leave anything in the rows after the last group."""
    require(call.is_cpu, "it has a kernel only for CPUs")
    require((x.rank, weights.rank) == (2, 3) and bias is None, "it does not cut the rows of one matrix into groups")
    require(weights.size and x.dtype == weights.dtype and x.dtype.is_float, "it is empty, or not of one float type")
    assert ends is not None
    groups, depth, _width = sizes = [call.sizes.fix(size) for size in weights.shape]
    is_transposed = graph.producer(weights.value, "transpose") is not None  # Undone, it needs no copy.
    weights = weights.fit(sizes).swap(1, 1 + is_transposed)
    operands = x.wide.fit((x.shape[0], depth)), weights, ends.fit([groups])
    return Array(graph.grouped_matmul(*[operand.value for operand in operands], is_transposed))


@converts("_int_mm")
def multiply_bytes(call: Call, x: Array, y: Array) -> Array:
    return x.to(call.dtype) @ y.to(call.dtype)
