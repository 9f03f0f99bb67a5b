"""Transcendental functions on vectors. The float polynomials are minimax fits.

None may become a call into the C library: generated code is loaded without a symbol table.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qrt.cker.arithmetic.fixed_point_math import Word
from qrt.jit.ir.builder import BOOL, F32, I32, I64, Value

_LOG2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's lowest bits

# Highest power first.
_EXPM1_TAIL = (0.00139466522, 0.00836658079, 0.0416662798, 0.16666543, 0.5)  # (e^r - 1 - r) / r^2
_EXP2 = (0.00132764717, 0.00967554154, 0.0555071328, 0.240221197, 0.693146967, 1.0)
_LOG2_NORMAL_TAIL = (  # log2 of the normal distribution's tail beyond a, for a up to 6
    *(2.50356898e-05, -0.0006991776, 0.00785384568, -0.0530703826),
    *(-0.459014013, -1.15112886, -0.999999547),
)


def round_half_even(x: Value) -> Value:
    """By addition, since LLVM's own may call a function that older C libraries lack."""
    return (abs(x) < 2**23).select((abs(x) + 2**23 - 2**23).apply("copysign", x), x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.multiply_add(*coefficients[:2])
    for coefficient in coefficients[2:]:
        result = result.multiply_add(x, coefficient)
    return result


def _nearest_power(x: Value, factor: float, less: int = 0) -> tuple[Value, Value]:
    """(n, 2^(n - less)) for the integer n that is nearest to x * factor."""
    rounder = _ROUNDER + 127 - less
    rounded = x.multiply_add(factor, rounder)
    return rounded - rounder, (rounded.view(I32) << 23).view(F32)


def _exp_parts(x: Value, less: int = 0) -> tuple[Value, Value]:
    """(s, m) with e^x = s * (1 + m) * 2^less."""
    n, scale = _nearest_power(x, math.log2(math.e), less)
    r = n.multiply_add(-_LOG2_LOW, n.multiply_add(-_LOG2_HIGH, x))
    return scale, _polynomial(r, _EXPM1_TAIL).multiply_add(r * r, r)


def exp_of_negative(x: Value) -> Value:
    """For x <= 0. Results that would be denormal are zero."""
    scale, rest = _exp_parts(x)
    return (x < -87.3).select(0, scale.multiply_add(rest, scale))


def exp(x: Value) -> Value:
    scale, rest = _exp_parts(x.minimum(89), less=1)  # 2^128 itself is no float
    return (x < -86.9).select(0, scale * rest.multiply_add(2, 2))


def expm1(x: Value) -> Value:
    """For x up to 88."""
    scale, rest = _exp_parts(x.maximum(-20))
    return scale.multiply_add(rest, scale - 1)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    grown = expm1((x + x).minimum(20))
    return grown / (grown + 2)


def gelu_erf(x: Value) -> Value:
    """x * P(X < x), by the tail that either sign lacks."""
    magnitude = abs(x)
    power = _polynomial(magnitude, _LOG2_NORMAL_TAIL)
    n, scale = _nearest_power(power, 1)
    lacking = (magnitude < 6).select(_polynomial(power - n, _EXP2) * (scale * magnitude), 0)
    return x.maximum(0) - lacking


def gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * logistic(x * (x * x).multiply_add(0.044715 * slope, slope))


def log(x: Value, precision: np.dtype = F32) -> Value:
    """With x = m 2^n and m around 1, log m is the series of 2 atanh((m - 1) / (m + 1)).

    In float64, the result is rounded to float32 once, as cker's is.
    """
    is_denormal = x < 2.0**-126
    bits = is_denormal.select(x * 2.0**23, x).view(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    m = (bits - (exponent << 23)).view(F32).astype(precision)
    n = (exponent - is_denormal.astype(I32) * 23).astype(precision)
    z, series = (m - 1) / (m + 1), [2 / i for i in range(9 if precision == F32 else 23, 0, -2)]
    result = n.multiply_add(math.log(2), z * _polynomial(z * z, series)).astype(F32)
    special = x.equals(0).select(x.code.constant(-math.inf, F32), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def power(x: Value, exponent: float) -> Value:
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * int(exponent - 1), start=x)
    if exponent == 0.5:
        return x.equals(-math.inf).select(math.inf, x.apply("sqrt"))
    if exponent == 0:
        return x.code.constant(1, F32, x.lanes)
    magnitude = exp(log(abs(x)) * exponent)
    if exponent % 1:
        return ((x < 0) & (x > -math.inf)).select(math.nan, magnitude)
    return magnitude.apply("copysign", x) if exponent % 2 else magnitude


def shift_right_ties_away(x: Value, exponent: Value | int) -> Value:
    """x plus half of the divisor must fit its type."""
    if isinstance(exponent, int):
        return (
            (x + (1 << exponent - 1) + (x >> 8 * x.dtype.itemsize - 1)) >> exponent
            if exponent
            else x
        )
    return (x + ((1 << exponent) >> 1) - ((x < 0) & (exponent > 0)).astype(x.dtype)) >> exponent


class VectorWord(Word):
    """Runs cker's fixed-point functions on vectors of int64."""

    def wide(self, x: Value | int) -> Value | int:
        return x.astype(I64) if isinstance(x, Value) else x

    def minimum(self, a: Value, b: Any) -> Value:
        return a.minimum(b)

    def maximum(self, a: Value, b: Any) -> Value:
        return a.maximum(b)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return condition.select(a, b)

    def bit_length(self, x: Value) -> Value:
        return 64 - x.code.call(f"llvm.ctlz.{x.suffix}", x, x, x.code.constant(False, BOOL))

    def shift_right_ties_away(self, x: Value, exponent: Any) -> Value:
        return shift_right_ties_away(x, exponent)


INT32_WORD = VectorWord(31)


def multiply_by_quantized_multiplier(x: Value, multiplier: Value, shift: Value) -> Value:
    """For a multiplier that is known only during the run. It gives int64."""
    x, multiplier, shift = (value.astype(I64) for value in (x, multiplier, shift))
    scaled = (x << shift.maximum(0)).astype(I32)
    return shift_right_ties_away(INT32_WORD.multiply(scaled, multiplier), (-shift).maximum(0))
