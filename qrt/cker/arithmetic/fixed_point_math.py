"""Transcendental functions in fixed point, with the roundings of gemmlowp and TFLite.

Values are raw integers in int64 arrays. Qm means m integer bits, a sign, and a fraction in the
rest of the word, so a product of Qm and Qn is Qm+n.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrt.cker.arithmetic.fixed_point import INT32_MAX, shift_right_ties_away
from qrt.on_demand import dataclass


@dataclass(frozen=True)
class Word:
    """The primitives of the functions below, for 16 or 32 bits.

    The JIT passes a Word whose primitives emit code, so both run one text of each function.
    """

    digits: int  # without the sign

    @property
    def largest(self) -> int:
        """Also what stands for one in Q0."""
        return (1 << self.digits) - 1

    def constant(self, real: float, integer_bits: int = 0) -> int:
        """Rounded to 32 bits first, whatever the word."""
        wide = round(real * 2 ** (31 - integer_bits))
        return int(shift_right_ties_away(wide, 31 - self.digits))

    def wide(self, x: Any) -> Any:
        return np.asarray(x, np.int64)

    def minimum(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return np.maximum(a, b)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)

    def bit_length(self, x: Any) -> Any:
        return bit_length(x)

    def shift_right_ties_away(self, x: Any, exponent: Any) -> Any:
        return shift_right_ties_away(x, exponent)

    def multiply(self, a: Any, b: Any) -> Any:
        product = self.wide(a) * b + (1 << (self.digits - 1))
        return self.minimum(product >> self.digits, self.largest)

    def saturating_shift_left(self, x: Any, exponent: Any) -> Any:
        return self.maximum(self.minimum(x << exponent, self.largest), -self.largest - 1)


_INT16, _INT32 = Word(15), Word(31)


def bit_length(x: ArrayLike) -> np.ndarray:
    """Of integers from 0 to 2^53."""
    return np.frexp(np.asarray(x, np.float64))[1].astype(np.int64)


def _exp(word: Word, x: np.ndarray, integer_bits: int) -> np.ndarray:
    """Splits x into whole quarters, taken bit by bit, and a rest, taken by a series about -1/8."""
    times, fraction_bits = word.multiply, word.digits - integer_bits
    quarter = 1 << (fraction_bits - 2)
    rest = (x & (quarter - 1)) - quarter
    quarters = (rest - x) >> (fraction_bits - 2)

    t = (rest << integer_bits) + word.constant(1 / 8)
    square = times(t, t)
    higher = word.shift_right_ties_away(times(square, square), 2) + times(square, t)
    series = t + word.shift_right_ties_away(times(higher, word.constant(1 / 3)) + square, 1)
    centre = word.constant(math.exp(-1 / 8))
    result = word.minimum(centre + times(centre, series), word.largest)

    for bit in range(min(integer_bits, 5) + 2):
        factor = word.constant(math.exp(-(2**bit) / 4))
        result = word.where(quarters & (1 << bit) > 0, times(result, factor), result)
    return word.where(x >= 0, word.largest, word.where(x < -(32 << fraction_bits), 0, result))


def _two_over_one_plus(word: Word, x: np.ndarray) -> np.ndarray:
    """From Q0 to Q2, by three of Newton's steps from the best straight line."""
    half_sum = word.shift_right_ties_away(x + word.largest, 1)
    one = word.constant(1, 2)
    estimate = word.constant(48 / 17, 2) + word.multiply(half_sum, word.constant(-32 / 17, 2))
    for _ in range(3):
        error = one - word.multiply(half_sum, estimate)
        estimate = estimate + word.saturating_shift_left(word.multiply(estimate, error), 2)
    return estimate


def _one_over_one_plus(word: Word, x: np.ndarray) -> np.ndarray:
    return word.saturating_shift_left(_two_over_one_plus(word, x), 1)


def exp_on_negative_values(x: ArrayLike, integer_bits: int) -> np.ndarray:
    """e^x in Q0.31, for an int32 x <= 0."""
    return _exp(_INT32, np.asarray(x, np.int64), integer_bits)


def _tanh(word: Word, x: Any, integer_bits: int) -> Any:
    """In Q0, as (1 - e) / (1 + e) with e = exp(-2 |x|)."""
    x = word.wide(x)
    ratio = _two_over_one_plus(word, _exp(word, -abs(x), integer_bits + 1))
    magnitude = word.saturating_shift_left(ratio - word.constant(1, 2), 2)
    return word.where(x > 0, magnitude, word.where(x < 0, -magnitude, 0))


def _logistic(word: Word, x: Any, integer_bits: int) -> Any:
    """In Q0, mirrored about (0, 1/2) for a negative x."""
    x = word.wide(x)
    upper = _one_over_one_plus(word, _exp(word, -abs(x), integer_bits))
    return word.where(x > 0, upper, word.where(x < 0, word.largest - upper, word.constant(1 / 2)))


tanh_int32, logistic_int32 = partial(_tanh, _INT32), partial(_logistic, _INT32)


@dataclass(frozen=True)
class FixedPointSigmoid:
    """The logistic or tanh of an int16, in Q0.15."""

    is_tanh: bool
    integer_bits: int

    def __call__(self, x: Any, word: Word = _INT16) -> Any:
        return (_tanh if self.is_tanh else _logistic)(word, x, self.integer_bits)


def _leading_31_bits(word: Word, x: np.ndarray, length: np.ndarray) -> np.ndarray:
    """x as a fraction in [1/2, 1) in Q0.31. Only an x past int32 loses bits."""
    return (x << word.maximum(31 - length, 0)) >> word.maximum(length - 31, 0)


def reciprocal(x: Any, integer_bits: int, word: Word = _INT32) -> tuple[Any, Any]:
    """(fraction, exponent) with 1 / x = fraction / 2^exponent, the fraction in Q0.31. x > 0."""
    x = word.wide(x)
    length = word.bit_length(x)
    above_one = 2 * _leading_31_bits(word, x, length) - 2**31
    return _one_over_one_plus(word, above_one), integer_bits + length - 32


def inverse_sqrt_multiplier(x: Any, word: Word = _INT32) -> tuple[Any, Any]:
    """1 / sqrt(x) as a quantized (multiplier, shift), for a plain int32. Below 1, x counts as 1."""
    x = word.wide(x)
    times, at_least_two = word.multiply, word.maximum(x, 2)
    # Powers of four bring x into [2^27, 2^29), which is read as [1/4, 1) in Q3.
    pairs = (29 - word.bit_length(at_least_two)) >> 1
    scaled = (at_least_two << 2 * word.maximum(pairs, 0)) >> 2 * word.maximum(-pairs, 0)
    half = word.shift_right_ties_away(scaled >> 1, 1)
    root = 0 * x + word.constant(1, 3)
    for _ in range(5):
        cube = word.saturating_shift_left(times(times(root, root), root), 6)
        step = times(word.constant(1.5, 3), root) - times(half, cube)
        root = word.saturating_shift_left(step, 3)
    shift = pairs - 11
    multiplier = times(root, word.constant(math.sqrt(0.5))) << word.maximum(shift, 0)
    return word.where(x > 1, multiplier, INT32_MAX), word.minimum(shift, 0)


def log(x: Any, integer_bits: int, result_integer_bits: int, word: Word = _INT32) -> Any:
    """The natural logarithm of x > 0.

    With x = r 2^k and r in [sqrt(1/2), 1), k being a multiple of 1/2, a rational function gives
    log(r / c) about the middle c of that range.
    """
    times, constant, shift_left = word.multiply, word.constant, word.saturating_shift_left
    x = word.wide(x)
    excess = word.maximum(word.bit_length(x) - 31, 0)
    x, whole_bits = x >> excess, integer_bits + excess
    sqrt_half, fourth_root = constant(math.sqrt(0.5)), 2**0.25

    # Normalize both x and x / sqrt(2). The one that lands in range is the smaller.
    headroom, headroom_below = 31 - word.bit_length(x), 31 - word.bit_length(times(x, sqrt_half))
    r = word.minimum(shift_left(times(x << headroom, sqrt_half), 1), shift_left(x, headroom_below))
    quarters = word.maximum(4 * (whole_bits - headroom) - 3, 4 * (whole_bits - headroom_below) - 1)

    middle = constant(1 / fourth_root)
    mean, gap = word.shift_right_ties_away(r + middle, 1), 2 * (r - middle)
    square = times(gap, gap)
    numerator = times(gap, r) + times(times(gap, square), constant(11 / 240 * fourth_root))
    inner = (
        constant(2 / fourth_root - fourth_root) + gap + times(constant(fourth_root / 20), square)
    )
    denominator = times(mean, inner) + times(constant(fourth_root / 4), gap)

    sum_bits = result_integer_bits + 1
    whole = times(shift_left(quarters, 29 - sum_bits), constant(math.log(2)))
    numerator = word.shift_right_ties_away(numerator, sum_bits)
    return shift_left(whole + times(numerator, _one_over_one_plus(word, denominator)), 1)
