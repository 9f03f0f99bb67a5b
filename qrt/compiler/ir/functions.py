"""Transcendental functions on vectors. The float polynomials are minimax fits.

None may become a call into the C library: generated code is loaded without a symbol table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from qrt.cker.arithmetic.fixed_point_math import Word
from qrt.cker.arithmetic.lookup import SEGMENT_BITS
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, F64, I16, I32, I64, U32, Value

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32
_ALL_INTEGERS_FROM = 2**_MANTISSA_BITS  # a float32 this large has no fraction
_ROUNDER = 1.5 * _ALL_INTEGERS_FROM  # adding this leaves the nearest integer in the lowest bits
_SMALLEST_NORMAL = 2.0 ** (1 - _EXPONENT_BIAS)
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(I32))

# ln 2 in two parts (Cody and Waite). The first has few bits, so its product with n is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP_UNDERFLOWS = -87.3  # e^x is denormal below this
_HALF_EXP_UNDERFLOWS = -86.9  # and the scale of e^x / 2 below this
_LOG2_NEGLIGIBLE_WEIGHT = -64
_EXP_OVERFLOWS = 89  # e^x is infinite above this
_EXP_DWARFS_ONE = 20  # in float32, e^20 + 1 is e^20, and e^-20 - 1 is -1
_NORMAL_TAIL_VANISHES = 6  # standard deviations, past which the tail is below 1e-9
_TAIL_PIECES_PER_UNIT, _TAIL_DEGREE = 2, 5
_GELU_CUBIC = 0.044715  # from the definition of GELU's tanh approximation
_ATANH_TERMS = {F32: 5, F64: 12}  # enough for the type, with |z| < 0.172

# Polynomial coefficients, highest power first.
_EXPM1_TAIL = (0.00139466522, 0.00836658079, 0.0416662798, 0.16666543, 0.5)  # (e^r - 1 - r) / r^2
_EXP2 = (0.00132764717, 0.00967554154, 0.0555071328, 0.240221197, 0.693146967, 1.0)  # 2^r
_NARROW_EXP2 = (0.240226507, 0.693187833, 1.0)  # within 5e-7, for |r| up to 1/32
_COARSE_EXP2 = (0.238428936, 0.703448006, 1.00044314)  # within 0.18%
_LOG2_NORMAL_TAIL = (  # log2 of the normal distribution's tail beyond a, for a up to 6
    *(2.50356898e-05, -0.0006991776, 0.00785384568, -0.0530703826),
    *(-0.459014013, -1.15112886, -0.999999547),
)


def round_half_even(x: Value) -> Value:
    """By addition, since LLVM's roundeven may call a function that older C libraries lack."""
    rounded = (abs(x) + _ALL_INTEGERS_FROM - _ALL_INTEGERS_FROM).apply("copysign", x)
    return (abs(x) < _ALL_INTEGERS_FROM).select(rounded, x)


def _kernel_of(x: Value) -> Kernel:
    assert isinstance(x.code, Kernel)
    return x.code


def clamp(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """`Value.clamp`, where it does not matter which sign a zero at a bound of zero has."""
    return _kernel_of(x).isa.clamp_floats(x, low, high) if x.dtype == F32 else x.clamp(low, high)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The highest power comes first."""
    highest, *lower = coefficients
    first, *others = _addends(x, lower)
    result = x.multiply_add(highest, first)
    for addend in others:
        result = result.multiply_add(x, addend)
    return result


def _addends(like: Value, numbers: Sequence[float]) -> Sequence[Value | float]:
    """Arm's multiply-add overwrites its addend. Loading that anew is cheaper than copying it."""
    k, lanes, dtype = _kernel_of(like), like.lanes, like.dtype
    if not k.isa.copies_cost_arithmetic:
        return numbers
    table = k.table_for((*numbers, dtype, lanes), lambda: np.array(numbers, dtype).repeat(lanes))
    return [(table + at * lanes).load(lanes) for at in range(len(numbers))]


def _nearest_power_of_two(x: Value, factor: float, halvings: int = 0) -> tuple[Value, Value]:
    """(-n, 2^(n - halvings)) for the integer n that is nearest to x * factor.

    The sum's lowest bits hold n plus the bias, and a shift makes them a float's exponent.
    """
    rounder = _ROUNDER + _EXPONENT_BIAS - halvings
    rounded = x + rounder if factor == 1 else polynomial(x, (factor, rounder))
    return rounder - rounded, (rounded.view(I32) << _MANTISSA_BITS).view(F32)


def _nearest_tabled_power(x: Value, factor: float) -> tuple[Value, Value]:
    """(-n, 2^n) for the multiple n of 1 / lanes that is nearest to x * factor.

    The shift that takes n's whole part to the exponent brings its fraction along, so the table of
    the fractions' powers has that subtracted.
    """
    k = _kernel_of(x)
    steps = np.arange(k.isa.lanes, dtype=I32)
    shift, rounder = _MANTISSA_BITS - int(math.log2(len(steps))), _ROUNDER / len(steps)
    table = np.exp2(steps / len(steps)).astype(F32).view(I32) - (steps << shift)
    rounded = x.multiply_add(factor, rounder)
    fraction = k.isa.permute_floats(k.constant(table.view(F32), F32), rounded.view(I32))
    return rounder - rounded, (fraction.view(I32) + (rounded.view(I32) << shift)).view(F32)


def _exp_parts(x: Value, halvings: int = 0) -> tuple[Value, Value]:
    """With x = n ln 2 + r, this gives (2^(n - halvings), e^r - 1)."""
    minus_n, scale = _nearest_power_of_two(x, math.log2(math.e), halvings)
    r = minus_n.multiply_add(_LN2_LOW, minus_n.multiply_add(_LN2_HIGH, x))
    return scale, polynomial(r, _EXPM1_TAIL).multiply_add(r * r, r)


def exp_of_negative(x: Value) -> Value:
    """For x <= 0. Results that would be denormal are zero."""
    scale, expm1_r = _exp_parts(x)
    return (x < _EXP_UNDERFLOWS).select(0, scale.multiply_add(expm1_r, scale))


def attention_weight(x: Value, beta: float, *, coarse: bool = False) -> Value:
    """e^(beta x) for x <= 0, beside a largest weight of 1, so only the absolute error is small.

    A negligible weight is zero, or its products with the values would be denormal, which is slow.
    A `coarse` one is only as accurate as a bfloat16.
    """
    factor = beta * math.log2(math.e)
    is_tabled = _kernel_of(x).isa.permutes_floats and not coarse
    minus_n, scale = (_nearest_tabled_power if is_tabled else _nearest_power_of_two)(x, factor)
    series = _NARROW_EXP2 if is_tabled else _COARSE_EXP2 if coarse else _EXP2
    weight = polynomial(x.multiply_add(factor, minus_n), series) * scale
    return (x < _LOG2_NEGLIGIBLE_WEIGHT / factor).select(0, weight)


def exp(x: Value) -> Value:
    """The largest results need n = 128, and 2^128 is no float32, so the scale is halved."""
    half_scale, expm1_r = _exp_parts(clamp(x, high=_EXP_OVERFLOWS), halvings=1)
    return (x < _HALF_EXP_UNDERFLOWS).select(0, half_scale * expm1_r.multiply_add(2, 2))


def expm1(x: Value) -> Value:
    """e^x - 1, for x up to 88."""
    scale, expm1_r = _exp_parts(clamp(x, low=-_EXP_DWARFS_ONE))
    return scale.multiply_add(expm1_r, scale - 1)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    """As (e^2x - 1) / (e^2x + 1), with expm1 to stay accurate near zero."""
    numerator = expm1(clamp(x + x, high=_EXP_DWARFS_ONE))
    return numerator / (numerator + 2)


def gelu_erf(x: Value) -> Value:
    """x P(X < x) for a standard normal X. By symmetry, that is max(x, 0) - |x| P(X > |x|).

    Where a register can be a table, the tail takes half the multiplications.
    """
    magnitude, isa = abs(x), _kernel_of(x).isa
    if isa.permutes_floats:
        near = clamp(magnitude, high=(isa.lanes - 1) / _TAIL_PIECES_PER_UNIT)
        tail = _in_pieces(near, _TAIL_PIECES_PER_UNIT, _normal_tail_pieces(isa.lanes))
        return tail.multiply_add(-near, clamp(x, low=0))
    log2_tail = polynomial(magnitude, _LOG2_NORMAL_TAIL)
    minus_n, scale = _nearest_power_of_two(log2_tail, 1)
    correction = polynomial(log2_tail + minus_n, _EXP2) * (scale * magnitude)
    return clamp(x, low=0) - (magnitude < _NORMAL_TAIL_VANISHES).select(correction, 0)


@functools.cache
def _normal_tail_pieces(count: int) -> np.ndarray:
    """P(X > a) for `_in_pieces`, through Chebyshev's nodes. In the last piece it has vanished."""
    nodes = np.cos(np.linspace(0, np.pi, 2 * _TAIL_DEGREE + 3)[1::2]) / 2
    nodes /= _TAIL_PIECES_PER_UNIT
    places = np.add.outer(nodes, np.arange(count) / _TAIL_PIECES_PER_UNIT)
    tails = np.vectorize(math.erfc)(places / math.sqrt(2)) / 2
    tails[:, -1] = 0
    return np.polyfit(nodes, tails, _TAIL_DEGREE).astype(F32)


def _in_pieces(x: Value, per_unit: int, coefficients: np.ndarray) -> Value:
    """Piece n is a polynomial in x - n / per_unit, for the nearest n. `per_unit` is a power of two.

    `coefficients` is [power, piece], with the highest power first and a piece for each lane.
    """
    k, rounder = _kernel_of(x), _ROUNDER / per_unit
    rounded = x + rounder
    within = x - (rounded - rounder)
    terms = (k.isa.permute_floats(k.constant(row, F32), rounded.view(I32)) for row in coefficients)
    return functools.reduce(lambda total, term: total.multiply_add(within, term), terms)


def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh u) / 2, which is x logistic(2 u), with u = sqrt(2 / pi) (x + c x^3)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * logistic(x * (x * x).multiply_add(_GELU_CUBIC * slope, slope))


def log(x: Value, precision: np.dtype = F32) -> Value:
    """With a `precision` of float64, the result is rounded to float32 once, as cker's is."""
    return unrounded_log(x, precision).astype(F32)


def unrounded_log(x: Value, precision: np.dtype) -> Value:
    """Of float32, as the given type.

    With x = m 2^n and m in [sqrt(1/2), sqrt(2)), log m = 2 atanh((m - 1) / (m + 1)).
    """
    is_denormal = x < _SMALLEST_NORMAL
    bits = is_denormal.select(_denormal_scaled(x), x).view(I32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = (bits - (exponent << _MANTISSA_BITS)).view(F32).astype(precision)
    n = (exponent - is_denormal.astype(I32) * _MANTISSA_BITS).astype(precision)
    z = (m - 1) / (m + 1)
    series = [2 / (2 * term + 1) for term in reversed(range(_ATANH_TERMS[precision]))]
    result = n.multiply_add(math.log(2), z * polynomial(z * z, series))
    special = x.equals(0).select(x.code.constant(-math.inf, F32), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special.astype(precision))


def _denormal_scaled(x: Value) -> Value:
    """x 2^23, for a positive denormal x. Its bits, as an integer, are x 2^149."""
    if x.code.architecture.flushes_denormals:
        return x.view(I32).astype(F32) * _SMALLEST_NORMAL
    return x * 2.0**_MANTISSA_BITS


def power(x: Value, exponent: float) -> Value:
    """C's pow, with its results for negative and infinite x, for a constant exponent."""
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * int(exponent - 1), start=x)
    if exponent == 0.5:
        return x.equals(-math.inf).select(math.inf, x.apply("sqrt"))
    if exponent == 0:
        return x.code.constant(1, F32, x.lanes)
    magnitude = exp(log(abs(x)) * exponent)
    is_fraction, is_odd = exponent % 1 != 0, exponent % 2 == 1
    if is_fraction:
        return ((x < 0) & (x > -math.inf)).select(math.nan, magnitude)
    return magnitude.apply("copysign", x) if is_odd else magnitude


def sign_mask(x: Value) -> Value:
    """-1 where a signed integer is negative, and 0 elsewhere."""
    return x >> (8 * x.dtype.itemsize - 1)


def shift_right_ties_away(x: Value, exponent: Value | int) -> Value:
    """x / 2^exponent, to the nearest integer. x plus half of the divisor must fit its type.

    Adding half rounds ties upwards, so negative values add one less.
    """
    if isinstance(exponent, int):
        return (x + (1 << (exponent - 1)) + sign_mask(x)) >> exponent if exponent else x
    return (x + ((1 << exponent) >> 1) - ((x < 0) & (exponent > 0)).astype(x.dtype)) >> exponent


def gather(k: Kernel, key: Hashable, table: np.ndarray, indices: Value) -> Value:
    """Entries of the table that has this key. An int32 index past its end gets the last one."""
    inside = k.value(f"freeze {indices}", U32, indices.lanes).minimum(len(table) - 1)
    return k.isa.gather(k.table_for(key, lambda: table), inside)


def interpolate(k: Kernel, table: np.ndarray, x: Value) -> Value:
    """cker's `interpolate`, of int32 lanes that are saturated to int16 first.

    For speed, a segment's start and its slope are the halves of an int32, which takes one load.
    """

    def segments() -> np.ndarray:
        return np.stack([table[:-1], np.diff(table)], axis=1).view(I32)

    pointer = k.table_for(table.tobytes(), (lambda: table) if k.isa.prefers_size else segments)
    from_lowest = x.clamp(-(2**15), 2**15 - 1) + 2**15
    # As 16 bits, even a lane that holds garbage stays within the table.
    indices = from_lowest.astype(I16).as_indices() >> SEGMENT_BITS
    found = k.isa.gather(pointer, indices)
    if k.isa.prefers_size:
        found, slope = found.astype(I32), (k.isa.gather(pointer + 1, indices) - found).astype(I32)
    else:
        slope = found >> 16
    within = from_lowest & (2**SEGMENT_BITS - 1)
    rise = (slope * within + 2 ** (SEGMENT_BITS - 1)) >> SEGMENT_BITS
    return (found + rise).astype(I16).astype(I32)


class VectorWord(Word):
    """The primitives of cker's fixed-point functions, as code on vectors of int64."""

    def wide(self, x: Value | int) -> Value | int:
        return x.astype(I64) if isinstance(x, Value) else x

    def minimum(self, a: Value, b: Any) -> Value:
        return a.minimum(b)

    def maximum(self, a: Value, b: Any) -> Value:
        return a.maximum(b)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return condition.select(a, b)

    def bit_length(self, x: Value) -> Value:
        return 64 - x.leading_zeros()

    def shift_right_ties_away(self, x: Value, exponent: Any) -> Value:
        return shift_right_ties_away(x, exponent)


INT32_WORD = VectorWord(31)


def multiply_by_quantized_multiplier(x: Value, multiplier: Value, shift: Value) -> Value:
    """cker's double rounding, for a multiplier that is computed at run time. It gives int64."""
    x, multiplier, shift = (value.astype(I64) for value in (x, multiplier, shift))
    scaled = (x << shift.maximum(0)).astype(I32)
    return shift_right_ties_away(INT32_WORD.multiply(scaled, multiplier), (-shift).maximum(0))
