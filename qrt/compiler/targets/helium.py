"""Helium, the vector extension of a Cortex-M55: eight registers of 128 bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qrt.compiler.ir.values import BOOL, I16, I32, U8, Pointer, Value
from qrt.compiler.targets.inner_product import InnerProduct, signed
from qrt.compiler.targets.portable import Constants, by_register, settle_in_registers
from qrt.compiler.targets.scalar import Microcontroller


def _flags(like: Value, *flags: bool) -> list[Value]:
    """The operands by which one intrinsic stands for a family of instructions."""
    return [like.code.constant(int(flag), I32) for flag in flags]


def _vrshl(x: Value, counts: Value) -> Value:
    saturates, rounds, is_unsigned = False, True, False
    flags = _flags(x, saturates, rounds, is_unsigned)
    return x.code.call("llvm.arm.mve.vshl.vector.v4i32.v4i32", x, x, counts, *flags)


def _vmlava(total: Value, a: Value, b: Value) -> Value:
    """Add all the products of two registers' lanes to a core register."""
    is_unsigned = subtracts = exchanges = False
    flags = _flags(total, is_unsigned, subtracts, exchanges)
    return total.code.call(f"llvm.arm.mve.vmldava.{a.suffix}", total, *flags, total, a, b)


class _AcrossLanes(InnerProduct):
    """A shorter step widens as it loads, so a short depth needs no mask and little padding."""

    turn = 16
    copy_bytes = 16

    @property
    def steps(self) -> Sequence[int]:
        return (16, 8, 4) if self.input_bytes == 1 else (8, 4)

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        lane = np.dtype(f"i{Helium.vector_bytes // terms}")
        x = signed(inputs.load(terms)).astype(lane)
        for channel, total in enumerate(sums):
            sums[channel] = _vmlava(total, x, (weights + channel * terms).load(terms).astype(lane))


class Helium(Microcontroller):
    name = "helium"
    registers = 8
    compared_bytes = 16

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

    def inner_products(self, input_bytes: int) -> Sequence[InnerProduct]:
        return [_AcrossLanes(input_bytes)]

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

    def add_word_products(self, total: Value, a: Value, b: Value) -> Value:
        return _vmlava(total, a, b)

    def store_first(self, pointer: Pointer, value: Value, count: Value) -> None:
        value = value.astype(U8) if value.dtype == BOOL else value
        code, bits = value.code, 8 * self.vector_bytes // value.lanes
        mask = code.call(f"llvm.arm.mve.vctp{bits}", code.constant(0, BOOL, value.lanes), count)
        name = f"llvm.masked.store.{value.suffix}.p0"
        code.declare(name, "void", f"{value.type}, ptr, {mask.type}")
        address = str(pointer).replace("ptr", f"ptr {pointer.align}", 1)
        code.line(f"call void @{name}({value}, {address}, {mask})")

    def multiply_alternately(self, a: Value, b: Value) -> list[Value]:
        """vmullb and vmullt."""
        like, is_unsigned = a.code.constant(0, I32, self.lanes), False
        return [
            a.code.call("llvm.arm.mve.vmull.v4i32.v8i16", like, a, b, *_flags(a, is_unsigned, odd))
            for odd in (False, True)
        ]

    def saturate_alternately(self, even: Value, odd: Value) -> Value:
        """vqmovnb and vqmovnt."""
        words, from_unsigned, to_unsigned = even.view(I16), False, False
        for x, is_odd in (even, False), (odd, True):
            flags = _flags(x, to_unsigned, from_unsigned, is_odd)
            words = x.code.call("llvm.arm.mve.vqmovn.v8i16.v4i32", words, words, x, *flags)
        return words

    def settle(self, values: Sequence[Value]) -> None:
        """As integers, since the core may have no float instructions."""
        settle_in_registers("w", [value.view(I32) for value in values])
