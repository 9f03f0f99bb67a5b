"""cker's Rescale and OutputStage on vectors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.cker.arithmetic.fixed_point import INT32_MAX, INT32_MIN, short_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding
from qrt.jit.ir.builder import F64, I16, I32, I64, Value
from qrt.jit.ir.kernel import Kernel
from qrt.jit.targets.portable import by_register, sign_offset

ANY_INT32 = 2**31


class Columns:
    """Puts per-channel numbers in the lanes of one register. These are the same for all lanes."""

    def __init__(self, k: Kernel) -> None:
        self.k = k

    def arrange(self, per_channel: np.ndarray) -> np.ndarray:
        """With the lanes on the last axis."""
        return np.full(self.k.isa.lanes, per_channel)

    def constants(self, arranged: np.ndarray) -> Value:
        return self.k.constant(arranged.flat[0], arranged.dtype, arranged.size)

    def __getitem__(self, per_channel: np.ndarray) -> Value:
        return self.constants(self.arrange(per_channel))


def round_half_away(x: Value) -> Value:
    """To a whole float. Adding the largest number below one half never crosses a step early."""
    almost_half = x.code.constant(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x.dtype)
    return (x + almost_half.apply("copysign", x)).apply("trunc")


def rescaler(
    columns: Columns, rescale: Rescale, bound: int = ANY_INT32, negatives_matter: bool = True
) -> Callable[[Value], Value]:
    """For one register's lanes of int32 or int64, no larger than `bound`. It gives int32."""
    if rescale.rounding is Rounding.FLOAT64:
        real = columns[rescale.real]
        return lambda x: (
            round_half_away(x.astype(F64) * real).clamp(INT32_MIN, INT32_MAX).astype(I32)
        )
    if rescale.rounding is Rounding.WIDE:
        exponent = 15 - rescale.shift
        factor, down = columns[short_multiplier(rescale.multiplier)], columns[exponent]
        half = columns[(1 << exponent) >> 1]
        return lambda x: ((x.astype(I64) * factor + half) >> down).astype(I32)
    multiplier, shift = columns.arrange(rescale.multiplier), columns.arrange(rescale.shift)
    double = columns.k.isa.rescaler(columns.constants, multiplier, shift, bound, negatives_matter)
    return lambda x: double(x.astype(I32))


def rescale(
    k: Kernel, by: Rescale, x: Value, bound: int = ANY_INT32, negatives_matter: bool = True
) -> Value:
    """By one factor, on a vector of any width."""
    return by_register(rescaler(Columns(k), by, bound, negatives_matter), k.isa.lanes, x)


def narrow(k: Kernel, x: Value, zero_point: int, low: int, high: int, dtype: np.dtype) -> Value:
    """Add a zero point to int32 values and clamp them. Bytes come out with the native sign."""
    if dtype.itemsize == 1:
        offset = sign_offset(dtype, k.isa.byte_type)
        packed = k.isa.saturate_to_bytes(x, zero_point + offset, k.isa.byte_type)
        return packed.clamp(low + offset, high + offset)
    inside = x.clamp(low - zero_point, high - zero_point) + zero_point
    return k.isa.saturate_to_words(inside) if dtype == I16 else inside.astype(dtype)


def saturate(k: Kernel, x: Value, dtype: np.dtype, zero_point: int = 0) -> Value:
    return narrow(k, x, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


def narrow_for(k: Kernel, stage: OutputStage, x: Value) -> Value:
    return narrow(k, x, stage.zero_point, stage.low, stage.high, stage.dtype)


def shows_negatives(stage: OutputStage) -> bool:
    return stage.low < stage.zero_point


def requantize(k: Kernel, stage: OutputStage, x: Value, bound: int = ANY_INT32) -> Value:
    return narrow_for(k, stage, rescale(k, stage.rescale, x, bound, shows_negatives(stage)))
