"""A 32-bit core with no vectors, such as a Cortex-M0+ or a small RISC-V."""

from __future__ import annotations

from qrt.compiler.ir.values import I8
from qrt.compiler.targets.portable import Portable


class Scalar(Portable):
    name = "scalar"
    prefers_size = True
    alignment = 8  # of C's widest types
    byte_type = I8
