"""What kernels are written in: typed vectors, loops, elementwise expressions and tiles."""
