"""Which float products take 16-bit factors, and how those are kept within float16's range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import fold, largest
from qrt.compiler.memory.views import View
from qrt.graph.extents import is_live

if TYPE_CHECKING:
    from qrt.compiler.lowering.products import Filters

# The fewest terms of a sum. Shorter ones do not repay the rounding of their inputs.
_FEWEST_TERMS = {Half.BFLOAT16: 32, Half.FLOAT16: 128}
_FEWEST_CHANNELS = 16

_EXPONENT_MASK = 0x7F800000  # of a float32
_LEAST_PEAK = 2.0**-60  # whose square, and its inverse, are still normal
_SCALED_PEAK = 8
"""Scaled factors lie below twice this, so 128 of their products stay within float16's range."""


def gains_from_half(half: Half, terms: int, channels: int, run: int) -> bool:
    """It ignores the pixels, so that all of a model's shapes share packed weights.

    Dot products take pairs. After an odd `run` of adjoining inputs, they could meet a NaN.
    """
    if is_live([terms, channels]):
        return False
    return run % 2 == 0 and terms >= _FEWEST_TERMS[half] and channels >= _FEWEST_CHANNELS


def takes_half(lower: Lowering, filters: Filters, terms: int, channels: int, run: int) -> bool:
    half, (arithmetic, weights, _) = lower.half, filters
    if not (half and isinstance(arithmetic, FloatArithmetic)):
        return False
    can_be_scaled = weights.is_constant and weights.size == terms * channels
    return (half is Half.BFLOAT16 or can_be_scaled) and gains_from_half(half, terms, channels, run)


def within_range(
    lower: Lowering,
    filters: Filters,
    x: View,
    samples: int,
    product: Callable[[Filters, View], View],
) -> View:
    """`product(filters, x)`. For float16, on factors that are scaled by powers of two.

    Each channel has a scale, and so has each place in the first `samples` axes of x.
    """
    if lower.half is not Half.FLOAT16:
        return product(filters, x)
    arithmetic, weights, bias = filters
    assert isinstance(arithmetic, FloatArithmetic)
    values = weights.values()
    peaks = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True)
    steps = np.maximum((peaks.view(I32) & _EXPONENT_MASK).view(F32), _LEAST_PEAK) / _SCALED_PEAK
    plain = FloatArithmetic(-math.inf, math.inf)
    scaled = filters._replace(arithmetic=plain, weights=View.of(values / steps), bias=None)
    inputs, input_steps = lower.once((_scaled, x, samples), lambda: _scaled(lower, x, samples))

    def restored(k: Kernel, sums: Value, input_step: Value, step: Value, bias: Value) -> Value:
        real = (sums * input_step).multiply_add(step, bias)
        return k.isa.clamp_floats(real, arithmetic.low, arithmetic.high)

    per_channel = View.of(steps.ravel()), bias or View.of(np.zeros(1, F32))
    return lower.map(restored, F32, product(scaled, inputs), input_steps, *per_channel)


def _scaled(lower: Lowering, x: View, samples: int) -> tuple[View, View]:
    """x in steps of a power of two for each sample, and those steps."""

    def step(k: Kernel, peak: Value) -> Value:
        return (peak.view(I32) & _EXPONENT_MASK).view(F32).maximum(_LEAST_PEAK) / _SCALED_PEAK

    rows = lower.streamable(lower.reshape(x, *x.shape[:samples], -1, 1))
    peaks = fold(lower, apply(lambda k, x: abs(x), F32, rows), largest, 0)
    shape = (*x.shape[:samples], *[1] * (len(x.shape) - samples))
    steps = lower.map(step, F32, peaks).regrouped(*shape)
    inverses = lower.map(lambda k, step: 1 / step, F32, steps)
    return lower.map(lambda k, x, inverse: x * inverse, F32, x, inverses), steps
