"""Helium, the vector extension of a Cortex-M55: eight registers of 128 bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.compiler.ir.values import I32, Pointer, Value
from qrt.compiler.targets.portable import Constants, by_register
from qrt.compiler.targets.scalar import Microcontroller


def _flags(like: Value, *flags: bool) -> list[Value]:
    """The operands by which one intrinsic stands for a family of instructions."""
    return [like.code.constant(int(flag), I32) for flag in flags]


def _vrshl(x: Value, counts: Value) -> Value:
    saturates, rounds, is_unsigned = False, True, False
    flags = _flags(x, saturates, rounds, is_unsigned)
    return x.code.call("llvm.arm.mve.vshl.vector.v4i32.v4i32", x, x, counts, *flags)


class Helium(Microcontroller):
    name = "helium"
    registers = 8

    def gather(self, table: Pointer, indices: Value) -> Value:
        """One load that takes a register of offsets, and widens what it finds."""
        if table.dtype.itemsize > I32.itemsize or indices.lanes < self.lanes:
            return super().gather(table, indices)
        code, size = table.code, table.dtype.itemsize
        name = "llvm.arm.mve.vldr.gather.offset.v4i32.p0.v4i32"
        code.declare(name, "<4 x i32>", "ptr, <4 x i32>, i32, i32, i32")
        form = f"i32 {8 * size}, i32 {size.bit_length() - 1}, i32 1"  # bits, shift, is unsigned

        def load(offsets: Value) -> Value:
            return code.value(f"call <4 x i32> @{name}({table}, {offsets}, {form})", I32, 4)

        found = by_register(load, self.lanes, indices.astype(I32))
        return found.astype(np.dtype(f"u{size}")).view(table.dtype)

    def rescaler(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        bound: int,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        """vqrdmulh is the first rounding, and vrshl by a negative count is the second."""
        shift = np.where(multiplier == 0, -1, shift)  # Any will do, and this is the shortest.
        factor = constants(multiplier.astype(I32))
        minus_right = self.shift_counts(constants, np.minimum(shift, 0))
        left = self.shift_counts(constants, np.maximum(shift, 0)) if shift.max() > 0 else None

        def rescale(x: Value) -> Value:
            scaled = x if left is None else x << left
            high = x.code.call("llvm.arm.mve.vqrdmulh.v4i32", x, scaled, factor)
            if negatives_matter:  # One less makes their ties go away from zero, if they shift.
                high += (high if shift.max() < 0 else high & minus_right) >> 31
            return _vrshl(high, minus_right)

        return rescale
