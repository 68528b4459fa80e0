"""The kernel that calls a user's function: `int f(arguments..., results...)`, with a `DLTensor *` for each tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith, func, llvm, memref, scf

from aicomp.dialects.body import constant_value
from aicomp.dialects.function import operations
from aicomp.dialects.types import get_attribute, to_size, type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Emitter
from aicomp.runtime.program import Status
from aicomp.symbolic import dense_strides

_CPU = 1  # DLPack's number for the device, and below for the kinds of element.
_CODES = {DType.bool: 6, DType.uint8: 1, DType.bfloat16: 4}
_INTEGER, _FLOAT = 0, 2


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _on_stack(fields: Sequence[ir.Value]) -> ir.Value:
    """A pointer to a structure of them."""
    structure = llvm.mlir_undef(llvm.StructType.get_literal([field.type for field in fields]))
    for number, field in enumerate(fields):
        structure = llvm.insertvalue(structure, field, [number])
    pointer = llvm.alloca(llvm.PointerType.get(), constant_value(1, _integer(64)), structure.type)
    llvm.store(structure, pointer)
    return pointer


def _size(emitter: Emitter, size: Any) -> ir.Value:
    return arith.index_cast(_integer(64), emitter.position(to_size(size)))


def _tensor(emitter: Emitter, tensor: ir.Value, memory: ir.Value) -> ir.Value:
    type = type_of(tensor)
    address = arith.index_cast(_integer(64), memref.extract_aligned_pointer_as_index(memory))
    code = _CODES.get(type.dtype, _FLOAT if type.dtype.is_float else _INTEGER)
    numbers = [(_CPU, 32), (0, 32), (type.rank, 32), (code, 8), (8 * type.dtype.bytes, 8), (1, 16)]
    arrays = [_on_stack([_size(emitter, size) for size in sizes]) for sizes in (type.shape, dense_strides(type.shape))]
    fields = [constant_value(number, _integer(bits)) for number, bits in numbers]
    return _on_stack([llvm.inttoptr(llvm.PointerType.get(), address), *fields, *arrays, _size(emitter, 0)])


def write_external_call(
    call: ir.Operation, memory_of: Callable[[ir.Value], ir.Value], sizes: Sequence[ir.Value], team: Sequence[ir.Value]
) -> dict[str, ir.Type]:
    """`team` is the status, this thread's number and the number of threads. Gives the function to declare."""
    (status, thread, threads), emitter, operands = team, Emitter(1, sizes), iter(call.operands)

    def argument(described: Any) -> ir.Value:
        if described == "tensor":
            return _tensor(emitter, operand := next(operands), memory_of(operand))
        if described == "none":
            return llvm.mlir_zero(llvm.PointerType.get())
        return (
            constant_value(described, ir.F64Type.get()) if isinstance(described, float) else _size(emitter, described)
        )

    passed = [*map(argument, get_attribute(call, "arguments"))]
    passed += [_tensor(emitter, result, memory_of(result)) for result in call.results]
    if is_parallel := get_attribute(call, "parallel", False):
        passed += [arith.index_cast(_integer(64), number) for number in (thread, threads)]
    symbol, i32, zero = get_attribute(call, "symbol"), _integer(32), emitter.position(0)
    takes_part = scf.IfOp(arith.cmpi(arith.CmpIPredicate.ult, thread, threads if is_parallel else emitter.position(1)))
    with ir.InsertionPoint(takes_part.then_block):
        code = func.CallOp([i32], symbol, passed).result
        failed = scf.IfOp(arith.cmpi(arith.CmpIPredicate.ne, code, constant_value(0, i32)))
        with ir.InsertionPoint(failed.then_block):
            memref.store(constant_value(Status.KERNEL_FAILED, i32), status, [zero])
            scf.YieldOp([])
        scf.YieldOp([])
    return {symbol: ir.FunctionType.get([value.type for value in passed], [i32])}


def drop_tensor_declarations(module: ir.Operation) -> None:
    """Nothing calls them once the kernels are written."""
    for op in operations(module.regions[0].blocks[0]):
        if op.opview.is_external and any(isinstance(type, ir.RankedTensorType) for type in op.opview.type.results):
            op.erase()
