"""Transcendental functions in float64: the native side of cker's `libm`.

They are accurate to about the last bit of a float64, so a result that is then rounded to float32
is cker's in all but about one case in a hundred million.
"""

from __future__ import annotations

import math

from qrt.compiler.ir.functions import polynomial, unrounded_log
from qrt.compiler.ir.values import F32, F64, I32, I64, Value

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # adding this leaves the nearest integer in the lowest bits

# ln 2 in two parts (Cody and Waite). The first has 32 bits, so its product with n is exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -707, 710

# Taylor series, highest power first: e^r for |r| <= ln(2) / 2, and sin(pi r) / r for |r| <= 1/2.
_EXP = [1 / math.factorial(n) for n in reversed(range(14))]
_SIN_PI = [
    (-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in reversed(range(11))
]
_ATAN = [(-1) ** n / (2 * n + 1) for n in reversed(range(20))]  # of atan(t) / t, to tan(pi / 8)

_FLOAT32_BINADES = 277  # from the smallest denormal to the largest number
_QUOTIENT_BITS = 28  # of one step of a long division, whose product is then exact in float64

_INVERSE_PI, _INVERSE_PI_BITS = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041, 193
_PIECE_BITS = 29  # times a float32's 24 bits, that fills a float64 exactly
_PIECES = 6  # which leave 46 bits of fraction for the largest float32
_INVERSE_PI_PIECES = [
    ((_INVERSE_PI >> (_INVERSE_PI_BITS - end)) % 2**_PIECE_BITS) / 2**end
    for end in range(_PIECE_BITS, (_PIECES + 1) * _PIECE_BITS, _PIECE_BITS)
]


def exp(x: Value) -> Value:
    """Of float64. Results that would be denormal, or nearly so, are zero."""
    bounded = x.minimum(_EXP_OVERFLOWS)
    rounder = _ROUNDER + _EXPONENT_BIAS - 1  # for 2^(n - 1), since 2^1024 is no float64
    rounded = bounded.multiply_add(math.log2(math.e), rounder)
    n, half_scale = rounded - rounder, (rounded.view(I64) << _MANTISSA_BITS).view(F64)
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, bounded))
    return (x < _EXP_UNDERFLOWS).select(0, polynomial(r, _EXP) * 2 * half_scale)


def power(x: Value, y: Value) -> Value:
    """C's pow, from and to float32."""
    magnitude = exp(unrounded_log(abs(x), F64) * y.astype(F64)).astype(F32)
    is_integer = y.apply("trunc").equals(y)
    is_odd = is_integer & (y * 0.5).apply("trunc").differs(y * 0.5)
    signed = is_odd.select(magnitude.apply("copysign", x), magnitude)
    has_no_real_value = (x < 0) & (x > -math.inf) & ~is_integer
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return is_one.select(1, has_no_real_value.select(math.nan, signed))


def floor_mod(x: Value, y: Value) -> Value:
    """np.mod, from and to float32. The remainder is exact, by long division."""
    remainder = x.astype(F64)
    for shift in reversed(range(0, _FLOAT32_BINADES, _QUOTIENT_BITS)):
        divisor = y.astype(F64) * 2.0**shift
        quotient = (remainder / divisor).apply("trunc")
        remainder = quotient.equals(0).select(remainder, remainder - quotient * divisor)
    result = remainder.astype(F32)
    result = result.equals(0).select(result.apply("copysign", y), result)
    return (result.differs(0) & (result < 0).differs(y < 0)).select(result + y, result)


def atan2(y: Value, x: Value) -> Value:
    """From and to float32. Symmetries bring the angle within pi / 8 of zero."""
    height, width = abs(y).astype(F64), abs(x).astype(F64)
    is_steep = height > width
    slope = is_steep.select(width, height) / is_steep.select(height, width)
    slope = height.equals(width).select(height.minimum(1).apply("ceil"), slope)  # also 0/0, inf/inf
    is_far = slope > math.tan(math.pi / 8)
    t = is_far.select((slope - 1) / (slope + 1), slope)
    angle = t * polynomial(t * t, _ATAN)
    angle = is_far.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    points_left = x.view(I32) < 0  # as -0 does
    return points_left.select(math.pi - angle, angle).astype(F32).apply("copysign", y)


def sin(x: Value) -> Value:
    """From and to float32."""
    return x.equals(0).select(x, _shifted_sine(x, 0))  # which keeps the sign of zero


def cos(x: Value) -> Value:
    """From and to float32."""
    return _shifted_sine(x, 0.5)


def _shifted_sine(x: Value, half_turns: float) -> Value:
    """sin(x + pi * half_turns), which is (-1)^n sin(pi r) for x / pi + half_turns = n + r.

    x times each piece of 1 / pi is exact, and so is dropping whole turns from that product. So the
    reduction holds for every float32, as Payne and Hanek's does.
    """
    wide = x.astype(F64)
    products = [wide * piece for piece in _INVERSE_PI_PIECES]
    terms = [product - (product * 0.5).apply("trunc") * 2 for product in products]
    rounded = sum(terms[1:], terms[0] + half_turns) + _ROUNDER
    # n is taken off first, so that a small r keeps all its bits.
    r = sum(terms, half_turns - (rounded - _ROUNDER))
    sign = rounded.view(I64) << 63  # from the lowest bit of n
    return ((r * polynomial(r * r, _SIN_PI)).view(I64) ^ sign).view(F64).astype(F32)
