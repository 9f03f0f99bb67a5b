"""cker's double rounding to a byte, as two float32 multiply-adds that round toward zero.

For x >= 0, both roundings together give the level floor(x * scale + offset). The offset is a half,
plus the first rounding's 2^-(right + 1) where there is a right shift. The scale has the 31 bits of
the multiplier. That is too many for a float32, so it is split at a grid:

    floor(x * coarse + (x * fine + offset))

The inner result is rounded down to a step that is no larger than the grid's. The outer product and
every integer are multiples of that step, so the bits that are lost could not have reached the next
integer. Rounding the outer sum down keeps its floor too. So the result is exact for every x that
does not saturate, and monotonic beyond. A negative x is the mirror image, except at a tie.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir.requantize import Columns, shows_negatives
from qrt.compiler.ir.values import F32, I32, I64, Value

# `fine` has 10 + right bits, and an x that does not saturate is at most 2^(9 + right). So both are
# exact in float32, and the inner result is below 8, where a float32's step is 2^-21 or less.
_GRID, _MOST_RIGHT_SHIFT = 2.0**-21, 14
_LEVELS = np.arange(1, 256)
_SIGN_BIT = -(2**31)


class FloatRescale(NamedTuple):
    """Each array has a float32 for each channel."""

    coarse: np.ndarray
    fine: np.ndarray
    offset: np.ndarray
    is_signed: bool

    @classmethod
    def of(cls, stage: OutputStage, lowest: np.ndarray, highest: np.ndarray) -> FloatRescale | None:
        """For sums from `lowest` to `highest` in each channel. None unless it is exact for all.

        An array that is shorter than another repeats.
        """
        rescale, is_signed = stage.rescale, shows_negatives(stage)
        is_to_bytes = stage.dtype.itemsize == 1 and stage.zero_point <= stage.high
        if not is_to_bytes or rescale.rounding is not Rounding.DOUBLE or rescale.shift.max() > 0:
            return None
        channels = math.lcm(lowest.size, rescale.multiplier.size)
        multiplier, right, *ends = (
            np.resize(x.astype(I64), channels)
            for x in (rescale.multiplier, -rescale.shift, lowest, highest)
        )
        levels = multiply_by_quantized_multiplier(np.array(ends), multiplier, -right)
        least, most = levels.clip(stage.low - stage.zero_point, stage.high - stage.zero_point)
        # Trained models have dead channels, whose tiny scales leave them with only one level.
        is_constant = least == most
        multiplier, right = np.where(is_constant, 0, multiplier), np.where(is_constant, 0, right)
        if right.max() > _MOST_RIGHT_SHIFT or multiplier.min() < 0:
            return None
        # In units of 2^-(31 + right): the halves that the first and the second rounding add.
        halves = 2**30 + np.where(right > 0, 2**30 << right, 0)
        if is_signed and _has_ties(multiplier, right, halves):
            return None
        unit = 2.0 ** -(31 + right)
        coarse, fine = np.divmod(multiplier * unit, _GRID)
        # A constant level gets its sign back from the sum, as any offset does.
        offset = halves * unit + np.where(is_constant, abs(least), 0)
        return cls((coarse * _GRID).astype(F32), fine.astype(F32), offset.astype(F32), is_signed)

    def rescaler(self, columns: Columns) -> Callable[[Value], Value]:
        """Its code must run within `Isa.rounding_toward_zero`. Results need the stage's clamp."""
        coarse, fine, offset = columns[self.coarse], columns[self.fine], columns[self.offset]

        def rescale(sums: Value) -> Value:
            x = sums.astype(F32)
            addend = (offset.view(I32) | sums & _SIGN_BIT).view(F32) if self.is_signed else offset
            return x.apply("fma", coarse, x.apply("fma", fine, addend)).astype(I32)

        return rescale


def _has_ties(multiplier: np.ndarray, right: np.ndarray, halves: np.ndarray) -> bool:
    """Whether some x lands exactly on a level. The first rounding takes such a tie upwards."""
    products = (_LEVELS << (31 + right[:, None])) - halves[:, None]
    is_reached = products % np.maximum(multiplier, 1)[:, None] == 0
    return bool(is_reached[multiplier > 0].any())
