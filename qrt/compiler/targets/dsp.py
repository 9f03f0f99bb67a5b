"""The DSP extension of a Cortex-M4, M7 or M33: two 16-bit halves in each core register."""

from __future__ import annotations

from collections.abc import Sequence

from qrt.compiler.ir.values import I8, I16, I32, Value
from qrt.compiler.targets.inner_product import InnerProduct
from qrt.compiler.targets.portable import Dot, by_register
from qrt.compiler.targets.scalar import Scalar
from qrt.compiler.targets.smlad import (
    OnePixel,
    Pixels,
    StackedOnePixel,
    StackedPixels,
    smlad,
    sxtb16,
)


def _accumulate_bytes(total: Value, x: Value, weights: Value) -> Value:
    for pairs in zip(sxtb16(x), sxtb16(weights)):
        total = smlad(total, *pairs)
    return total


class Dsp(Scalar):
    name = "dsp"
    compared_bytes = 4

    byte_dot = Dot(4, I8, I8, _accumulate_bytes, temporaries=3)
    word_dot = Dot(2, I16, I16, smlad)

    def inner_products(self, input_bytes: int) -> Sequence[InnerProduct]:
        several = [form(input_bytes, n) for n in (3, 2) for form in (StackedPixels, Pixels)]
        return [*several, StackedOnePixel(input_bytes), OnePixel(input_bytes)]

    def narrow_to_bytes(self, x: Value, offset: int, low: int, high: int) -> Value:
        """qadd and ssat, where the bounds are those of the type."""
        if (low, high) != (-128, 127):
            return super().narrow_to_bytes(x, offset, low, high)

        def saturate(lane: Value) -> Value:
            return (lane.apply("sadd.sat", offset) if offset else lane).clamp(-128, 127).astype(I8)

        return by_register(saturate, 1, x)

    def add_word_products(self, total: Value, a: Value, b: Value) -> Value:
        return smlad(total, a, b)

    def larger_bytes(self, a: Value, b: Value) -> Value:
        """ssub8 sets a flag for each byte, by which sel picks."""
        if a.lanes < self.compared_bytes:
            return super().larger_bytes(a, b)
        words = a.view(I32), b.view(I32)
        a.code.call("llvm.arm.ssub8", words[0], *words)
        return a.code.call("llvm.arm.sel", words[0], *words).view(I8)
