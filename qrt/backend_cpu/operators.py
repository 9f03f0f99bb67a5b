"""Importing this registers every operator."""

# ruff: noqa: F401

from qrt.backend_cpu import backward, custom
from qrt.backend_cpu.arithmetic import binary, conversion, unary, verification
from qrt.backend_cpu.control import flow, resources
from qrt.backend_cpu.nn import (
    convolution,
    detection,
    embedding,
    matmul,
    mediapipe,
    normalization,
    pool,
    resize,
    softmax,
    spectral,
)
from qrt.backend_cpu.recurrent import gated_delta, lstm, sequences
from qrt.backend_cpu.signal import filter_bank, frames
from qrt.backend_cpu.tensor import (
    concatenation,
    creation,
    gather,
    padding,
    random,
    reduce,
    scatter,
    search,
    stablehlo,
    text,
    views,
)
