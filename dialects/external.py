"""A call of a user's own function, on tensors.

    %y = func.call @external_1(%x) {aicomp.symbol = "softclip", aicomp.arguments = ["tensor", 2.5]}

The callee is only a declaration of those types. `aicomp.arguments` lists what the C function takes before its results:
"tensor" for the next operand, "none", an integer, a size or a float. With `aicomp.parallel`, every thread calls it.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.types import Tensor, set_attributes, to_attribute
from aicomp.symbolic import Expr

type Argument = ir.Value | Expr | int | float | None


def external_call(
    symbol: str, arguments: Sequence[Argument], results: Sequence[Tensor], is_parallel: bool
) -> list[ir.Value]:
    operands = [argument for argument in arguments if isinstance(argument, ir.Value)]
    signature = ir.FunctionType.get([value.type for value in operands], [result.to_ir() for result in results])
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent:
        module = module.parent
    body = module.regions[0].blocks[0]
    # Equal calls name one declaration, so that they become one kernel.
    callee = next((op for op in body if op.is_external and op.type == signature), None)
    if callee is None:
        name = f"external_{len(body.operations)}"
        callee = func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(body))
    call = func.CallOp(callee, operands).operation
    described = ["tensor" if isinstance(it, ir.Value) else "none" if it is None else it for it in arguments]
    call.attributes["aicomp.arguments"] = ir.ArrayAttr.get([to_attribute(item) for item in described])
    set_attributes(call, symbol=symbol, **({"parallel": True} if is_parallel else {}))
    return list(call.results)


def is_external_call(op: ir.Operation) -> bool:
    return bool(op.name == "func.call" and "aicomp.symbol" in op.attributes)
