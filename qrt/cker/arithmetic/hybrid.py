"""Dynamic-range quantization: float inputs become int8 during the run, to meet int8 weights."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away

Axes = int | tuple[int, ...]


def quantize_rows(
    x: np.ndarray, asymmetric: bool, axes: Axes = -1, *, zero_point_last: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """(steps, scales) in float32 with x ~ steps * scales, and one scale for each span of `axes`.

    The steps are the int8 values less their zero point, so they lie within 255 of 0.
    `zero_point_last` adds that after rounding instead of before, which moves ties, and takes the
    span's width in float32.
    """
    low = x.min(axes, keepdims=True, initial=0)
    high = x.max(axes, keepdims=True, initial=0)
    if not asymmetric:
        limit = np.float32(127)
        extent = np.where(low == high, limit, np.maximum(-low, high))
        return np.clip(round_half_away(x * (limit / extent)), -limit, limit), extent / limit

    width = np.subtract(high, low, dtype=np.float32 if zero_point_last else np.float64)
    exact_scales = np.where(low == high, 1, width.astype(np.float64) / 255)
    below, above = -low / exact_scales, high / exact_scales
    # Both ends give the same zero point but for rounding, and the shorter side has less of that.
    zero_points = np.where(128 + below < 127 + above, below - 128, 127 - above)
    zero_points = round_half_away(zero_points).astype(np.float32)
    scales = exact_scales.astype(np.float32)
    steps = x * (np.float32(1) / scales)
    if zero_point_last:
        stored = round_half_away(steps) + zero_points
    else:
        stored = round_half_away(steps + zero_points)
    return np.clip(stored, -128, 127) - zero_points, scales
