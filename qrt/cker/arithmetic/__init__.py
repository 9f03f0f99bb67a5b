"""Fixed-point arithmetic, quantization, and the elementwise kernels."""
