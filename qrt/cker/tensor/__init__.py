"""Kernels that make, move, search or reduce tensors."""
