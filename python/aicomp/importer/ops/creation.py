"""Operators that make a tensor from numbers, or copy one."""

from typing import Any

from aicomp.dialects.array import Array, Operand, full, indices, number, positions, where
from aicomp.dtypes import DType
from aicomp.importer.registry import Call, converts
from aicomp.symbolic import Expr, Size


@converts(
    "zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted new_empty "
    "new_empty_strided"
)
def zeros(call: Call, *_: Any) -> Array:
    return full(0, call.shape, call.dtype)


@converts("ones ones_like new_ones")
def ones(call: Call, *_: Any) -> Array:
    return full(1, call.shape, call.dtype)


@converts("scalar_tensor")
def constant(call: Call, value: Operand, *_: Any) -> Array:
    return full(value, call.shape, call.dtype)


@converts("full full_like fill.Scalar fill.Tensor")
def filled(call: Call, model: Any, value: Operand, *_: Any) -> Array:
    return full(value, call.shape, call.dtype)


@converts("new_full")
def new_full(call: Call, model: Array, shape: Any, value: Operand, *_: Any) -> Array:
    return full(value, call.shape, call.dtype)


@converts("arange prims::iota")
def count_up(call: Call, end: Operand, *rest: Any) -> Array:
    is_iota = isinstance(rest[0], int | Expr)
    return arange(call, rest[0], end, rest[1]) if is_iota else arange(call, 0, end, 1)


@converts("arange.start")
def count_from(call: Call, start: Operand, end: Operand, *_: Any) -> Array:
    return arange(call, start, end, 1)


@converts("arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand, *_: Any) -> Array:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return indices(call.shape, lambda i: i * step + start)
    dtype = DType.float64 if call.dtype.is_float else DType.int64
    return positions(call.shape[0]).to(dtype) * number(step, dtype) + number(start, dtype)


@converts("eye eye.m")
def eye(call: Call, *_: Any) -> Array:
    return indices(call.shape, lambda row, column: column - row).equals(0)


@converts("tril")
def lower_triangle(call: Call, x: Array, diagonal: Size) -> Array:
    return where(indices(x.shape[-2:], lambda row, column: column - row) <= diagonal, x, 0)


@converts("triu")
def upper_triangle(call: Call, x: Array, diagonal: Size) -> Array:
    return where(indices(x.shape[-2:], lambda row, column: column - row) >= diagonal, x, 0)


@converts("clone alias detach _to_copy lift_fresh lift_fresh_copy prims::convert_element_type prims::view_of")
def same(call: Call, x: Array, *_: Any) -> Array:
    return x


@converts("copy")
def copy(call: Call, destination: Array, source: Array, non_blocking: bool) -> Array:
    return source.reshape(source.shape[max(source.rank - destination.rank, 0) :]).to(call.dtype).fit(call.shape)
