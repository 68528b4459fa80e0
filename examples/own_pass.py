"""Adds a pass that aicomp leaves out because it is not exact: log(exp(x)) -> x."""

import torch
from mlir import ir

import aicomp
from aicomp.dialects.graph import Op, producer
from aicomp.passes.graph.rewrite import pattern, rewrite


@pattern("unary")
def undo_exp(op: Op) -> ir.Value | None:
    inner = producer(op.input, "unary")
    return inner.input if inner and (op["fn"], inner["fn"]) == ("log", "exp") else None


def cancel_logarithms(module: ir.Operation) -> None:
    rewrite(module, [undo_exp])


def model(x: torch.Tensor) -> torch.Tensor:
    return x.exp().log() + 1


x = torch.tensor([1.0, 100.0])
print("Without the pass:", aicomp.compile(model)(x))  # exp(100) overflows.
with aicomp.register_pass(cancel_logarithms, after="graph"):
    print("With it:", aicomp.compile(model)(x))
    print(aicomp.lower(model, (x,), stage="graph"))
