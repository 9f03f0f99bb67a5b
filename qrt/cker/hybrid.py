"""Dynamic-range quantization: float inputs become int8 during the run, to meet int8 weights."""

from __future__ import annotations

import numpy as np

from qrt.cker.fixed_point import round_half_away

Axes = int | tuple[int, ...]


def quantize_rows(
    x: np.ndarray, asymmetric: bool, axes: Axes = -1
) -> tuple[np.ndarray, np.ndarray]:
    """(steps, scales) in float32 with x ~ steps * scales, and one scale for each span of `axes`.

    The steps are the int8 values less their zero point, so they lie within 255 of 0.
    """
    low = x.min(axes, keepdims=True, initial=0)
    high = x.max(axes, keepdims=True, initial=0)
    return (_quantize_asymmetric if asymmetric else _quantize_symmetric)(x, low, high)


def _quantize_symmetric(
    x: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    limit = np.float32(127)
    extent = np.where(low == high, limit, np.maximum(-low, high))
    return np.clip(round_half_away(x * (limit / extent)), -limit, limit), extent / limit


def _quantize_asymmetric(
    x: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    exact_scales = np.where(low == high, 1, (high.astype(np.float64) - low) / 255)
    zero_points = round_half_away(-128 - low / exact_scales).astype(np.float32)
    scales = exact_scales.astype(np.float32)
    stored = np.clip(round_half_away(zero_points + x * (np.float32(1) / scales)), -128, 127)
    return stored - zero_points, scales
