"""Integer arithmetic with named rounding. Values are int32 in meaning and held in int64 arrays."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def round_half_away(x: ArrayLike) -> np.ndarray:
    """C's round(), in the precision of x."""
    x = np.asarray(x)
    # Adding the largest number below one half never crosses a step early.
    almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return np.trunc(x + np.copysign(almost_half, x))


def wrap_to_int32(x: ArrayLike) -> np.ndarray:
    return np.asarray(x).astype(np.int32).astype(np.int64)


def saturate(x: ArrayLike, dtype: np.dtype | type) -> np.ndarray:
    limits = np.iinfo(dtype)
    return np.clip(x, limits.min, limits.max).astype(dtype)


def saturating_rounding_doubling_high_mul(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """a * b / 2^31 with ties upwards: Arm's sqrdmulh."""
    return np.minimum(_rounding_doubling_high_mul(a, b), INT32_MAX)


def _rounding_doubling_high_mul(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Leaves int32 only where both factors are INT32_MIN."""
    product = np.multiply(a, b, dtype=np.int64)
    product += 2**30
    product >>= 31
    return product


def shift_right_ties_away(x: ArrayLike, exponent: ArrayLike) -> np.ndarray:
    """x / 2^exponent, to the nearest integer, with ties away from zero."""
    x, exponent = np.asarray(x, np.int64), np.asarray(exponent, np.int64)
    nudged = x + ((np.int64(1) << exponent) >> 1)
    nudged -= (x < 0) & (exponent > 0)  # a shift of 0 has no ties
    nudged >>= exponent
    return nudged


def divide_towards_zero(x: np.ndarray, divisor: int) -> np.ndarray:
    """C's integer division, by a positive divisor."""
    return (x - np.fmod(x, divisor)) // divisor


def power_of_two(scale: float) -> int | None:
    """The exponent of a scale that is as near to a power of two as the reference kernels ask."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def quantize_multiplier(real: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """(multiplier, shift) with real = multiplier * 2^(shift - 31), in 31 significant bits."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = round_half_away(fraction * 2**31).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, shift = multiplier >> carried, exponent.astype(np.int64) + carried
    vanishes = shift < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, shift)


def multiply_by_quantized_multiplier(
    x: ArrayLike, multiplier: ArrayLike, shift: ArrayLike
) -> np.ndarray:
    """Double rounding: a rounding high multiply, then a right shift with ties away from zero."""
    left, right = np.maximum(shift, 0), np.maximum(np.negative(shift), 0)
    scaled = np.asarray(x, np.int64) << left if left.any() else np.asarray(x)
    high = _rounding_doubling_high_mul(scaled.astype(np.int32, copy=False), multiplier)
    return shift_right_ties_away(high, right)


def short_multiplier(multiplier: ArrayLike) -> np.ndarray:
    return np.minimum((np.asarray(multiplier, np.int64) + 2**15) >> 16, 2**15 - 1)


def multiply_int64_by_quantized_multiplier(
    x: ArrayLike, multiplier: ArrayLike, shift: ArrayLike
) -> np.ndarray:
    """For 48-bit accumulators: the multiplier is cut to 16 bits, and one rounding ties upwards."""
    short = short_multiplier(multiplier)
    exponent = 15 - np.asarray(shift, np.int64)
    half = (np.int64(1) << exponent) >> 1
    return wrap_to_int32((np.asarray(x, np.int64) * short + half) >> exponent)
