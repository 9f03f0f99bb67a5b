"""Weights as narrow as a file stores them, and a product that widens only a band at a time."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic, HybridArithmetic, Product
from qrt.cker.bands import in_bands
from qrt.graph import bit_fields
from qrt.on_demand import dataclass

Channels = slice | np.ndarray

_TEMPORARIES = 3  # of a band's size, which widening it takes


@dataclass(frozen=True, eq=False)
class NarrowWeights:
    """[channel, depth] of real = scale * (level - zero_point). A table's rows are its channels.

    Scales and zero points are [channel, block], where blocks split the depth evenly.
    """

    stored: np.ndarray  # [channel, word] of int8, uint8 or float16
    per_word: int = 1  # the levels in each, from its lowest bits up
    scales: np.ndarray | None = None  # float32 or float16
    zero_points: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.stored), self.stored.shape[1] * self.per_word

    @property
    def bits(self) -> int:
        return 8 * self.stored.itemsize // self.per_word

    @property
    def blocks(self) -> int:
        return 1 if self.scales is None else self.scales.shape[1]

    def levels(self, channels: Channels) -> np.ndarray:
        words = self.stored[channels]
        return words if self.per_word == 1 else bit_fields.unpacked(words, self.bits, words.dtype)

    def steps(self, channels: Channels) -> np.ndarray:
        """The levels less their zero points, in float32."""
        steps = self.levels(channels).astype(np.float32, order="C")
        if self.zero_points is not None:
            self._in_blocks(steps)[...] -= self.zero_points[channels, :, None].astype(np.float32)
        return steps

    def real(self, channels: Channels) -> np.ndarray:
        real = self.steps(channels)
        if self.scales is not None:
            self._in_blocks(real)[...] *= self.scales[channels, :, None].astype(np.float32)
        return real

    def _in_blocks(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.blocks, rows.shape[1] // self.blocks)


@dataclass(frozen=True, eq=False)
class NarrowProductParams:
    weights: NarrowWeights
    arithmetic: FloatArithmetic | HybridArithmetic  # The latter applies the weights' scales itself.
    adj_x: bool = False  # the last two axes of x are swapped


def narrow_product(
    params: NarrowProductParams, x: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """[row, channel], from an x of any shape that is read as rows of the weights' depth."""
    weights, arithmetic = params.weights, params.arithmetic
    channels, depth = weights.shape
    rows = (x.swapaxes(-1, -2) if params.adj_x else x).reshape(-1, depth)
    product = Product(np.inner, depth)
    quantized = arithmetic.quantize(rows) if isinstance(arithmetic, HybridArithmetic) else None

    def columns(own: slice) -> np.ndarray:
        addend = None if bias is None else bias.reshape(-1)[own]
        if isinstance(arithmetic, HybridArithmetic) and quantized:
            return arithmetic.of_channels(own).multiply(
                product, quantized, weights.steps(own), addend
            )
        return arithmetic(product, rows, weights.real(own), addend)

    return in_bands(lambda band: columns(*band).T, [channels], _TEMPORARIES * depth).T
