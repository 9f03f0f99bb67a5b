"""Helium, the vector extension of a Cortex-M55: eight registers of 128 bits."""

from __future__ import annotations

from qrt.compiler.ir.values import I8
from qrt.compiler.targets.portable import Portable


class Helium(Portable):
    name = "helium"
    registers = 8
    prefers_size = True
    alignment = 8  # Its loads need no more than their elements do.
    byte_type = I8
