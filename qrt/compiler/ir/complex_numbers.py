"""complex64 on vectors. The builder moves one as 64 opaque bits, with the real part lowest."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.compiler.ir.scalar import pack_pair
from qrt.compiler.ir.values import F32, F64, I32, I64, Value

C64 = np.dtype(np.complex64)


def real(z: Value) -> Value:
    return z.view(I64).astype(I32).view(F32)


def imaginary(z: Value) -> Value:
    return (z.view(I64) >> 32).astype(I32).view(F32)


def from_parts(re: Value, im: Value) -> Value:
    return pack_pair(im.view(I32), re.view(I32)).view(C64)


def from_real(re: Value) -> Value:
    return from_parts(re, re.code.constant(0, F32, re.lanes))


def magnitude(z: Value) -> Value:
    """In float64, where the squares neither overflow nor vanish."""
    re, im = real(z).astype(F64), imaginary(z).astype(F64)
    return re.multiply_add(re, im * im).apply("sqrt").astype(F32)


def multiply(a: Value, b: Value) -> Value:
    (a_re, b_re), (a_im, b_im) = map(real, (a, b)), map(imaginary, (a, b))
    return from_parts(a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": magnitude,
    "imag": imaginary,
    "multiply": multiply,
    "real": real,
}
"""By the names in cker's FUNCTIONS."""
