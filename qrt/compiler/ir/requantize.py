"""Requantization on vectors: cker's Rescale, then its OutputStage's zero point and clamp."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.cker.arithmetic.fixed_point import INT32_MAX, INT32_MIN, short_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import F64, I16, I32, I64, Value
from qrt.compiler.targets.portable import by_register, sign_offset, with_half_added

ANY_INT32 = 2**31
"""The bound on an accumulator's magnitude when nothing tighter is known."""

_SHORT_MULTIPLIER_BITS = 15  # the fraction bits of cker's `short_multiplier`
_HIGH_WORD_SHIFT = 16  # by which a high word is shifted, if the factor was moved up as far


class Columns:
    """Turns parameters that may differ by output channel into the lanes of one register.

    This base class is the per-tensor case, where every lane gets the same constant. The product
    kernels subclass it to load the parameters of the channels that a tile is at.
    """

    def __init__(self, k: Kernel) -> None:
        self.k = k

    def arrange(self, per_channel: np.ndarray) -> np.ndarray:
        """The parameters, with one register's lanes on the last axis."""
        return np.full(self.k.isa.lanes, per_channel)

    def constants(self, arranged: np.ndarray) -> Value:
        """A register of parameters that `arrange` has laid out."""
        number = Loaded(arranged.flat[0]) if arranged.dtype.kind == "i" else arranged.flat[0]
        return self.k.constant(number, arranged.dtype, arranged.size)

    def __getitem__(self, per_channel: np.ndarray) -> Value:
        return self.constants(self.arrange(per_channel))

    def copies(self, per_channel: np.ndarray) -> Callable[[], Value]:
        """Each call gives the parameters for an instruction that overwrites them."""
        register = self[per_channel]
        return lambda: register


def round_half_away(x: Value) -> Value:
    """C's round()."""
    return with_half_added(x).apply("trunc")


def rescaler(
    columns: Columns, rescale: Rescale, bound: int = ANY_INT32, negatives_matter: bool = True
) -> Callable[[Value], Value]:
    """A function that rescales one register's lanes of int32 or int64, and gives int32.

    The inputs' magnitudes must not exceed `bound`. Unless `negatives_matter`, a negative result
    may come out as any value up to zero. Both allow shorter code.
    """
    if rescale.rounding is Rounding.FLOAT64:
        return _float64_rescaler(columns, rescale, bound)
    if rescale.rounding is Rounding.WIDE:
        return _wide_rescaler(columns, rescale, bound)
    multiplier, shift = columns.arrange(rescale.multiplier), columns.arrange(rescale.shift)
    isa = columns.k.isa
    double_rounding = isa.rescaler(columns.constants, multiplier, shift, bound, negatives_matter)
    return lambda x: double_rounding(x.astype(I32))


def _float64_rescaler(columns: Columns, rescale: Rescale, bound: int) -> Callable[[Value], Value]:
    real = columns[rescale.real]
    always_fits = bound < ANY_INT32 and np.abs(rescale.real).max() <= 1

    def rescale_lanes(x: Value) -> Value:
        moved = with_half_added(x.astype(F64) * real)  # The conversion truncates.
        return (moved if always_fits else moved.clamp(INT32_MIN, INT32_MAX)).astype(I32)

    return rescale_lanes


def _wide_rescaler(columns: Columns, rescale: Rescale, bound: int) -> Callable[[Value], Value]:
    """(x * factor + half) >> exponent. Where size comes first, it stores no half."""
    factor, exponent = short_multiplier(rescale.multiplier), _SHORT_MULTIPLIER_BITS - rescale.shift
    isa = columns.k.isa
    if isa.prefers_size and bound < ANY_INT32 and exponent.min() > _HIGH_WORD_SHIFT:
        return _high_word_rescaler(columns, factor, exponent)
    if isa.prefers_size:
        factors = columns[factor.astype(I32)].astype(I64)
        right = isa.shift_counts(columns.constants, columns.arrange(exponent)).astype(I64)
        half = (1 << right) >> 1
    else:
        factors, right, half = columns[factor], columns[exponent], columns[(1 << exponent) >> 1]
    return lambda x: ((x.astype(I64) * factors + half) >> right).astype(I32)


def _high_word_rescaler(
    columns: Columns, factor: np.ndarray, exponent: np.ndarray
) -> Callable[[Value], Value]:
    """For int32. With the factor at the top of its word, the product's low word does not matter."""
    factors = columns[(factor << _HIGH_WORD_SHIFT).astype(I32)]
    to_halves = np.minimum(exponent - _HIGH_WORD_SHIFT - 1, 31)
    right = columns.k.isa.shift_counts(columns.constants, columns.arrange(to_halves))

    def rescale(x: Value) -> Value:
        high = ((x.astype(I64) * factors.astype(I64)) >> 32).astype(I32)
        return ((high >> right) + 1) >> 1

    return rescale


def rescale(
    k: Kernel, by: Rescale, x: Value, bound: int = ANY_INT32, negatives_matter: bool = True
) -> Value:
    """Rescale a vector of any width by one per-tensor factor."""
    return by_register(rescaler(Columns(k), by, bound, negatives_matter), k.isa.lanes, x)


def narrow(k: Kernel, x: Value, zero_point: int, low: int, high: int, dtype: np.dtype) -> Value:
    """Add a zero point to int32 values, clamp them, and pack them. Bytes get the target's sign."""
    if dtype.itemsize == 1:
        offset = sign_offset(dtype, k.isa.byte_type)
        return k.isa.narrow_to_bytes(x, *(Loaded(n + offset) for n in (zero_point, low, high)))
    inside = x.clamp(low - zero_point, high - zero_point) + zero_point
    return k.isa.saturate_to_words(inside) if dtype == I16 else inside.astype(dtype)


def saturate(k: Kernel, x: Value, dtype: np.dtype, zero_point: int = 0) -> Value:
    """`narrow` to the whole range of a type."""
    return narrow(k, x, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


def narrow_for(k: Kernel, stage: OutputStage, x: Value) -> Value:
    return narrow(k, x, stage.zero_point, stage.low, stage.high, stage.dtype)


def shows_negatives(stage: OutputStage) -> bool:
    """Whether a negative rescaled value survives the clamp. After a fused ReLU, none does."""
    return stage.low < stage.zero_point


def requantize(k: Kernel, stage: OutputStage, x: Value, bound: int = ANY_INT32) -> Value:
    return narrow_for(k, stage, rescale(k, stage.rescale, x, bound, shows_negatives(stage)))
