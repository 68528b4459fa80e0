"""From the graph dialect to fused kernels on buffers, for any target."""
