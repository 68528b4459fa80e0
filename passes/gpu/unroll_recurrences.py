"""A recurrence of a fixed length becomes a product and a map for each step."""

from mlir import ir

from aicomp.dialects.array import Array, concatenate
from aicomp.dialects.cells import CELLS
from aicomp.dialects.context import IRError
from aicomp.dialects.graph import Op
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("recurrence")
def unroll(op: Op) -> ir.Value:
    (projected, blocks, bias, first), cell = map(Array, op.operands), CELLS[op["cell"]]
    steps, size, width = projected.shape[0], blocks.shape[1], blocks.shape[3]
    if not steps.is_constant:
        raise IRError(op.operation, "needs a fixed number of steps on a GPU")
    weight = blocks.reindex((size, bias.size), lambda k, n: (n % size // width, k, n // size, n % size % width))

    def by_gate(whole: Array) -> list[Array]:
        return [whole.slice(2, gate * size, size) for gate in range(cell.gates)]

    state = tuple(first.slice(0, number, 1) for number in range(cell.states))
    history = [state[0]]
    for step in range(steps.constant):
        state = cell.step(Array.apply, by_gate(projected.slice(0, step, 1)), by_gate(state[0] @ weight + bias), state)
        history.append(state[0])
    return concatenate([*history, *state[1:]], 0).value


@define_pass
def unroll_recurrences(module: ir.Operation) -> None:
    """Write out each step of the recurrent layers."""
    rewrite(module, [unroll])
