"""Products, normalisation and recurrent layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aicomp.onnx.elementwise import along, centered, quantize
from aicomp.onnx.registry import defines, require, widened

defines("MatMul")(lambda x, y: x @ y)
defines("Einsum")(lambda *operands, equation: torch.einsum(equation, *operands))
defines("Det")(lambda x: torch.linalg.det(x))


@defines("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.mT if transA and a.dim() > 1 else a, b.T if transB else b
    if c is not None and a.dim() == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    product = a @ b if alpha == 1 else a @ b * alpha
    return (product if c is None else product + (c if beta == 1 else c * beta)).to(a.dtype)


@defines("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    require(all(zero is None or zero.dim() < 2 for zero in (a_zero, b_zero)), "its zero points have several axes")
    return centered(a, a_zero, -2) @ centered(b, b_zero, -1)


@defines("QLinearMatMul")
def quantized_product(a: Tensor, a_scale: Tensor, a_zero: Tensor, *rest: Tensor) -> Tensor:
    b, b_scale, b_zero, scale, zero = rest
    product = integer_product(a, b, a_zero, b_zero)
    return quantize(product * (along(a, a_scale, -2).float() * along(b, b_scale, -1).float()), scale.float(), zero, -2)


@defines("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    normal, mean, inverse = torch.native_layer_norm(widened(x), x.shape[axis:], None, None, epsilon)
    scaled = normal.to(x.dtype) * scale
    return scaled if bias is None else scaled + bias, mean.float(), inverse.float()


@defines("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return (F.rms_norm(x, list(x.shape[axis:]), None, epsilon) * scale).to(scale.dtype)


@defines("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@defines("BatchNormalization")
def batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    require(spatial, "it has statistics for each position")
    scale, bias, mean, variance = (parameter.to(widened(x).dtype) for parameter in parameters)
    if not training_mode:
        return (torch.batch_norm(x, scale, bias, mean, variance, False, 0, epsilon, False),)
    latest = torch.var_mean(widened(x), [0, *range(2, x.dim())], correction=0)[::-1]
    updated = [
        (new.lerp(old, momentum)).to(parameters[2].dtype) for old, new in zip((mean, variance), latest, strict=True)
    ]
    return torch.batch_norm(x, scale, bias, None, None, True, 0, epsilon, False), *updated


@defines("LpNormalization")
def unit_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return torch.where(norm == 0, 0, x / norm)


@defines("LRN")
def response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    squares = (
        F.pad(widened(x).square().movedim(1, -1), ((size - 1) // 2, size // 2))
        .unfold(-1, size, 1)
        .sum(-1)
        .movedim(-1, 1)
    )
    return (x / (squares * (alpha / size) + bias) ** beta).to(x.dtype)


Cell = Callable[..., tuple[Tensor, ...]]


def _recur(
    cell: Cell, x: Tensor, parameters: list[Any], lengths: Any, starts: list[Any], direction: str, layout: int
) -> tuple[Tensor, ...]:
    """`cell(projected input, recurrent weight, recurrent bias, side, *state)` gives the next state, hidden first."""
    weight, recurrent, bias = parameters
    x, size = x.transpose(0, 1) if layout else x, recurrent.shape[-1]
    bias = x.new_zeros(weight.shape[0], 2 * weight.shape[1]) if bias is None else bias
    sequences, finals = [], []
    for side, is_backward in enumerate(
        {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    ):
        input_bias, recurrent_bias = bias[side].chunk(2)
        projected = F.linear(x, weight[side], input_bias)
        state = [x.new_zeros(x.shape[1], size) if start is None else start.select(layout, side) for start in starts]
        outputs = {}
        for step in range(x.shape[0])[:: -1 if is_backward else 1]:
            new = cell(projected[step], recurrent[side], recurrent_bias, side, *state)
            if lengths is None:
                state, outputs[step] = list(new), new[0]
            else:
                is_live = (lengths > step)[:, None]
                state = [torch.where(is_live, after, before) for after, before in zip(new, state, strict=True)]
                outputs[step] = torch.where(is_live, new[0], 0)
        sequences.append(torch.stack([outputs[step] for step in sorted(outputs)]))
        finals.append(state)
    whole = torch.stack(sequences, 1)
    return whole.permute(2, 0, 1, 3) if layout else whole, *[
        torch.stack(part, layout) for part in zip(*finals, strict=True)
    ]


def _require_usual(activations: list[str] | None, *usual: str) -> None:
    require(activations in (None, list(usual), list(usual) * 2), f"its activations are not {', '.join(usual)}")


@defines("RNN")
def plain_recurrence(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None, *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: list[str] | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    uses_relu = set(activations or ()) == {"Relu"}
    _require_usual(activations, "Relu" if uses_relu else "Tanh")

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, state: Tensor) -> tuple[Tensor, ...]:
        return ((torch.relu if uses_relu else torch.tanh)(projected + F.linear(state, matrix, shift)),)

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden], direction, layout)


@defines("GRU")
def gated_recurrence(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None, *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: list[str] | None = None,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    _require_usual(activations, "Sigmoid", "Tanh")

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, state: Tensor) -> tuple[Tensor, ...]:
        size = 2 * state.shape[1]
        keep, reset = (projected[:, :size] + F.linear(state, matrix[:size], shift[:size])).sigmoid().chunk(2, 1)
        recalled = F.linear(state if linear_before_reset else reset * state, matrix[size:], shift[size:])
        candidate = (projected[:, size:] + (reset * recalled if linear_before_reset else recalled)).tanh()
        return ((1 - keep) * candidate + keep * state,)

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden], direction, layout)


@defines("LSTM")
def long_short_term_memory(
    x: Tensor, weight: Tensor, recurrent: Tensor, bias: Any = None, lengths: Any = None, hidden: Any = None,
    memory: Any = None, peepholes: Any = None, *, hidden_size: int = 0, direction: str = "forward", layout: int = 0,
    activations: list[str] | None = None, input_forget: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    _require_usual(activations, "Sigmoid", "Tanh", "Tanh")
    require(not input_forget, "its input and forget gates are coupled")

    def cell(projected: Tensor, matrix: Tensor, shift: Tensor, side: int, *state: Tensor) -> tuple[Tensor, ...]:
        gates = (projected + F.linear(state[0], matrix, shift)).chunk(4, 1)

        def gate(number: int, seen: Tensor) -> Tensor:
            return (
                gates[number] if peepholes is None else gates[number] + peepholes[side].chunk(3)[number] * seen
            ).sigmoid()

        kept = gate(2, state[1]) * state[1] + gate(0, state[1]) * gates[3].tanh()
        return gate(1, kept) * kept.tanh(), kept

    return _recur(cell, x, [weight, recurrent, bias], lengths, [hidden, memory], direction, layout)
