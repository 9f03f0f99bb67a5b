"""A 32-bit core with no vectors, such as a Cortex-M0+ or a small RISC-V."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qrt.compiler.ir.values import I8, I16, I32, I64, Pointer, Value
from qrt.compiler.targets.cost_model import CORTEX_M4
from qrt.compiler.targets.inner_product import InnerProduct
from qrt.compiler.targets.portable import Constants, Dot, Portable, settle_in_registers

_LEAST_NORMAL_MULTIPLIER = 2**30
_SHIFT_TO_ZERO = 32


def _multiply_add(total: Value, x: Value, weights: Value) -> Value:
    return total + x.astype(I32) * weights.astype(I32)


class Microcontroller(Portable):
    """What the instruction sets of all small cores have in common."""

    prefers_size = True
    alignment = 8  # of C's widest types. Helium's loads need no more than their elements do.
    slack_bytes = 64  # four of Helium's registers, as the JIT's is four of its widest
    byte_type = I8
    costs = CORTEX_M4
    compared_bytes = 1  # that `larger_bytes` takes at once

    byte_dot = Dot(1, I8, I8, _multiply_add, temporaries=1)
    word_dot = Dot(1, I16, I16, _multiply_add, temporaries=1)

    def shift_counts(self, constants: Constants, counts: np.ndarray) -> Value:
        """A table of channels has one byte for each."""
        is_table = counts.ndim > 1
        return constants(counts.astype(I8 if is_table else I32)).astype(I32)

    def narrow_to_bytes(self, x: Value, offset: int, low: int, high: int) -> Value:
        """In 32 bits, since it is the store that narrows."""
        return (x.clamp(low - offset, high - offset) + offset).astype(self.byte_type)

    def store_first(self, pointer: Pointer, value: Value, count: Value) -> None:
        """Store up to `count` lanes, which is at least one."""
        raise NotImplementedError

    def multiply_alternately(self, a: Value, b: Value) -> list[Value]:
        """Of two vectors of int16, the int32 products of the even lanes and of the odd ones."""
        raise NotImplementedError

    def saturate_alternately(self, even: Value, odd: Value) -> Value:
        """Pack two vectors of int32 into those lanes of one of int16."""
        raise NotImplementedError

    def larger_bytes(self, a: Value, b: Value) -> Value:
        """Of up to `compared_bytes` lanes of int8."""
        return a.maximum(b)


class Scalar(Microcontroller):
    name = "scalar"
    vector_bytes = 4
    registers = 12

    def inner_products(self, input_bytes: int) -> Sequence[InnerProduct]:
        return [InnerProduct(input_bytes)]

    @staticmethod
    def rescales_to_halves(multiplier: np.ndarray, shift: np.ndarray) -> bool:
        """It takes every factor from 0 up to 1/2."""
        is_usual = (multiplier >= _LEAST_NORMAL_MULTIPLIER) & (shift < 0)
        return bool((is_usual | (multiplier == 0)).all())

    def rescaler_to_halves(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        """The first rounding is the rounded high word of x times twice the multiplier.

        As a signed word, that factor is 2^32 too small. Adding x makes up for it, in one smmlar.
        """
        is_zero = multiplier == 0
        twice = constants((2 * np.where(is_zero, _LEAST_NORMAL_MULTIPLIER, multiplier)).astype(I32))
        right = self.shift_counts(constants, np.where(is_zero, _SHIFT_TO_ZERO, -shift) - 1)

        def rescale(x: Value) -> Value:
            high = ((x.astype(I64) * twice.astype(I64) + 2**31) >> 32).astype(I32) + x
            if negatives_matter:  # One less makes their ties go away from zero.
                high += high >> 31
            return high >> right

        return rescale

    def rescaler(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        bound: int,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        if self.rescales_to_halves(multiplier, shift):
            halves = self.rescaler_to_halves(constants, multiplier, shift, negatives_matter)
            return lambda x: (halves(x) + 1) >> 1
        factor = constants(multiplier.astype(I32))
        left, right = (self.shift_counts(constants, np.maximum(n, 0)) for n in (shift, -shift))
        rounds = right.minimum(1)  # A shift of zero does not.

        def rescale(x: Value) -> Value:
            high = (((x << left).astype(I64) * factor.astype(I64) + 2**30) >> 31).astype(I32)
            return (((high - ((high >> 31) & rounds)) >> (right - rounds)) + rounds) >> rounds

        return rescale

    def store_first(self, pointer: Pointer, value: Value, count: Value) -> None:
        pointer.store(value)

    def settle(self, values: Sequence[Value]) -> None:
        """Floats have registers of their own, or else are passed to the compiler's helpers."""
        if integers := [value for value in values if value.dtype == I32]:
            settle_in_registers("r", integers)
