"""From fused nests to CUDA kernels."""
