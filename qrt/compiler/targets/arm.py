"""64-bit Arm NEON: alone, and with the dot product, matrix products of bytes and bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import (
    BFLOAT,
    F16,
    F32,
    HALF,
    I8,
    I16,
    I32,
    I64,
    U8,
    Pointer,
    Value,
    concatenate,
)
from qrt.compiler.targets.cost_model import CORTEX_A72, CORTEX_A76
from qrt.compiler.targets.portable import (
    Constants,
    Dot,
    Portable,
    by_register,
    pinned_in_register,
    settle_in_registers,
)

_FULL_SYSTEM = 15  # the only option that `isb` has
_FLOAT16_TERMS = 128  # Longer sums in float16 would be less accurate than bfloat16's products.


def _neon(instruction: str, like: Value, *operands: Value) -> Value:
    """An intrinsic whose result has the type of `like`."""
    return like.code.call(f"llvm.aarch64.neon.{instruction}.{like.suffix}", like, *operands)


def _pinned(value: Value) -> Value:
    return pinned_in_register("w", value)


class _DotInHalves(Dot):
    """No instruction multiplies bytes by element, so each half's inputs take a dup."""

    def broadcast(self, inputs: Value, number: int, lanes: int) -> Value:
        """Two registers. Unless the second is pinned, LLVM narrows it, and smlal2 is lost."""
        pairs = inputs.view(I16)
        low, high = (pairs.shuffle([2 * number + half] * 8).view(I8) for half in (0, 1))
        return concatenate([low, _pinned(high)])


class Neon(Portable):
    name = "neon"
    registers = 32
    map_registers = 4
    byte_type = I8
    converts_halves = True
    copies_cost_arithmetic = True
    transposes_neighbours = True
    costs = CORTEX_A72

    float_dot = replace(Portable.float_dot, by_element=True)

    @functools.cached_property
    def word_dot(self) -> Dot:
        """LLVM fuses the smull and the add into smlal."""

        def smlal(total: Value, x: Value, weights: Value) -> Value:
            return total + self._shared("smull", total, weights, x)

        return Dot(1, I16, I16, smlal, by_element=True)

    @functools.cached_property
    def byte_dot(self) -> Dot:
        """Products of bytes come twice as fast as those of words, but have only 16 bits.

        Two of them fit there together, unless both are -128 times -128.
        """

        def accumulate(total: Value, x: Value, weights: Value) -> Value:
            return functools.reduce(self._add_neighbours, self._products_by_half(x, weights), total)

        def paired(total: Value, x: Value, weights: Value) -> Value:
            first, second = self._products_by_half(x, weights)
            return self._add_neighbours(total, first + second)

        return _DotInHalves(
            4,
            I8,
            I8,
            accumulate,
            temporaries=4,
            by_element=True,
            halves=2,
            accumulate_paired=paired,
        )

    def _shared(self, instruction: str, like: Value, *operands: Value) -> Value:
        """As `_neon`, for an instruction that Armv7 has under another name."""
        return _neon(instruction, like, *operands)

    def _products_by_half(self, x: Value, weights: Value) -> list[Value]:
        """smull and smull2, of the first and the last eight inputs: two registers of int16."""
        like, inputs = weights.view(I16), x.split(8)
        halves = zip((inputs[0], inputs[-1]), weights.split(8))
        return [self._shared("smull", like, *both) for both in halves]

    def _add_neighbours(self, total: Value, words: Value) -> Value:
        """LLVM fuses the saddlp and the add into sadalp."""
        return total + total.code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total, words)

    def rescaler(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        bound: int,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        """sqrdmulh is the first rounding, and srshl by a negative count is the second."""
        factor = constants(multiplier.astype(I32))
        minus_right = constants(np.minimum(shift, 0).astype(I32))
        left = constants(np.maximum(shift, 0).astype(I32)) if shift.max() > 0 else None

        def rescale(x: Value) -> Value:
            high = self._shared("sqrdmulh", x, x if left is None else x << left, factor)
            if negatives_matter:
                # srshl rounds ties upwards. To round them away from zero, subtract one where the
                # value is negative and is shifted at all: there, both have their sign bit set.
                high += (high if shift.max() < 0 else high & minus_right) >> 31
            return self._shared("srshl", high, high, minus_right)

        return rescale

    def clamp_floats(self, x: Value, low: float, high: float) -> Value:
        """fmax and fmin, which are half as many instructions as comparing and selecting."""
        above = x.apply("maximum", low) if low > -np.inf else x
        return above.apply("minimum", high) if high < np.inf else above

    def larger_floats(self, a: Value, b: Value) -> Value:
        return a.apply("maximum", b)

    def round_to_int32(self, x: Value) -> Value:
        def fcvtas(x: Value) -> Value:
            return x.code.call("llvm.aarch64.neon.fcvtas.v4i32.v4f32", x.view(I32), x)

        return by_register(fcvtas, self.lanes, x)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """tbl and tbx look up 64 entries each. tbx keeps the lanes whose index is out of range."""
        rows = [(table + start).load(16) for start in range(0, 256, 16)]

        def register(x: Value) -> Value:
            found = _neon("tbl4", rows[0], *rows[:4], x)
            for at in (4, 8, 12):
                found = _neon("tbx4", found, found, *rows[at : at + 4], x - 16 * at)
            return found

        return by_register(register, 16, indices.view(U8))

    def settle(self, values: Sequence[Value]) -> None:
        settle_in_registers("w", values)

    def pinned(self, value: Value) -> Value:
        return _pinned(value)

    def pause(self, code: Builder) -> None:
        """An instruction barrier, as a short delay: `yield` does nothing on most cores."""
        code.declare("llvm.aarch64.isb", "void", "i32")
        code.line(f"call void @llvm.aarch64.isb(i32 {_FULL_SYSTEM})")


def _fmla_float16(total: Value, x: Value, weights: Value) -> Value:
    return x.view(F16).multiply_add(weights.view(F16), total.view(F16)).view(F32)


class NeonDot(Neon):
    name = "neondot"
    converts_slowly = True
    rescales_to_top_byte = True
    costs = CORTEX_A76

    # These cores have no instruction that adds products of float16 to float32.
    half_dot = Dot(2, HALF, HALF, _fmla_float16, word_terms=_FLOAT16_TERMS, half=Half.FLOAT16)

    def to_half(self, x: Value) -> Value:
        return x.astype(F16).view(HALF)

    def add_float16s(self, x: Value) -> Value:
        halves = x.view(F16)
        return _neon("faddp", halves, halves, halves).slice(0, x.lanes).astype(F32)

    @functools.cached_property
    def byte_dot(self) -> Dot:
        """LLVM takes the form by element only where the broadcast is the last operand."""

        def sdot(total: Value, x: Value, weights: Value) -> Value:
            return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, weights, x)

        return Dot(4, I8, I8, sdot, by_element=True)

    def multiply_add_high(self, x: Value, factor: Value, addend: Value) -> Value:
        return _neon("sqrdmlah", x, addend, x, factor)

    def saturating_shift_left(self, x: Value, count: Value) -> Value:
        return _neon("sqshl", x, x, count)

    def top_bytes(self, x: Value) -> Value:
        """Two rounds of uzp2. Unless the first is pinned, LLVM makes a slower tbl of both."""

        def high_words(pair: Value) -> Value:
            return _pinned(pair.view(I16).shuffle(range(1, 16, 2)))

        words = by_register(high_words, 8, x)
        return words.view(I8).shuffle(range(1, 2 * words.lanes, 2))


class _MatrixDot(Dot):
    """smmla multiplies two pixels by two channels, so it takes two to fill a panel."""

    def reorder(self, sums: Value) -> Value:
        """[pixel, half of the channels] to [half of the channels, pixel], or back."""
        first, second = sums.view(I64).split(2)
        return concatenate([first.shuffle([at, at + 2], second).view(I32) for at in (0, 1)])

    def broadcast(self, inputs: Value, number: int, lanes: int) -> Value:
        """The inputs of the two pixels lie side by side, and so do those that it picks."""
        return inputs.view(I64).shuffle([number, number + inputs.lanes // 16]).view(I8)


def _smmla(sums: Value, x: Value, weights: Value) -> Value:
    return concatenate(
        [
            sums.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", total, total, x, two_channels)
            for total, two_channels in zip(sums.split(4), weights.split(16))
        ]
    )


class NeonI8mm(NeonDot):
    name = "neoni8mm"
    matrix_dot = _MatrixDot(8, I8, I8, _smmla, by_element=True, pixels=2)


def _bfdot(total: Value, x: Value, weights: Value) -> Value:
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    return total.code.call(name, total, total, weights.view(BFLOAT), x.view(BFLOAT))


class NeonBf16(NeonI8mm):
    name = "neonbf16"
    half_dot = Dot(2, HALF, HALF, _bfdot, by_element=True, half=Half.BFLOAT16)

    def to_half(self, x: Value) -> Value:
        return x.astype(BFLOAT).view(HALF)

    def pinned(self, value: Value) -> Value:
        """LLVM takes bfdot by element only from bfloat16, and a fence keeps that type."""
        if value.dtype != HALF:
            return _pinned(value)
        floats, fence = _pinned(value).view(BFLOAT), f"llvm.arithmetic.fence.v{value.lanes}bf16"
        return value.code.call(fence, floats, floats).view(HALF)
