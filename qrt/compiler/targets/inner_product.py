"""Sums along the depth of a matrix product, each in a core register, as small cores take them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.compiler.ir.values import I8, I32, Pointer, Value
from qrt.compiler.targets.portable import load_anew, settle_in_registers, with_sign


def signed(inputs: Value) -> Value:
    """The initial sums assume int8, whichever sign the bytes are stored with."""
    return with_sign(inputs, I8) if inputs.dtype.itemsize == 1 else inputs


class InnerProduct:
    """A tile of pixels by channels, which goes through the depth in steps of a few terms.

    This plain form multiplies one term at a time. The weights are always signed bytes, and the
    sums are listed by pixel, then by channel.
    """

    pixels = 1  # If there are several, `interleave` prepares their inputs.
    channels = 4
    least_channels = 1  # A narrower tile has a multiple of these.
    turn = 4  # terms in one turn of the loop
    copy_bytes = 4  # of a patch, that one turn of a loop copies
    copies_words = False  # whether it moves them as words, which need not be aligned

    def __init__(self, input_bytes: int) -> None:
        self.input_bytes = input_bytes

    @property
    def steps(self) -> Sequence[int]:
        """The numbers of terms that one step can take, in descending order."""
        return (4,)

    def is_exact(self, weights: np.ndarray, largest_sum: int) -> bool:
        """For these weights, given a bound on the magnitude of a finished sum."""
        return True

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """One step's [block, channel, term], in the order in which `accumulate` loads them."""
        return weights.swapaxes(1, 2)

    def interleave(self, inputs: Pointer, target: Pointer) -> None:
        """Store one step of one pixel's inputs as int16, with room for those of the others."""
        raise NotImplementedError

    def joined(self, sums: list[Value]) -> list[Value]:
        """The sums in the form in which `accumulate` keeps them."""
        return sums

    def apart(self, sums: list[Value]) -> list[Value]:
        """Undoes `joined`."""
        return sums

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        """One step. Unless it settles each sum, LLVM loads early and spills."""
        for term in range(terms):
            x = signed(load_anew(inputs + term, 1)).astype(I32)
            for channel in range(len(sums)):
                weight = load_anew(weights + (term * len(sums) + channel), 1)
                sums[channel] += x * weight.astype(I32)
                settle_in_registers("r", [sums[channel]])
