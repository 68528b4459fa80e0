"""Builders of the stage dialect, whose ops stage.mlir describes."""

from mlir import ir

from aicomp.dialects.types import Tensor, to_attribute

SEND, RECEIVE = "stage.send", "stage.receive"


def send(value: ir.Value, to: int) -> None:
    ir.Operation.create(SEND, [], [value], {"to": to_attribute(to)})


def receive(type: Tensor, source: int) -> ir.Value:
    return ir.Operation.create(RECEIVE, [type.to_ir()], [], {"from": to_attribute(source)}).result
