"""Elementwise functions of two quantized tensors."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import (
    quantize_multiplier,
    saturating_rounding_doubling_high_mul,
    shift_right_ties_away,
)
from qrt.cker.arithmetic.fixed_point_math import bit_length, reciprocal
from qrt.cker.arithmetic.functions import FUNCTIONS, nonzero_divisor
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize, quantize
from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.cker.bands import banded
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class InputStage:
    """Brings an operand to a scale that it shares with the other. The shift keeps precision."""

    zero_point: int
    left_shift: int
    rescale: Rescale

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.rescale((x.astype(np.int64) - self.zero_point) << self.left_shift)


@dataclass(frozen=True, eq=False)
class AddParams:
    a: InputStage
    b: InputStage
    output: OutputStage


@banded
def quantized_add(params: AddParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return params.output(params.a(a) + params.b(b))


@banded
def quantized_sub(params: AddParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return params.output(params.a(a) - params.b(b))


@banded
def quantized_sub_to_dead_output(params: AddParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For an output factor above one, where the reference kernel still shifts to the right."""
    _, shift = quantize_multiplier(params.output.rescale.real)
    return _output_by_right_shift(params.output, params.a(a) - params.b(b), -shift)


@banded
def quantized_squared_difference(params: AddParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return params.output(np.square(params.a(a) - params.b(b)))


@dataclass(frozen=True, eq=False)
class CompareParams:
    function: str  # a key of FUNCTIONS
    a: InputStage
    b: InputStage


@banded
def quantized_compare(params: CompareParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return FUNCTIONS[params.function](params.a(a), params.b(b))


@dataclass(frozen=True, eq=False)
class MulParams:
    a_zero_point: int
    b_zero_point: int
    output: OutputStage

    def centered(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return a.astype(np.int64) - self.a_zero_point, b.astype(np.int64) - self.b_zero_point


@banded
def quantized_mul(params: MulParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return params.output(np.multiply(*params.centered(a, b)))


@banded
def quantized_div(params: MulParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The dividend, shifted up to fill 32 bits, times the divisor's fixed-point reciprocal."""
    dividend, divisor = params.centered(a, b)
    dividend = dividend * np.sign(nonzero_divisor(divisor))
    inverse, exponent = reciprocal(np.abs(divisor), 31)
    headroom = 31 - bit_length(np.maximum(dividend, ~dividend))
    quotient = saturating_rounding_doubling_high_mul(dividend << headroom, inverse)
    output = params.output
    # The shift leaves 0 to 31 mostly for a dividend within a step of zero.
    return _output_by_right_shift(output, quotient, exponent + headroom - output.rescale.shift)


def _output_by_right_shift(output: OutputStage, x: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The reference kernels' bytes, even where the shift is outside 0 to 31 and x86 wraps it."""
    scaled, wrapped = (
        saturating_rounding_doubling_high_mul(x, output.rescale.multiplier),
        shift % 32,
    )
    steps = np.where(
        shift == wrapped,
        shift_right_ties_away(scaled, wrapped),
        (scaled >> wrapped) + (scaled >= 0),
    )
    return np.clip(steps + output.zero_point, output.low, output.high).astype(output.dtype)


@dataclass(frozen=True, eq=False)
class PreluParams:
    zero_point: int
    alpha_zero_point: int
    positive: OutputStage  # of the input
    negative: OutputStage  # of the input times alpha


@banded
def quantized_prelu(params: PreluParams, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    centered = x.astype(np.int64) - params.zero_point
    product = centered * (alpha.astype(np.int64) - params.alpha_zero_point)
    return np.where(centered >= 0, params.positive(centered), params.negative(product))


@dataclass(frozen=True, eq=False)
class ThroughFloatParams:
    function: str  # a key of FUNCTIONS
    a: QuantizeParams
    b: QuantizeParams
    output: QuantizeParams | None  # None for a comparison


@banded
def through_float(params: ThroughFloatParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For types that have no integer kernel to be equal to."""
    real = FUNCTIONS[params.function](dequantize(params.a, a), dequantize(params.b, b))
    return real if params.output is None else quantize(params.output, real)
