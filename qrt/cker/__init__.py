"""Params structs, fixed-point arithmetic and the NumPy kernels that define each operator."""

from qrt.cker.eltwise import EltwiseParams, eltwise, eltwise_backward

__all__ = [
    "EltwiseParams",
    "eltwise",
    "eltwise_backward",
]
