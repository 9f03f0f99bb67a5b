"""From weights as a file stores them to float32.

Views have no float16, so an int16 stands for the bits of one, unless it holds several levels.
"""

from __future__ import annotations

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F16, F32, I16, I32, Index, Value
from qrt.compiler.memory.views import View

_HALF_SIGN, _HALF_INFINITY, _LEAST_NORMAL_HALF = 0x8000, 0x7C00, 0x0400
_HALF_DENORMAL_STEP = 2.0**-24
_MORE_MANTISSA_BITS = 13
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of a float32
_MORE_EXPONENT_BIAS = (_EXPONENT_BIAS - 15) << _MANTISSA_BITS
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS


def stored_view(values: np.ndarray) -> View:
    return View.of(values.view(I16) if values.dtype == F16 else values)


def as_float(k: Kernel, stored: Value) -> Value:
    if stored.dtype != I16:
        return stored.astype(F32)
    is_cortex_m_with_fpu = k.architecture.triple.startswith("thumb") and k.architecture.float_bits
    if k.isa.converts_halves or is_cortex_m_with_fpu:
        return stored.view(F16).astype(F32)
    bits = stored.astype(I32)
    magnitude = bits & (_HALF_SIGN - 1)
    normal = (magnitude << _MORE_MANTISSA_BITS) + _MORE_EXPONENT_BIAS
    # Infinities and NaNs have the largest exponent, which adding the bias twice gives them.
    normal = (magnitude < _HALF_INFINITY).select(normal, normal + _MORE_EXPONENT_BIAS)
    denormal = (magnitude.astype(F32) * _HALF_DENORMAL_STEP).view(I32)
    unsigned = (magnitude < _LEAST_NORMAL_HALF).select(denormal, normal)
    return (unsigned | (bits & _HALF_SIGN) << 16).view(F32)


def real(
    k: Kernel,
    word: Value,
    field: Index,
    per_word: int,
    scale: Value | None,
    zero_point: Value | None,
) -> Value:
    """One of a word's weights, rounded as DEQUANTIZE rounds. They count from its lowest bits."""
    if per_word == 1:
        steps = as_float(k, word) if zero_point is None else as_float(k, word) - zero_point
    else:
        biased, bias = _biased_field(k, word, field, per_word)
        steps = biased - (bias if zero_point is None else bias + zero_point)
    return steps if scale is None else steps * scale


def _biased_field(k: Kernel, word: Value, field: Index, per_word: int) -> tuple[Value, Value]:
    """Two floats whose difference is the field's level, for one AND and no conversion.

    The field stays where it is, as part of a mantissa. The same mask picks, out of all ones, the
    exponent under which the field's lowest bit is worth 1. Flipping a sign bit adds its worth.
    """
    word_bits = 8 * word.dtype.itemsize
    bits = word_bits // per_word
    sign = 1 << bits - 1 if word.dtype.kind == "i" else 0
    signs = sum(sign << at for at in range(0, word_bits, bits))
    unsigned = word.view(np.dtype(f"u{word.dtype.itemsize}")).astype(I32)
    place = field * bits
    exponent = (_EXPONENT_BIAS + _MANTISSA_BITS - place) << _MANTISSA_BITS
    biased = (unsigned ^ (_EXPONENT_MASK | signs)) & (exponent | (2**bits - 1) << place)
    bias = k.alike(biased, exponent | sign << place)[1]
    return biased.view(F32), bias.view(F32)
