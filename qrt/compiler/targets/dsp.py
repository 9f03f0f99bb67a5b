"""The DSP extension of a Cortex-M4, M7 or M33: two 16-bit halves in each core register."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.compiler.ir.values import I8, I16, I32, U8, Pointer, Value
from qrt.compiler.targets.inner_product import InnerProduct
from qrt.compiler.targets.portable import Dot, by_register, load_anew, pinned_in_register
from qrt.compiler.targets.scalar import Scalar

_SIGN_BITS = 0x80808080  # of four bytes
_WORDS_AT_ONCE = 3
_SUM_REGISTERS = "r8", "r9", "r10", "r11", "r12", "lr"  # which short instructions cannot use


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


def _word(pointer: Pointer, number: int) -> Value:
    """Such loads keep their order, and neighbouring ones take a cycle each."""
    return load_anew(pointer.view(I32) + number, 1)


def _pinned(word: Value) -> Value:
    """No use of it moves in among the loads before this."""
    return pinned_in_register("r", word)


def _settle(sums: Sequence[Value]) -> None:
    """Each in a register of its own. Left to choose, LLVM moves them about, and spills some."""
    constraints = ",".join(f"{{{name}}}" for name in _SUM_REGISTERS[: len(sums)])
    sums[0].code.line(f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, sums))})')


class _OnePixel(InnerProduct):
    """It widens its inputs as it goes, so it needs no scratch."""

    turn = 16
    copies_words = True

    def _paired_terms(self) -> list[list[int]]:
        """Which terms of a step the words of `_pairs` hold."""
        return [[0, 2], [1, 3]] if self.input_bytes == 1 else [[0, 1], [2, 3]]

    def _load(self, inputs: Pointer) -> list[Value]:
        return [_word(inputs, number) for number in range(self.input_bytes)]

    def _pairs(self, words: list[Value], stored: np.dtype) -> list[Value]:
        """A step's inputs, as two words of two int16."""
        if stored == I16:
            return words
        return sxtb16(words[0] ^ _SIGN_BITS if stored == U8 else words[0])

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """[channel, half, pair]: a word for each channel."""
        return weights[..., self._paired_terms()].transpose(0, 1, 3, 2)

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        """There are registers to load the weights of three channels at once."""
        loaded = self._load(inputs)
        words = [_word(weights, channel) for channel in range(min(len(sums), _WORDS_AT_ONCE))]
        pairs = self._pairs([*map(_pinned, loaded)], inputs.dtype)
        for channel in range(len(sums)):
            word = words[channel] if channel < len(words) else _word(weights, channel)
            for x, factors in zip(pairs, sxtb16(_pinned(word))):
                sums[channel] = smlad(sums[channel], x, factors)
            _settle(sums)


class _SeveralPixels(_OnePixel):
    """Three pixels by two channels fill the registers: 12 products from 4 loads and 2 sxtb16."""

    channels = least_channels = 2

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """[pair, half, channel]: a word has one pair of terms for both channels."""
        return weights[..., self._paired_terms()].transpose(0, 2, 3, 1)

    def interleave(self, inputs: Pointer, target: Pointer) -> None:
        for number, pair in enumerate(self._pairs(self._load(inputs), inputs.dtype)):
            (target.view(I32) + number * self.pixels).store(pair)

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        for pair in range(terms // 2):
            word = _word(weights, pair)
            by_pixel = [_word(inputs, pair * self.pixels + n) for n in range(self.pixels)]
            by_channel = sxtb16(_pinned(word))
            factors = [(x, own) for x in by_pixel for own in by_channel]
            sums[:] = [smlad(total, *both) for total, both in zip(sums, factors)]
            _settle(sums)


class Dsp(Scalar):
    name = "dsp"
    compared_bytes = 4

    byte_dot = Dot(4, I8, I8, _accumulate_bytes, temporaries=3)
    word_dot = Dot(2, I16, I16, smlad)

    def inner_products(self, input_bytes: int) -> Sequence[InnerProduct]:
        return [*(_SeveralPixels(input_bytes, pixels) for pixels in (3, 2)), _OnePixel(input_bytes)]

    def narrow_to_bytes(self, x: Value, offset: int, low: int, high: int) -> Value:
        """qadd and ssat, where the bounds are those of the type."""
        if (low, high) != (-128, 127):
            return super().narrow_to_bytes(x, offset, low, high)

        def saturate(lane: Value) -> Value:
            return (lane.apply("sadd.sat", offset) if offset else lane).clamp(-128, 127).astype(I8)

        return by_register(saturate, 1, x)

    def larger_bytes(self, a: Value, b: Value) -> Value:
        """ssub8 sets a flag for each byte, by which sel picks."""
        if a.lanes < self.compared_bytes:
            return super().larger_bytes(a, b)
        words = a.view(I32), b.view(I32)
        a.code.call("llvm.arm.ssub8", words[0], *words)
        return a.code.call("llvm.arm.sel", words[0], *words).view(I8)
