"""The output stage that integer kernels share: rescale, add the zero point, clamp."""

from __future__ import annotations

import enum

import numpy as np
from numpy.typing import ArrayLike

from qrt.cker.arithmetic import fixed_point
from qrt.on_demand import dataclass


class Rounding(enum.Enum):
    DOUBLE = "a rounding high multiply, then a right shift with ties away from zero"
    WIDE = "a 64-bit product with a 16-bit multiplier, with ties upwards"
    FLOAT64 = "a float64 product, with ties away from zero"


@dataclass(frozen=True, eq=False)
class Rescale:
    """Multiplies integers by a real factor: a scalar, or one for each entry of the last axis."""

    real: np.ndarray
    multiplier: np.ndarray
    shift: np.ndarray
    rounding: Rounding = Rounding.DOUBLE

    @classmethod
    def by(cls, real: ArrayLike, rounding: Rounding = Rounding.DOUBLE) -> Rescale:
        real = np.asarray(real, np.float64)
        multiplier, shift = fixed_point.quantize_multiplier(real)
        # Real models have dead tensors with scales near zero, and so factors past 2^31. The
        # reference kernels then shift as x86 does, by the lowest five or six bits of the count.
        if rounding is Rounding.DOUBLE:
            shift = np.where(shift > 31, shift % 32, shift)
        elif rounding is Rounding.WIDE:
            shift = np.asarray(15 - (15 - shift) % 64)
        return cls(real, multiplier, shift, rounding)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        if self.rounding is Rounding.FLOAT64:
            rounded = fixed_point.round_half_away(np.multiply(x, self.real, dtype=np.float64))
            return fixed_point.saturate(rounded, np.int32).astype(np.int64)
        if self.rounding is Rounding.WIDE:
            return fixed_point.multiply_int64_by_quantized_multiplier(
                x, self.multiplier, self.shift
            )
        return fixed_point.multiply_by_quantized_multiplier(x, self.multiplier, self.shift)


@dataclass(frozen=True, eq=False)
class OutputStage:
    """Takes accumulators to a quantized tensor. The bounds include any fused activation."""

    rescale: Rescale
    zero_point: int
    low: int
    high: int
    dtype: np.dtype

    def __call__(self, accumulators: ArrayLike) -> np.ndarray:
        steps = np.asarray(self.rescale(accumulators))
        steps += self.zero_point
        return steps.clip(self.low, self.high, out=steps).astype(self.dtype)
