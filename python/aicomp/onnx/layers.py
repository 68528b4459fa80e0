"""Products and normalisation."""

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
