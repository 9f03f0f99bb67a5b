"""Operators that make, move, search or reduce tensors."""
