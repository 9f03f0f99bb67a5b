"""Params structs, fixed-point arithmetic and the NumPy kernels that define each operator."""
