"""The DSP extension of a Cortex-M4, M7 or M33: two 16-bit halves in each core register."""

from __future__ import annotations

from qrt.compiler.ir.values import I8, I16, I32, Value
from qrt.compiler.targets.portable import Dot, by_register
from qrt.compiler.targets.scalar import Scalar


def smlad(total: Value, a: Value, b: Value) -> Value:
    """Add the products of two words' low halves and of their high halves."""
    return total.code.call("llvm.arm.smlad", total, a.view(I32), b.view(I32), total)


def sxtb16(four_bytes: Value) -> list[Value]:
    """Signed bytes as halves: a word of the even ones, and a word of the odd ones."""
    word = four_bytes.view(I32)
    return [word.code.call("llvm.arm.sxtb16", word, x) for x in (word, word.apply("fshr", word, 8))]


def _accumulate_bytes(total: Value, x: Value, weights: Value) -> Value:
    for pairs in zip(sxtb16(x), sxtb16(weights)):
        total = smlad(total, *pairs)
    return total


class Dsp(Scalar):
    name = "dsp"

    byte_dot = Dot(4, I8, I8, _accumulate_bytes, temporaries=3)
    word_dot = Dot(2, I16, I16, smlad)

    def narrow_to_bytes(self, x: Value, offset: int, low: int, high: int) -> Value:
        """qadd and ssat, where the bounds are those of the type."""
        if (low, high) != (-128, 127):
            return super().narrow_to_bytes(x, offset, low, high)

        def saturate(lane: Value) -> Value:
            return (lane.apply("sadd.sat", offset) if offset else lane).clamp(-128, 127).astype(I8)

        return by_register(saturate, 1, x)
