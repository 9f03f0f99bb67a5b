"""The output stage in core registers, where one addition both rounds and adds the zero point.

The double rounding ends in (halves + 1) >> 1. With the zero point, that is
(halves + 2 * zero_point + 1) >> 1, and Arm's ssat does the shift along with the clamp.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.requantize import Columns, shows_negatives
from qrt.compiler.ir.values import I8, Value
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import by_register, sign_offset

_LARGEST_SUM = 2**31 - 2**9  # which leaves room for twice a zero point


class HalvesRescale(NamedTuple):
    stage: OutputStage
    addend: int
    bounds: tuple[int, int]  # as int8, which these cores store

    @classmethod
    def of(cls, isa: Isa, stage: OutputStage, bound: int) -> HalvesRescale | None:
        """For sums whose magnitude is at most `bound`."""
        rescale, offset = stage.rescale, sign_offset(stage.dtype, I8)
        is_usual = rescale.rounding is Rounding.DOUBLE and stage.dtype.itemsize == 1
        is_exact = isa.rescales_to_halves(rescale.multiplier, rescale.shift)
        if not (is_usual and is_exact and bound <= _LARGEST_SUM):
            return None
        low, high = stage.low + offset, stage.high + offset
        # ssat needs its bounds in the code.
        bounds = (low, high) if (low, high) == (-128, 127) else (Loaded(low), Loaded(high))
        return cls(stage, Loaded(2 * (stage.zero_point + offset) + 1), bounds)

    def rescaler(self, columns: Columns) -> Callable[[Value], Value]:
        """From sums to results with their zero point, which `narrow` takes."""
        rescale, signed = self.stage.rescale, shows_negatives(self.stage)
        multiplier, shift = columns.arrange(rescale.multiplier), columns.arrange(rescale.shift)
        halves = columns.k.isa.rescaler_to_halves(columns.constants, multiplier, shift, signed)
        return lambda sums: (halves(sums) + self.addend) >> 1

    def narrow(self, results: Value) -> Value:
        return by_register(lambda x: x.clamp(*self.bounds).astype(I8), 1, results)
