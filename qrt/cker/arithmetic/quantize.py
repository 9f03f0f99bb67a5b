"""Between real numbers and the integers that stand for them."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.cker.bands import banded
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class QuantizeParams:
    """real = scale * (stored - zero_point). Per channel, both are arrays that broadcast."""

    scale: np.float32 | np.ndarray
    zero_point: int | np.ndarray
    low: int
    high: int
    dtype: np.dtype

    @classmethod
    def over(cls, dtype: np.dtype | type, scale: float, zero_point: int) -> QuantizeParams:
        """One scale, over the whole range of a type."""
        limits = np.iinfo(dtype)
        return cls(np.float32(scale), zero_point, limits.min, limits.max, np.dtype(dtype))


def store(params: QuantizeParams, steps: np.ndarray) -> np.ndarray:
    """Steps from zero, rounded with ties away. They saturate, and NaN becomes the lowest value."""
    zero_point = np.asarray(params.zero_point, steps.dtype)
    within = np.fmin(np.fmax(steps, params.low - zero_point), params.high - zero_point)
    return (round_half_away(within) + zero_point).astype(params.dtype)


def quantize(params: QuantizeParams, x: np.ndarray) -> np.ndarray:
    return store(params, x / params.scale)


def dequantize(params: QuantizeParams, x: np.ndarray) -> np.ndarray:
    return (x.astype(np.float32) - np.asarray(params.zero_point, np.float32)) * params.scale


@dataclass(frozen=True, eq=False)
class RequantizeParams:
    zero_point: int
    output: OutputStage


@banded
def requantize(params: RequantizeParams, x: np.ndarray) -> np.ndarray:
    return params.output(x.astype(np.int64) - params.zero_point)


@dataclass(frozen=True, eq=False)
class FakeQuantParams:
    low: np.float32
    high: np.float32
    scale: np.float32

    @classmethod
    def nudged(cls, low: float, high: float, steps: int) -> FakeQuantParams:
        """The range, moved so that zero falls on a step."""
        last = np.float32(steps)
        scale = (np.float32(high) - np.float32(low)) / last
        zero_point = round_half_away(np.clip(-np.float32(low) / scale, np.float32(0), last))
        return cls(np.float32(-zero_point * scale), np.float32((last - zero_point) * scale), scale)


def fake_quant(params: FakeQuantParams, x: np.ndarray) -> np.ndarray:
    above_low = np.clip(x, params.low, params.high) - params.low
    steps = round_half_away(above_low * (np.float32(1) / params.scale))
    return steps * params.scale + params.low
