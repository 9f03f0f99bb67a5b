"""Fixed-point functions of one tensor. Layers run them on every input value, to fill a table.

Each takes int64 steps from the input's zero point, and gives steps from the output's, or
stored values where it fixes the output's quantization.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qrt.cker.arithmetic.fixed_point import (
    divide_towards_zero,
    multiply_by_quantized_multiplier,
    power_of_two,
    saturate,
    shift_right_ties_away,
    short_multiplier,
)
from qrt.cker.arithmetic.fixed_point_math import inverse_sqrt_multiplier, logistic_int32, tanh_int32
from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.on_demand import dataclass

_KNOTS_PER_UNIT = 24  # of the int16 logistic's table
_SIGMOID_INTEGER_BITS = 4  # of the int32 argument of the int8 logistic and tanh


@dataclass(frozen=True, eq=False)
class Ramp:
    """Two straight lines that meet at zero, and a clamp. It takes and gives stored values."""

    zero_point: int
    output: OutputStage
    below_zero: Rescale | None = None  # where the slope's magnitude is another there
    falls_below_zero: bool = False  # whether that slope is negative
    is_even: bool = False  # whether it is a function of the magnitude

    def __call__(self, x: np.ndarray) -> np.ndarray:
        steps, output = x.astype(np.int64) - self.zero_point, self.output
        result = output.rescale(np.abs(steps) if self.is_even else steps)
        if self.below_zero:
            below = self.below_zero(steps)
            result = np.where(steps < 0, -below if self.falls_below_zero else below, result)
        return np.clip(result + output.zero_point, output.low, output.high)


def hard_swish(x: np.ndarray, to_gate: Rescale, to_output: Rescale) -> np.ndarray:
    """x times a gate in Q0.15, in 16-bit arithmetic. Both factors apply to 128 x.

    `to_gate` takes [-3, 3] to the whole of int16, and `to_output` is below one.
    """

    def times_fraction(value: np.ndarray, rescale: Rescale) -> np.ndarray:
        return (value * short_multiplier(rescale.multiplier) + 2**14) >> 15

    def saturating_shift_left(value: np.ndarray, bits: int) -> np.ndarray:
        return saturate(value << bits, np.int16).astype(np.int64)

    x, shift = x << 7, int(to_gate.shift)
    if shift > 0:
        # The last bit waits until after the product, so that saturation survives the fraction.
        ramp = times_fraction(saturating_shift_left(x, shift - 1), to_gate)
        ramp = saturating_shift_left(ramp, 1)
    else:
        ramp = shift_right_ties_away(times_fraction(x, to_gate), -shift)
    product = ((ramp + 2**15) >> 1) * times_fraction(x, to_output)
    return shift_right_ties_away(divide_towards_zero(product, 2**15), -to_output.shift)


def rsqrt(x: np.ndarray, rescale: Rescale) -> np.ndarray:
    """For x > 0. The root is held with 20 fractional bits."""
    multiplier, shift = inverse_sqrt_multiplier(x)
    root = multiply_by_quantized_multiplier(np.ones_like(x), multiplier, shift + 20)
    return multiply_by_quantized_multiplier(root, rescale.multiplier, rescale.shift - 20)


def int8_logistic(x: np.ndarray, scale: float) -> np.ndarray:
    """Stored values, with scale 1/256 and zero point -128."""
    return _int8_sigmoid(logistic_int32, x, scale, fraction_bits=8, zero_point=-128)


def int8_tanh(x: np.ndarray, scale: float) -> np.ndarray:
    """Stored values, with scale 1/128 and zero point 0."""
    return _int8_sigmoid(tanh_int32, x, scale, fraction_bits=7, zero_point=0)


def _int8_sigmoid(
    function: Callable[[np.ndarray, int], np.ndarray],
    x: np.ndarray,
    scale: float,
    fraction_bits: int,
    zero_point: int,
) -> np.ndarray:
    """An input that might overflow Q4.27 saturates the result, judged by the scale's exponent."""
    radius = math.floor((2**_SIGMOID_INTEGER_BITS - 1) / 2 ** math.frexp(scale)[1])
    to_argument = Rescale.by(scale * 2 ** (31 - _SIGMOID_INTEGER_BITS))
    result = function(to_argument(x), _SIGMOID_INTEGER_BITS)
    stored = shift_right_ties_away(result, 31 - fraction_bits) + zero_point
    return saturate(np.select([x <= -radius, x >= radius], [-128, 127], stored), np.int8)


@dataclass(frozen=True)
class InterpolatedSigmoid:
    """The int16 logistic or tanh, in Q0.15. The latter is 2 logistic(2 x) - 1."""

    is_tanh: bool
    # These take x to the real value in knots, with 9 fractional bits.
    multiplier: int
    shift: int

    @classmethod
    def at(cls, scale: float, *, is_tanh: bool) -> InterpolatedSigmoid:
        """The multiplier is cut to 15 bits."""
        exponent = power_of_two(scale)
        if exponent is not None and exponent in ((-12, -11) if is_tanh else (-12,)):
            scale = 2.0**exponent
        factor = min(scale * _KNOTS_PER_UNIT * 2**9, 2**31)
        shift = next((bits for bits in range(31) if factor * 2**bits > (2**15 - 1) / 2), 31)
        return cls(is_tanh, int(factor * 2**shift), shift)

    @property
    def bits(self) -> int:
        """Of a position, those that lie between two knots."""
        return 8 if self.is_tanh else 9

    @property
    def past_the_end(self) -> int:
        return 0xFFFF << 8 if self.is_tanh else 0x7FFF << 10

    def mirrored(self, upper: Any) -> tuple[Any, Any]:
        """The results for x and for -x, from the interpolated logistic of x >= 0."""
        if self.is_tanh:
            return (upper - (2**23 - 2**7)) >> 8, (2**23 + 2**7 - 1 - upper) >> 8
        return (upper + 2**9) >> 10, (2**25 + 2**9 - 1 - upper) >> 10

    def __call__(self, x: np.ndarray) -> np.ndarray:
        position = (x.astype(np.int64) * self.multiplier + (1 << self.shift >> 1)) >> self.shift
        knot, within = np.divmod(np.abs(position), 1 << self.bits)
        start, end = (logistic_knots().take(at, mode="clip") for at in (knot, knot + 1))
        upper = np.where(
            knot < 255, (start << self.bits) + within * (end - start), self.past_the_end
        )
        return saturate(np.where(position >= 0, *self.mirrored(upper)), np.int16)


@functools.cache
def logistic_knots() -> np.ndarray:
    """256 values in 0.16, each raised by half of what a chord around it would fall short."""
    before, at, after = (
        2**16 / (1 + np.exp(-(np.arange(255) + offset) / _KNOTS_PER_UNIT))
        for offset in (-0.5, 0, 0.5)
    )
    return np.append(np.rint(at + (at - (before + after) / 2) / 2), 0xFFFF).astype(np.int64)
