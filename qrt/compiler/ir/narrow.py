"""From weights as a file stores them to float32.

Views have no float16, so an int16 stands for the bits of one.
"""

from __future__ import annotations

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F16, F32, I16, I32, U32, Index, Value
from qrt.compiler.memory.views import View

_HALF_SIGN, _HALF_INFINITY, _LEAST_NORMAL_HALF = 0x8000, 0x7C00, 0x0400
_HALF_DENORMAL_STEP = 2.0**-24
_MORE_MANTISSA_BITS = 13
_MORE_EXPONENT_BIAS = (127 - 15) << 23


def stored_view(values: np.ndarray) -> View:
    return View.of(values.view(I16) if values.dtype == F16 else values)


def as_float(k: Kernel, stored: Value) -> Value:
    if stored.dtype != I16:
        return stored.astype(F32)
    if k.isa.converts_halves:
        return stored.view(F16).astype(F32)
    bits = stored.astype(I32)
    magnitude = bits & (_HALF_SIGN - 1)
    normal = (magnitude << _MORE_MANTISSA_BITS) + _MORE_EXPONENT_BIAS
    # Infinities and NaNs have the largest exponent, which adding the bias twice gives them.
    normal = (magnitude < _HALF_INFINITY).select(normal, normal + _MORE_EXPONENT_BIAS)
    denormal = (magnitude.astype(F32) * _HALF_DENORMAL_STEP).view(I32)
    unsigned = (magnitude < _LEAST_NORMAL_HALF).select(denormal, normal)
    return (unsigned | (bits & _HALF_SIGN) << 16).view(F32)


def level(k: Kernel, word: Value, field: Index, per_word: int) -> Value:
    """One of those in a stored word, as a float. They count from its lowest bits."""
    if per_word == 1:
        return as_float(k, word)
    bits, wide = 8 // per_word, word.astype(I32)
    above = 32 - bits  # the bits that a field has above it, once it is in place
    at_top = (wide << (above - field * bits)).view(I32 if word.dtype.kind == "i" else U32)
    return (at_top >> above).view(I32).astype(F32)


def real(level: Value, scale: Value | None, zero_point: Value | None) -> Value:
    """Of floats, rounded as DEQUANTIZE rounds."""
    steps = level if zero_point is None else level - zero_point
    return steps if scale is None else steps * scale
