"""cker's double rounding to a byte, as a fixed-point multiply-add and a saturating shift.

The multiply-add is the first rounding. Its addend holds the second rounding's half and the zero
point. A left shift then brings the level into the top byte, and saturates just where int8 would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.requantize import Columns, shows_negatives
from qrt.compiler.ir.values import I8, I32, I64, Value
from qrt.compiler.targets.portable import sign_offset

BITS_BELOW_TOP_BYTE = 24


class TopByteRescale(NamedTuple):
    """Each array has an int32 for each channel."""

    stage: OutputStage
    multiplier: np.ndarray
    addend: np.ndarray
    left_shift: np.ndarray

    @classmethod
    def of(
        cls, stage: OutputStage, sum_range: Callable[[], tuple[np.ndarray, np.ndarray]]
    ) -> TopByteRescale | None:
        """None unless it is exact for each channel's lowest to highest sum."""
        rescale = stage.rescale
        if stage.dtype.itemsize > 1 or rescale.rounding is not Rounding.DOUBLE:
            return None
        multiplier, right = rescale.multiplier.astype(I64), -rescale.shift.astype(I64)
        if multiplier.min() < 0 or right[multiplier > 0].min(initial=1) < 1:
            return None
        level, is_constant = np.zeros(1, I64), multiplier == 0
        if right.max() > BITS_BELOW_TOP_BYTE:
            # Trained models have dead channels, whose tiny scales leave them with only one level.
            ends = sum_range()
            channels = math.lcm(ends[0].size, multiplier.size)
            multiplier, right, *sums = (np.resize(x, channels) for x in (multiplier, right, *ends))
            least, most = multiply_by_quantized_multiplier(np.array(sums), multiplier, -right)
            is_constant = least == most
            level = np.where(is_constant, least, 0)
        multiplier, right = np.where(is_constant, 0, multiplier), np.where(is_constant, 1, right)
        if right.max() > BITS_BELOW_TOP_BYTE:
            return None
        start = (level + stage.zero_point + sign_offset(stage.dtype, I8)).clip(-128, 127)
        addend = (start << right) + (1 << right - 1)
        return cls(
            stage, *(x.astype(I32) for x in (multiplier, addend, BITS_BELOW_TOP_BYTE - right))
        )

    def rescaler(self, columns: Columns) -> Callable[[Value], Value]:
        """Its results are for `narrow_top_bytes`."""
        isa, addends = columns.k.isa, columns.copies(self.addend)
        multiplier, left_shift = columns[self.multiplier], columns[self.left_shift]

        def rescale(sums: Value) -> Value:
            addend = addends()
            if shows_negatives(self.stage):  # One less makes their ties go away from zero.
                addend += sums >> 31
            high = isa.multiply_add_high(sums, multiplier, addend)
            return isa.saturating_shift_left(high, left_shift)

        return rescale


def narrow_top_bytes(k: Kernel, stage: OutputStage, results: Value) -> Value:
    offset = sign_offset(stage.dtype, I8)
    return k.isa.top_bytes(results).clamp(stage.low + offset, stage.high + offset)
