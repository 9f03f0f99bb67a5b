"""Dynamic-range quantization: float inputs become int8 during the run, to meet int8 weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away
from qrt.on_demand import dataclass

Axes = int | tuple[int, ...]
Range = tuple[np.ndarray, np.ndarray]
Floats = Any  # NumPy arrays, or the JIT's Values

INT8_MIN, INT8_MAX = -128, 127
INT8_SPAN = INT8_MAX - INT8_MIN

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT32_MAX = np.finfo(np.float32).max


@dataclass(frozen=True)
class RowQuantizer:
    """The formulas that quantize a row from its range, low <= 0 <= high, all in float32.

    NumPy and the JIT both evaluate them, each with its own `select` and `round`.
    """

    asymmetric: bool
    # Add the zero point after rounding instead of before, which moves ties, and take the range's
    # width in float32.
    zero_point_last: bool
    select: Callable[[Floats, Floats, Floats], Floats] = np.where
    round: Callable[[Floats], Floats] = round_half_away

    @property
    def lowest(self) -> int:
        return INT8_MIN if self.asymmetric else -INT8_MAX

    def scale(self, low: Floats, high: Floats) -> Floats:
        """NaN for a row with a NaN or an infinity, so that all its products are NaN too."""
        if self.asymmetric:
            scale = self._asymmetric_scale(low, high).astype(_FLOAT32)
        else:
            scale = self._magnitude(low, high) / INT8_MAX
        return self.select(scale > _FLOAT32_MAX, np.float32("nan"), scale)

    def inverse_scale(self, low: Floats, high: Floats) -> Floats:
        """Finite even for a row of subnormal numbers, whose zeros would otherwise become NaN."""
        if self.asymmetric:
            inverse = 1 / self.scale(low, high)
        else:
            inverse = INT8_MAX / self._magnitude(low, high)
        return self.select(inverse > _FLOAT32_MAX, _FLOAT32_MAX, inverse)

    def zero_point(self, low: Floats, high: Floats) -> Floats:
        if not self.asymmetric:
            return high * 0
        scale = self._asymmetric_scale(low, high)
        below, above = -low.astype(_FLOAT64) / scale, high.astype(_FLOAT64) / scale
        # Both ends give the same zero point but for rounding, and the shorter side has less.
        low_is_shorter = below - INT8_MIN < above + INT8_MAX
        exact = self.select(low_is_shorter, INT8_MIN + below, INT8_MAX - above)
        return self.round(exact).astype(_FLOAT32)

    def quantize(self, x: Floats, inverse_scale: Floats, zero_point: Floats) -> Floats:
        """Whole numbers, yet to be clamped between `lowest` and INT8_MAX."""
        if self.zero_point_last:
            return self.round(x * inverse_scale) + zero_point
        return self.round(x * inverse_scale + zero_point)

    def _magnitude(self, low: Floats, high: Floats) -> Floats:
        """The largest absolute value. A row of zeros gets the one whose scale is 1."""
        largest = self.select(high < -low, -low, high)
        return self.select(high <= low, np.float32(INT8_MAX), largest)

    def _asymmetric_scale(self, low: Floats, high: Floats) -> Floats:
        """In float64. A row of zeros gets 1."""
        if self.zero_point_last:
            width = (high - low).astype(_FLOAT64)
        else:
            width = high.astype(_FLOAT64) - low.astype(_FLOAT64)
        return self.select(high <= low, 1, width / INT8_SPAN)


def row_range(x: np.ndarray, axes: Axes = -1) -> Range:
    """The lowest and the highest value in each span of `axes`, widened to include 0."""
    return x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)


def quantize_rows(
    x: np.ndarray, asymmetric: bool, span: Range | None = None, *, zero_point_last: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """(levels, scales) in float32 with x ~ levels * scales. By default, `span` is each row's own.

    The levels are the int8 values less their zero point, so they lie within INT8_SPAN of 0.
    """
    quantizer = RowQuantizer(asymmetric, zero_point_last)
    low, high = span or row_range(x)
    zero_points = quantizer.zero_point(low, high)
    stored = quantizer.quantize(x, quantizer.inverse_scale(low, high), zero_points)
    return np.clip(stored, quantizer.lowest, INT8_MAX) - zero_points, quantizer.scale(low, high)
