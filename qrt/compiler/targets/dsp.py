"""The DSP extension of a Cortex-M4, M7 or M33: two 16-bit halves in each core register."""

from __future__ import annotations

from qrt.compiler.targets.scalar import Scalar


class Dsp(Scalar):
    name = "dsp"
