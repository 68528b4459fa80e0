"""The attention kernel takes 16-bit floats with up to 256 features. Any other becomes matmuls and a softmax."""

from mlir import ir

from aicomp.dialects.graph import Op
from aicomp.passes.gpu.kernels.attention import has_kernel
from aicomp.passes.graph.decompose_attention import split_attention
from aicomp.passes.graph.rewrite import pattern, rewrite
from aicomp.passes.registry import define_pass


@pattern("attention")
def split_wide_attention(op: Op) -> ir.Value | None:
    return None if has_kernel(op) else split_attention.rule(op)


@define_pass
def decompose_wide_attention(module: ir.Operation) -> None:
    """Decompose the attention ops that the GPU's fused kernel does not take."""
    rewrite(module, [split_wide_attention])
