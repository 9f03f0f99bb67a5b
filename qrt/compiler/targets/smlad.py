"""Inner products by smlad, which multiplies two pairs of int16 and adds both products to a sum.

A step is four terms, as two pairs. LLVM's own order and registers would cost a tenth of the speed,
so empty inline assembly keeps the loads together and the sums in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from qrt.compiler.ir.values import I8, I16, I32, U8, Pointer, Value
from qrt.compiler.targets.inner_product import InnerProduct
from qrt.compiler.targets.portable import load_anew, pinned_in_register, settle_in_registers

_SIGN_BITS = 0x80808080  # of four bytes
_SUM_REGISTERS = "{r8}", "{r9}", "{r10}", "{r11}", "{r12}", "{lr}"  # no short load can use these
_WORDS_AT_ONCE = 3  # for which one pixel has registers, if each is widened to two
_STACKED_SUM_BITS = 24


def smlad(total: Value, a: Value, b: Value) -> Value:
    return total.code.call("llvm.arm.smlad", total, a.view(I32), b.view(I32), total)


def _even_bytes(word: Value) -> Value:
    return word.code.call("llvm.arm.sxtb16", word, word)


def sxtb16(four_bytes: Value) -> list[Value]:
    """Signed bytes as halves: a word of the even ones, and a word of the odd ones."""
    word = four_bytes.view(I32)
    return [_even_bytes(word), _even_bytes(word.apply("fshr", word, 8))]


def _words(pointer: Pointer, count: int, first: int = 0) -> list[Value]:
    """After the first of neighbouring loads, each takes one cycle."""
    return [load_anew(pointer.view(I32) + at, 1) for at in range(first, first + count)]


def _pinned(word: Value) -> Value:
    """No use of it moves in among the loads before this."""
    return pinned_in_register("r", word)


def _settle(sums: Sequence[Value]) -> None:
    settle_in_registers(_SUM_REGISTERS, sums)


def _pairs(words: Sequence[Value], stored: np.dtype) -> Sequence[Value]:
    """From a step's inputs as they are stored, to two words of two int16."""
    if stored == I16:
        return words
    return sxtb16(words[0] ^ _SIGN_BITS if stored == U8 else words[0])


class _Smlad(InnerProduct):
    turn = 16
    copy_bytes = 16
    copies_words = True

    def _in_pairs(self, weights: np.ndarray) -> np.ndarray:
        """[block, channel, pair, half], to match the inputs of `_pairs`."""
        return weights[..., [[0, 2], [1, 3]] if self.input_bytes == 1 else [[0, 1], [2, 3]]]

    def interleave(self, inputs: Pointer, target: Pointer) -> None:
        for at, pair in enumerate(_pairs(_words(inputs, self.input_bytes), inputs.dtype)):
            (target.view(I32) + at * self.pixels).store(pair)


class OnePixel(_Smlad):
    """A word has a step's weights of one channel."""

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        return self._in_pairs(weights).swapaxes(2, 3)

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        stored = _words(inputs, self.input_bytes)
        words = _words(weights, min(len(sums), _WORDS_AT_ONCE))
        pairs = _pairs([*map(_pinned, stored)], inputs.dtype)
        for channel in range(len(sums)):
            (word,) = words[channel : channel + 1] or _words(weights, 1, channel)
            for x, factors in zip(pairs, sxtb16(_pinned(word))):
                sums[channel] = smlad(sums[channel], x, factors)
            _settle(sums)


class _SeveralPixels(_Smlad):
    """Three of them and two channels fill the registers."""

    channels = least_channels = 2

    def __init__(self, input_bytes: int, pixels: int) -> None:
        super().__init__(input_bytes)
        self.pixels = pixels

    def _loads(self, inputs: Pointer, weights: Pointer) -> Iterator[list[Value]]:
        """For each pair of a step: a word of both channels' weights, then one for each pixel."""
        for pair in range(2):
            yield _words(weights, 1, pair) + _words(inputs, self.pixels, self.pixels * pair)


class Pixels(_SeveralPixels):
    def arrange(self, weights: np.ndarray) -> np.ndarray:
        return self._in_pairs(weights).transpose(0, 2, 3, 1)

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        for word, *by_pixel in self._loads(inputs, weights):
            by_channel = sxtb16(_pinned(word))
            factors = [(x, own) for x in by_pixel for own in by_channel]
            sums[:] = [smlad(total, *both) for total, both in zip(sums, factors)]
            _settle(sums)


class _Stacked(_Smlad):
    """Only every other channel's weights need widening.

    A half holds a + 256 * b, for the weights a and b of two channels. sxtb16 gives a, for the
    first sum. The half itself gives the first sum plus 256 times the second.
    """

    least_channels = 2

    def is_exact(self, weights: np.ndarray, largest_sum: int) -> bool:
        fits_a_half = int(weights.min()) > np.iinfo(I8).min
        return fits_a_half and largest_sum < 2 ** (_STACKED_SUM_BITS - 1)

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        pairs = self._in_pairs(weights).astype(I16)
        return (pairs[:, ::2] + 256 * pairs[:, 1::2]).swapaxes(1, 2).copy().view(I8)

    def joined(self, sums: list[Value]) -> list[Value]:
        return [x for a, b in zip(sums[::2], sums[1::2]) for x in (a, a + (b << 8))]

    def apart(self, sums: list[Value]) -> list[Value]:
        return [x for a, both in zip(sums[::2], sums[1::2]) for x in (a, (both - a) >> 8)]

    def _add(self, sums: list[Value], first: int, inputs: Sequence[Value], word: Value) -> None:
        """One pair of each pixel, for the two channels from `first` on."""
        word, channels = _pinned(word), len(sums) // self.pixels
        for channel in first + 1, first:  # In this order, one register serves both factors.
            factors = word if channel > first else _even_bytes(_pinned(word))
            for pixel, x in enumerate(inputs):
                at = pixel * channels + channel
                sums[at] = smlad(sums[at], x, factors)
            _settle(sums)


class StackedOnePixel(_Stacked):
    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        stored, words = _words(inputs, self.input_bytes), iter(_words(weights, len(sums)))
        for x in _pairs([*map(_pinned, stored)], inputs.dtype):
            for first in range(0, len(sums), 2):
                self._add(sums, first, [x], next(words))


class StackedPixels(_Stacked, _SeveralPixels):
    """For three, 12 products take 4 loads, 1 sxtb16 and 6 smlad."""

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        for word, *by_pixel in self._loads(inputs, weights):
            self._add(sums, 0, by_pixel, word)
