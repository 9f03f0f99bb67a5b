"""The output stage in core registers, where one addition both rounds and adds the zero point.

The double rounding ends in (halves + 1) >> 1. With the zero point, that is
(halves + 2 * zero_point + 1) >> 1, and Arm's ssat does the shift along with the clamp.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.requantize import Columns, shows_negatives
from qrt.compiler.ir.values import I8, Value
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import by_register, sign_offset

_LARGEST_SUM = 2**31 - 2**9  # which leaves room for twice a zero point


class HalvesRescale(NamedTuple):
    stage: OutputStage

    @classmethod
    def of(cls, isa: Isa, stage: OutputStage, bound: int) -> HalvesRescale | None:
        """For sums whose magnitude is at most `bound`."""
        rescale = stage.rescale
        is_usual = rescale.rounding is Rounding.DOUBLE and stage.dtype.itemsize == 1
        is_exact = isa.rescales_to_halves(rescale.multiplier, rescale.shift)
        return cls(stage) if is_usual and is_exact and bound <= _LARGEST_SUM else None

    def _stored(self, value: int) -> int:
        return value + sign_offset(self.stage.dtype, I8)

    def rescaler(self, columns: Columns) -> Callable[[Value], Value]:
        """From sums to results with their zero point, which `narrow` takes."""
        rescale, k = self.stage.rescale, columns.k
        multiplier, shift = columns.arrange(rescale.multiplier), columns.arrange(rescale.shift)
        signed = shows_negatives(self.stage)
        halves = k.isa.rescaler_to_halves(columns.constants, multiplier, shift, signed)
        addend = Loaded(2 * self._stored(self.stage.zero_point) + 1)
        return lambda sums: (halves(sums) + addend) >> 1

    def narrow(self, k: Kernel, results: Value) -> Value:
        low, high = self._stored(self.stage.low), self._stored(self.stage.high)
        bounds = (low, high) if (low, high) == (-128, 127) else (Loaded(low), Loaded(high))
        return by_register(lambda x: x.clamp(*bounds).astype(I8), k.isa.lanes, results)
