"""Sums along the depth of a matrix product, each in a core register, as small cores take them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qrt.compiler.ir.values import I8, I32, Pointer, Value
from qrt.compiler.targets.portable import load_anew, settle_in_registers, with_sign


def signed(inputs: Value) -> Value:
    """The weights' sums assume int8, whichever sign the bytes are stored with."""
    return with_sign(inputs, I8) if inputs.dtype.itemsize == 1 else inputs


@dataclass(frozen=True)
class InnerProduct:
    """A tile of pixels by channels, which goes through the depth in steps of a few terms.

    This plain form multiplies one term at a time. The weights are always signed bytes.
    """

    input_bytes: int
    pixels: int = 1  # If there are several, `interleave` prepares their inputs.

    channels: ClassVar[int] = 4
    least_channels: ClassVar[int] = 1  # A narrower tile has a multiple of these.
    turn: ClassVar[int] = 4  # terms in one turn of the loop
    copies_words: ClassVar[bool] = False  # whether bytes are best moved as unaligned words

    @property
    def steps(self) -> Sequence[int]:
        """The numbers of terms that one step can take, in descending order."""
        return (4,)

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """One step's [block, channel, term], in the order in which `accumulate` loads them."""
        return weights.swapaxes(1, 2)

    def interleave(self, inputs: Pointer, target: Pointer) -> None:
        """Store one step of one pixel's inputs as int16, with room for those of the others."""
        raise NotImplementedError

    def accumulate(self, sums: list[Value], inputs: Pointer, weights: Pointer, terms: int) -> None:
        """One step. The sums are listed by pixel, then by channel."""
        for term in range(terms):
            x = signed(load_anew(inputs + term, 1)).astype(I32)
            for channel in range(len(sums)):
                sums[channel] += x * load_anew(weights + (term * len(sums) + channel), 1).astype(
                    I32
                )
                settle_in_registers("r", [sums[channel]])
