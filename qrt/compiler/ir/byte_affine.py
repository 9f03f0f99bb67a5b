"""A weighted sum of two bytes, as long multiplication in base 256 by dot products of bytes.

On Arm, a product of int32 takes four times as long as a dot product, and its operands must be
widened first. Here each lane holds both operands twice, and meets one digit of their factors at a
time, from the lowest up. The shift after a digit drops only bits that the result's shift would.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.rescale import OutputStage
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.top_byte_rescale import BITS_BELOW_TOP_BYTE, narrow_top_bytes
from qrt.compiler.ir.values import I8, I32, Value, concatenate
from qrt.compiler.targets.portable import by_register, load_anew, sign_offset, with_sign

_DIGIT_BITS, _LOW_DIGITS = 8, 2
_LARGEST_START = 2**31 - 2**16  # which leaves room for the lowest digits' products


class ByteAffine(NamedTuple):
    """For an instruction set that `rescales_to_top_byte`."""

    stage: OutputStage
    digits: tuple[int, ...]  # a lane's four weights for each, as one int32
    start: int
    left_shift: int

    @classmethod
    def of(cls, a: int, b: int, c: int, shift: int, stage: OutputStage) -> ByteAffine | None:
        """For (i * a + j * b + c) >> shift, where i and j count from a byte's lowest value.

        The shift is at least 16. It gives None if the other numbers are too large.
        """
        start = c + 128 * (a + b) + (sign_offset(stage.dtype, I8) << shift)
        rest, weights = np.array([a, b], np.int64), []
        for _ in range(_LOW_DIGITS):
            digit = rest.astype(I8)
            weights += [*digit, 0, 0]
            rest = (rest - digit) >> _DIGIT_BITS
        weights += [*rest // 2, *(rest - rest // 2)]  # In two parts, the top digit has nine bits.
        if abs(start) > _LARGEST_START or not -128 <= min(weights) <= max(weights) <= 127:
            return None
        digits = tuple(np.array(weights, I8).view(I32).tolist())
        return cls(stage, digits, start, BITS_BELOW_TOP_BYTE + _DIGIT_BITS * _LOW_DIGITS - shift)

    def evaluate(self, k: Kernel, i: Value, j: Value) -> Value:
        """With the stage's clamp."""
        register = functools.partial(self._register, k)
        return by_register(register, k.isa.vector_bytes, with_sign(i, I8), with_sign(j, I8))

    def _register(self, k: Kernel, i: Value, j: Value) -> Value:
        isa, lanes, numbers = k.isa, k.isa.lanes, (*self.digits, self.start, self.left_shift)
        table = k.table_for(self, lambda: np.array(numbers, I32).repeat(lanes))
        *digits, start, left_shift = (table + at * lanes for at in range(len(numbers)))
        lowest, *higher = (digit.load(lanes).view(I8) for digit in digits)
        results = []
        for first in range(0, i.lanes, lanes):
            picks = np.add.outer(range(first, first + lanes), (0, i.lanes) * 2)
            operands = i.shuffle(picks.ravel().tolist(), j)
            total = isa.byte_dot.accumulate(load_anew(start, lanes), operands, lowest)
            for digit in higher:
                total = isa.byte_dot.accumulate(total >> _DIGIT_BITS, operands, digit)
            results.append(isa.saturating_shift_left(total, left_shift.load(lanes)))
        return narrow_top_bytes(k, self.stage, concatenate(results))
