"""Normalizations by a norm or by moments, and rotary position embedding."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier, saturate
from qrt.cker.arithmetic.fixed_point_math import inverse_sqrt_multiplier
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize, quantize
from qrt.on_demand import dataclass

L2_EPSILON = 1e-6  # the smallest norm that a row is divided by
L2_OUTPUT_BITS = 7  # the fraction bits of an 8-bit result


@dataclass(frozen=True, eq=False)
class L2Params:
    source: QuantizeParams
    target: QuantizeParams


@dataclass(frozen=True, eq=False)
class NormParams:
    epsilon: float
    channel_axis: int = -1
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True, eq=False)
class RopeParams:
    interleaved: bool  # pairs are neighbours (GPT-J), not half a row apart (GPT-NeoX)


def l2_normalize(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.sqrt(np.square(x).sum(-1, keepdims=True)), np.float32(L2_EPSILON))


def fixed_point_l2_normalize(params: L2Params, x: np.ndarray) -> np.ndarray:
    """For bytes. The output's scale is 1/128."""
    centred = x.astype(np.int64) - params.source.zero_point
    multiplier, shift = inverse_sqrt_multiplier(np.square(centred).sum(-1, keepdims=True))
    early = l2_shift_before_rounding(x.dtype)
    shift = shift + L2_OUTPUT_BITS - early
    scaled = multiply_by_quantized_multiplier(centred << early, multiplier, shift)
    return saturate(scaled + params.target.zero_point, x.dtype)


def l2_shift_before_rounding(dtype: np.dtype) -> int:
    """The reference multiplies by 128 before rounding for uint8, and within the shift for int8."""
    return L2_OUTPUT_BITS if dtype == np.uint8 else 0


def int16_l2_normalize(params: L2Params, x: np.ndarray) -> np.ndarray:
    return quantize(params.target, l2_normalize(dequantize(params.source, x)))


def _over_root_mean_square(x: np.ndarray, axes: tuple[int, ...], epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon) if x.size else x


def rms_norm(params: NormParams, x: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    normal = _over_root_mean_square(x.astype(np.float64), (-1,), params.epsilon)
    return (normal * gamma.ravel()).astype(x.dtype)


def instance_norm(
    params: NormParams, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Each channel of each sample gets mean beta and standard deviation gamma."""
    wide = np.moveaxis(x, params.channel_axis, -1).astype(np.float64)
    spatial = tuple(range(1, x.ndim - 1))
    centred = wide - wide.mean(spatial, keepdims=True) if x.size else wide
    normal = _over_root_mean_square(centred, spatial, params.epsilon)
    result = np.clip(normal * gamma.ravel() + beta.ravel(), params.low, params.high)
    return np.moveaxis(result, -1, params.channel_axis).astype(x.dtype)


def rope(params: RopeParams, x: np.ndarray, sin: np.ndarray, cos: np.ndarray) -> np.ndarray:
    """Turns pairs of values in the last axis. The tables have an entry for each value."""
    half = x.shape[-1] // 2
    first = np.s_[..., 0::2] if params.interleaved else np.s_[..., :half]
    second = np.s_[..., 1::2] if params.interleaved else np.s_[..., half:]
    quarter_turn = np.empty_like(x)
    quarter_turn[first], quarter_turn[second] = -x[second], x[first]
    return x * cos + quarter_turn * sin
