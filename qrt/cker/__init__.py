"""Params structs, fixed-point arithmetic and the NumPy kernels that define each operator."""

from qrt.cker.eltwise import EltwiseParams, eltwise, eltwise_backward
from qrt.cker.lrn import LRNParams, lrn, lrn_backward
from qrt.cker.rnn_primitive import RNNParams, rnn, rnn_backward
from qrt.cker.softmax import (
    SoftmaxParams,
    log_softmax,
    log_softmax_backward,
    softmax,
    softmax_backward,
)

__all__ = [
    "EltwiseParams",
    "LRNParams",
    "RNNParams",
    "SoftmaxParams",
    "eltwise",
    "eltwise_backward",
    "log_softmax",
    "log_softmax_backward",
    "lrn",
    "lrn_backward",
    "rnn",
    "rnn_backward",
    "softmax",
    "softmax_backward",
]
