"""Importing this registers the operators that most models make do with."""

# ruff: noqa: F401

from qrt.backend_cpu.arithmetic import binary, conversion, unary
from qrt.backend_cpu.nn import convolution, matmul, pool, softmax
from qrt.backend_cpu.tensor import concatenation, padding, reduce, views
