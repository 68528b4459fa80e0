"""A graph op as a Python value, and how one is declared, built and verified.

An op is declared by the function that gives its result's type and refuses wrong operands. Calling it builds
the op at the current insertion point, and `verify` runs it again on an op that is already there. The
parameters `shape` and `dtype` live in the result's type; the others are attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any

from mlir import ir

from aicomp.dialects.context import IRError
from aicomp.dialects.types import Tensor, from_attribute, tensor, to_attribute, to_size, type_of
from aicomp.errors import CompileError

RULES: dict[str, Callable[..., Tensor]] = {}
_PARAMETERS: dict[str, list[str]] = {}


class Op:
    """A graph op in the IR. `op["axis"]` is a parameter."""

    def __init__(self, operation: ir.Operation) -> None:
        self.operation, self.result = operation, operation.results[0]
        self.name: str = operation.name.partition(".")[2]
        self.operands: list[ir.Value] = list(operation.operands)

    @cached_property
    def type(self) -> Tensor:
        return type_of(self.result)

    @property
    def input(self) -> ir.Value:
        return self.operands[0]

    def __getitem__(self, name: str) -> Any:
        if name in ("shape", "dtype"):
            return getattr(self.type, name)
        value = from_attribute(self.operation.attributes[name])
        return tuple(map(to_size, value)) if name == "low" and self.name == "pad" else value

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: self[name] for name in _PARAMETERS[self.name][len(self.operands) :]}

    def rebuild(self, *operands: ir.Value, **changes: Any) -> ir.Value:
        """The same op on other operands."""
        if self.name == "concat":
            return concat(operands, self["dim"])
        return _build(self.name, operands, self.parameters | changes)


def is_graph_op(operation: ir.Operation) -> bool:
    return bool(operation.name.startswith("graph.") or operation.name == "tensor.concat")


def producer(value: ir.Value, *names: str) -> Op | None:
    """The graph op that gives the value, if it has one of the names."""
    if isinstance(value, ir.OpResult) and is_graph_op(owner := value.owner.operation):
        return op if (op := Op(owner)).name in names or not names else None
    return None


def verify(operation: ir.Operation) -> None:
    op = Op(operation)
    try:
        types = [type_of(operand) for operand in op.operands]
        expected = _concatenated(types, op["dim"]) if op.name == "concat" else RULES[op.name](*types, **op.parameters)
        require(expected == op.type, f"gives {expected}, but its type says {op.type}")
    except CompileError as error:
        raise IRError(operation, str(error)) from None
    except (TypeError, AttributeError, LookupError) as error:
        raise IRError(operation, f"has an attribute of the wrong kind: {error}") from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise CompileError(message)


def _build(name: str, operands: Sequence[ir.Value], parameters: dict[str, Any]) -> ir.Value:
    try:
        result = RULES[name](*map(type_of, operands), **parameters)
    except CompileError as error:
        raise CompileError(f"graph.{name} {error}") from None
    attributes = {key: to_attribute(value) for key, value in parameters.items() if key not in ("shape", "dtype")}
    return ir.Operation.create(f"graph.{name}", [result.to_ir()], list(operands), attributes).result


def declare(rule: Callable[..., Tensor]) -> Callable[..., ir.Value]:
    name, signature = rule.__name__, inspect.signature(rule).parameters
    RULES[name], _PARAMETERS[name] = rule, list(signature)
    arity = sum(parameter.annotation == "Tensor" for parameter in signature.values())

    @wraps(rule)
    def build(*args: Any, **kwargs: Any) -> ir.Value:
        return _build(name, args[:arity], dict(zip(_PARAMETERS[name][arity:], args[arity:], strict=False)) | kwargs)

    return build


def require_axes(input: Tensor, axes: Sequence[int]) -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < input.rank for axis in axes)
    require(valid, f"needs distinct axes of {input}, not {list(axes)}")


def require_one_dtype(*operands: Tensor) -> None:
    require(len({operand.dtype for operand in operands}) == 1, f"needs operands of one type, not {list(operands)}")


def _concatenated(inputs: Sequence[Tensor], axis: int) -> Tensor:
    require_one_dtype(*inputs)
    require_axes(inputs[0], [axis])
    others = {(input.shape[:axis], input.shape[axis + 1 :]) for input in inputs}
    require(len(others) == 1, f"cannot concatenate {list(inputs)} along axis {axis}")
    before, after = others.pop()
    return tensor((*before, sum(input.shape[axis] for input in inputs), *after), inputs[0].dtype)


def concat(inputs: Sequence[ir.Value], axis: int) -> ir.Value:
    result = _concatenated([type_of(input) for input in inputs], axis)
    return ir.Operation.create("tensor.concat", [result.to_ir()], list(inputs), {"dim": to_attribute(axis)}).result
