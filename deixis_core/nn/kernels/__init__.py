"""Device-specific attention and grouped matmul kernels."""
