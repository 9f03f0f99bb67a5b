"""The constant weights of a dynamic-range product, as one stream that keeps their width."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from qrt.bundle.keys import key_of
from qrt.cker.arithmetic.products import HybridArithmetic
from qrt.cker.nn.narrow import NarrowWeights
from qrt.compiler.ir.kernel import Foldable, Kernel
from qrt.compiler.ir.values import F16, F32, I8, I32, U8, Value
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot

TERMS_PER_LOAD = 8
"""The most that one load holds of a channel that has blocks. Those are multiples of it."""

_NIBBLE_BITS = 4
_DEPTH_MULTIPLE = 32  # so that a loop over the depth can be unrolled
_BYTES_PER_BAND = 1 << 18  # Packing makes several passes, which are quicker within the cache.


def hybrid_dot(isa: Isa, arithmetic: HybridArithmetic) -> Dot:
    """Blocks of weights are too short to repay turning a matrix product's sums around."""
    if isa.matrix_dot and not arithmetic.block_size:
        return isa.matrix_dot
    if arithmetic.weight_bits <= _NIBBLE_BITS:
        return isa.nibble_dot
    # With one scale for a whole sum, a zero point makes up for unsigned inputs at no cost.
    return isa.hybrid_dot if arithmetic.scaled_block_size else isa.byte_dot


def weight_offset(isa: Isa, arithmetic: HybridArithmetic) -> int:
    """What packing adds to each weight. An unsigned field needs no sign extension."""
    if arithmetic.weight_bits <= _NIBBLE_BITS:
        return 2 ** (arithmetic.weight_bits - 1)
    return 128 if hybrid_dot(isa, arithmetic).weight_type == U8 else 0


@dataclass(frozen=True)
class PanelLayout:
    """[channel, depth] as panels, each for one register of channels.

    A panel has its channels' negated totals, their scales, and then the weights, which lie as
    [load, half, lane, term]. A load holds the weights of one dot product, or those of several in
    the fields of its bytes. Zeros pad the depth, so the inputs there do not matter.

    Nothing here depends on the number of rows, so all signatures of a model share one copy.
    """

    channels: int
    depth: int
    lanes: int
    terms: int  # of one dot product
    halves: int  # as `Dot.halves`
    bits: int  # of a weight
    offset: int  # added to each weight
    block_size: int  # If not 0, each block has its own scales, and the totals are scaled floats.
    scale_type: np.dtype

    @classmethod
    def of(cls, isa: Isa, arithmetic: HybridArithmetic, channels: int, depth: int) -> PanelLayout:
        block_size, scales = arithmetic.block_size, arithmetic.weight_scales
        are_halves = block_size and isa.converts_halves and (scales.astype(F16) == scales).all()
        dot, bits = hybrid_dot(isa, arithmetic), arithmetic.weight_bits
        if arithmetic.scaled_block_size % (dot.depth * 8 // bits):  # A load must not span blocks.
            bits = max(bits, _NIBBLE_BITS)
        return cls(
            channels=channels,
            depth=depth,
            lanes=isa.lanes,
            terms=dot.depth,
            halves=dot.halves,
            bits=bits,
            offset=weight_offset(isa, arithmetic),
            block_size=block_size,
            scale_type=F16 if are_halves else F32,
        )

    @property
    def panels(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def padded_depth(self) -> int:
        return self.depth if self.block_size else self.depth + -self.depth % _DEPTH_MULTIPLE

    @property
    def terms_per_load(self) -> int:
        return self.terms * self.dots_per_load

    @property
    def dots_per_load(self) -> int:
        return 8 // self.bits

    @property
    def has_fields(self) -> bool:
        return self.bits < 8

    @property
    def load_bytes(self) -> int:
        return self.lanes * self.terms

    @property
    def scales_at(self) -> int:
        return self.lanes * I32.itemsize

    @property
    def weights_at(self) -> int:
        count = self.depth // self.block_size if self.block_size else 1
        registers = ceil_div(count * self.scale_type.itemsize, I32.itemsize)
        return (1 + registers) * self.scales_at

    @property
    def panel_bytes(self) -> int:
        return self.weights_at + self.padded_depth // self.terms_per_load * self.load_bytes

    def unpack(self, loaded: Value, dtype: np.dtype) -> list[Value]:
        """The weights of each dot product in a load of int8."""
        if not self.has_fields:
            return [loaded.astype(dtype)]
        fields = loaded.view(U8) if dtype.itemsize == 1 else loaded.view(U8).astype(dtype)
        shifted = (fields >> low if low else fields for low in range(0, 8, self.bits))
        return [(x & (2**self.bits - 1)).view(dtype) for x in shifted]


class PackPanels(Foldable):
    """Its source is a constant, so it only ever runs while planning."""

    def __init__(self, weights: NarrowWeights, scales: np.ndarray, panels: PanelLayout) -> None:
        super().__init__()
        self.source = View.of(weights.stored)
        self.target = View.new(I8, (panels.panels, panels.panel_bytes))
        self.layout, self._panels, self._weights = (panels, key_of(scales)), panels, weights
        self._scales = scales if panels.block_size else np.broadcast_to(scales, panels.channels)

    def emit(self, k: Kernel) -> None:
        raise AssertionError("constant weights are packed while planning")

    def fold(self, source: np.ndarray) -> np.ndarray:
        layout = self._panels
        packed = np.zeros(self.target.shape, U8)
        count = ceil_div(_BYTES_PER_BAND, layout.panel_bytes)
        for first in range(0, layout.panels, count):
            channels = slice(first * layout.lanes, (first + count) * layout.lanes)
            levels = self._weights.levels(channels)
            self._pack(levels, self._scales[channels], packed[first:][:count])
        return packed

    def _pack(self, weights: np.ndarray, scales: np.ndarray, panels: np.ndarray) -> None:
        layout, scales = self._panels, scales.reshape(len(weights), -1)
        totals = np.einsum("ijk->ij", weights.reshape(*scales.shape, -1), dtype=I32)
        if layout.block_size:
            totals = (totals * scales.astype(np.float64)).sum(axis=1, keepdims=True).astype(F32)
        for start, by_channel in (
            (0, -totals),
            (layout.scales_at, scales.astype(layout.scale_type)),
            (layout.weights_at, self._loads(weights)),
        ):
            by_channel = _padded(by_channel, len(panels) * layout.lanes, by_channel.shape[1])
            by_lane = by_channel.reshape(len(panels), layout.lanes, -1).swapaxes(1, 2)
            content = np.ascontiguousarray(by_lane).reshape(len(panels), -1).view(U8)
            panels[:, start : start + content.shape[1]] = content

    def _loads(self, weights: np.ndarray) -> np.ndarray:
        """[channel, load * half], with the terms of each as one word."""
        layout = self._panels
        stored = weights.view(U8) + np.uint8(layout.offset)
        stored = np.ascontiguousarray(_padded(stored, len(stored), layout.padded_depth))
        words = stored.view(f"u{layout.terms}")
        count = layout.dots_per_load
        fields = (words[:, at::count] << at * layout.bits for at in range(count))
        words = functools.reduce(np.bitwise_or, fields) if layout.has_fields else words
        return words.view(f"u{layout.terms // layout.halves}")


def _padded(matrix: np.ndarray, *shape: int) -> np.ndarray:
    widths = [(0, new - old) for new, old in zip(shape, matrix.shape)]
    return matrix if matrix.shape == shape else np.pad(matrix, widths)
